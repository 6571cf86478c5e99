"""Pauses a read behind training, so that a test can act while it is surely under way."""

import threading
import time
from contextlib import contextmanager
from unittest import mock

from sparrowrl._trainer import behind


class Pauses:
    """The reading thread pauses before it puts each piece that `at` names by its count."""

    def __init__(self, at):
        self._at, self._count, self._put = at, 0, behind.put
        # What publish() returned.
        self.number = None
        self._reached, self._resumed = threading.Semaphore(0), threading.Semaphore(0)

    def put(self, handle, piece):
        if threading.current_thread().name == "sparrow-read":
            if self._count in self._at:
                self._reached.release()
                assert self._resumed.acquire(timeout=60), "the read was never resumed"
            self._count += 1
        self._put(handle, piece)

    def reach(self):
        assert self._reached.acquire(timeout=60), "the read never got that far"

    def resume(self):
        self._resumed.release()


@contextmanager
def paused(publish, at=(0,)):
    """Calls `publish`, and enters once its read has paused. The read goes on after the block."""
    pauses = Pauses(at)
    with mock.patch.object(behind, "put", pauses.put):
        try:
            pauses.number = publish()
            pauses.reach()
            yield pauses
        finally:
            pauses.resume()


def delay_the_next_read(seconds):
    """It starts `seconds` after something has begun to wait for it, other than by polling."""
    awaited, send, wait = threading.Event(), behind._Read._send, behind._Read.wait

    def send_late(read, pieces):
        behind._Read._send = send
        assert awaited.wait(60), "nothing waited for the read"
        time.sleep(seconds)
        send(read, pieces)

    def tell_and_wait(read, milliseconds):
        if milliseconds:
            awaited.set()
        wait(read, milliseconds)

    behind._Read._send, behind._Read.wait = send_late, tell_and_wait
