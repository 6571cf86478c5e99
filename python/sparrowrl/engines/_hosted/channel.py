"""JSON messages between an actor and an engine's process."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


class Channel:
    """Any thread may send. One thread reads, by iterating until either side hangs up."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._lock = end, threading.Lock()

    def send(self, **message: object) -> None:
        """The reader is the one to notice that the other side has gone."""
        line = json.dumps(message, default=_as_plain_data).encode() + b"\n"
        with self._lock, suppress(OSError):
            self._socket.sendall(line)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError), self._socket.makefile("rb") as lines:
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._lock:
            self._socket.close()


def _as_plain_data(value: object) -> object:
    """Jobs, rollouts and versions are dataclasses whose constructors take their fields."""
    return vars(value)
