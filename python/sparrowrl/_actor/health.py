"""An actor's health check, for supervisors."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from sparrowrl._addresses import listen_on, reachable_at
from sparrowrl._binding.library import logger

# No build or load of an engine takes this long.
_STUCK_SECONDS = 3600
_REQUEST_SECONDS = 5
_MOST_CONNECTIONS = 32
_POLL_SECONDS = 0.1
_BEFORE_CONNECTING = {"state": "waiting for the hub", "version": None, "replicas": 0}


class Health:
    """The actor's main thread calls beat() in each turn, and sets `about` once it has connected."""

    def __init__(self) -> None:
        self.about: Callable[[], Mapping[str, object]] = lambda: _BEFORE_CONNECTING
        self.beat()

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def answer(self, path: str) -> tuple[int, Mapping[str, object]]:
        about = dict(self.about())
        if time.monotonic() - self._last_beat > _STUCK_SECONDS:
            about["state"] = "stuck"
        match path.partition("?")[0]:
            case "/healthz":
                return 503 if about["state"] == "stuck" else 200, about
            case "/readyz":
                return 200 if about["state"] == "ready" else 503, about
        return 404, {"error": "the routes are /healthz and /readyz"}


@contextmanager
def serving_health(address: str | None) -> Iterator[Health]:
    health = Health()
    if address is None:
        yield health
        return
    with _Server(listen_on(address), health) as server:
        logger.info("health check at http://%s/healthz", reachable_at(server.socket))
        threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield health
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = _REQUEST_SECONDS

    def do_GET(self) -> None:
        status, about = self.server.health.answer(self.path)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(about).encode() + b"\n")

    def log_message(self, *_: object) -> None:
        """A supervisor asks every few seconds."""


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port: socket.socket, health: Health) -> None:
        super().__init__(port.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.health = port, health
        self._room = threading.Semaphore(_MOST_CONNECTIONS)

    def verify_request(self, *_: object) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: socket.socket, address: object) -> None:  # type: ignore[override]
        try:
            super().finish_request(request, address)
        except OSError:
            pass  # The supervisor has hung up.
        finally:
            self._room.release()
