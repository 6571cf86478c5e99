"""An HTTP proxy in front of an S3 server, which records the requests and can spoil them."""

import contextlib
import http.client
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # A smaller number cuts the connection after that many bytes of the body.
    sent: int | None = None


def error(status, code):
    return Response(status, f"<Error><Code>{code}</Code></Error>".encode())


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    upstream: int

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def reads_part(self):
        return self.method == "GET" and "/parts/" in self.path

    @property
    def writes_part(self):
        return self.method == "PUT" and "/parts/" in self.path

    @property
    def writes_index(self):
        return self.method == "PUT" and self.path.endswith("run.json.zst")

    def forward(self):
        """The Host header stays the proxy's, since it is signed."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream, 60)) as to:
            to.request(self.method, self.target, self.body or None, self.headers)
            answer = to.getresponse()
            kept = {name: answer.getheader(name) for name in ("ETag", "Content-Range")}
            return Response(answer.status, answer.read(), {k: v for k, v in kept.items() if v})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        proxy = self.server.proxy
        size = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(size), proxy.upstream)
        proxy.requests.append(request)
        response = proxy.rule(request) if len(request.body) == size else None
        self.close_connection = response is None or response.sent is not None
        if response is None:
            return
        self.send_response(response.status)
        for name, value in (response.headers | {"Content-Length": len(response.body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body[: response.sent])

    do_GET = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *arguments):
        """A client may hang up at any moment."""


class S3Proxy(contextlib.AbstractContextManager):
    """`rule` takes a Request, and returns a Response, or None to hang up."""

    def __init__(self, upstream, certificate=None):
        self.upstream, self.requests = upstream, []
        self.rule = Request.forward
        self.released = threading.Event()
        self.server = Server(("127.0.0.1", 0), Handler)
        self.server.proxy = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        self.endpoint = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,)).start()

    def spoil(self, chosen, outcome):
        """Answers the chosen requests with `outcome`, which may be a function of the request."""

        def rule(request):
            if not chosen(request):
                return request.forward()
            return outcome(request) if callable(outcome) else outcome

        self.rule = rule

    def hold(self, request):
        """An outcome that waits for heal()."""
        self.released.wait(120)
        return request.forward()

    def heal(self):
        self.rule = Request.forward
        self.released.set()
        self.released = threading.Event()

    def __exit__(self, *exception):
        self.heal()
        self.server.shutdown()
        self.server.server_close()
