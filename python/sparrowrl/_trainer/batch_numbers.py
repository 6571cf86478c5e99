"""Numbers the hub's batches, which must be submitted in the order of their numbers."""

import threading


class BatchNumbers:
    """Hold `lock` from taking a number until its batch has been submitted."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.newest_whole = -1
        self._next = 0

    def take(self, *, is_single: bool) -> int:
        number, self._next = self._next, self._next + 1
        if not is_single:
            self.newest_whole = number
        return number
