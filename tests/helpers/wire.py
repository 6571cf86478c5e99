"""A client that a test scripts frame by frame, for what no real client sends."""

import contextlib
import re
import socket
import ssl
import struct

HELLO, WELCOME, DENY, REPORT, SOURCE = 1, 2, 3, 16, 17
JOIN, GRANT, REVOKE, PROGRESS, RESULT, VERDICT = 50, 51, 52, 53, 54, 56
FOLLOWER, STREAM = 2, 3


def text(words):
    assert len(words) < 128
    return bytes([len(words)]) + words


class Scripted(contextlib.AbstractContextManager):
    """Says HELLO as the first release does, to the loopback port of a URL."""

    def __init__(self, url, purpose=FOLLOWER, client=b"anyeight", region=b""):
        token, port = re.search(r"sparrow://(\w+)@127\.0\.0\.1:(\d+)/", url).groups()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        plain = socket.create_connection(("127.0.0.1", int(port)), timeout=60)
        self.socket = context.wrap_socket(plain)
        self.incoming = self.socket.makefile("rb")
        start = bytes([1, purpose]) + bytes.fromhex(token) + client
        self.send(HELLO, start + b"\0\1" + text(b"scripted") + text(region) + b"\0")

    def send(self, kind, body):
        self.socket.sendall(struct.pack("<IB", len(body), kind) + body)

    def frames(self):
        """Ends when the other side hangs up. It answers heartbeats, so silence is never why."""
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            for _ in range(30):
                if not (head := self.incoming.read(5)):
                    return
                size, kind = struct.unpack("<IB", head)
                if kind:
                    yield kind, self.incoming.read(size)
                else:
                    self.send(0, b"")
            raise AssertionError("the connection stays open")

    def expect(self, wanted):
        """The body of the next frame of that type."""
        return next(body for kind, body in self.frames() if kind == wanted)

    def relay_url(self):
        return re.search(rb"sparrow://\w+@[^/]+/\w{64}", self.expect(SOURCE))[0].decode()

    def __exit__(self, *exception):
        self.incoming.close()
        self.socket.close()
