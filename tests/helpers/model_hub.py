"""Serves one folder on loopback as Hugging Face would, for the real huggingface_hub to download."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY, COMMIT = "owner/tiny", "c0ffee" * 6 + "c0de"


class ModelHub(contextlib.AbstractContextManager):
    """With a `token` the repository is private. While `hangs` is set, no file's body is sent."""

    def __init__(self, folder):
        self.folder, self.token, self.hangs, self.downloaded = folder, None, False, []
        self.closing = threading.Event()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,)).start()

    def __exit__(self, *exception):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        start, _, name = self.path.rpartition("/")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if start != f"/{REPOSITORY}/resolve/{COMMIT}" or not (hub.folder / name).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = (hub.folder / name).read_bytes()
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        self.answer(200, {"ETag": tag, "X-Repo-Commit": COMMIT, "Content-Length": len(data)})
        return data

    def do_GET(self):
        hub = self.server.hub
        if data := self.do_HEAD():
            hub.downloaded.append(self.path.rpartition("/")[2])
            if hub.hangs:
                hub.closing.wait(120)
            else:
                self.wfile.write(data)

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
