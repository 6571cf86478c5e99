"""Owns a C publisher or follower, and frees it exactly once, when no call is using it."""

import _thread
import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from sparrowrl._binding import abi
from sparrowrl._binding.library import call, log_line, logger, sized
from sparrowrl._errors import InvalidError

_EXIT_PATIENCE = 5.0

_unfreed: set["Handle"] = set()


class Handle:
    """Closes itself if `owner` is collected, or the interpreter exits, before close()."""

    def __init__(
        self, owner: object, kind: Literal["publisher", "follower"], **options: object
    ) -> None:
        self._kind = kind
        self._process = os.getpid()
        # Reentrant, since a signal handler may close while its own thread holds this.
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._closed = False
        self._freed = threading.Event()
        self._pointer = ctypes.c_void_p()
        given = sized(abi.spw_client_options, log=log_line, **options)
        try:
            call(f"spw_{kind}_open", given, self._pointer)
            _unfreed.add(self)
        except BaseException:
            self.close()
            raise
        weakref.finalize(owner, self._close_collected).atexit = False

    @property
    def closed(self) -> bool:
        return self._closed or self._process != os.getpid()

    @contextmanager
    def borrow(self) -> Iterator[ctypes.c_void_p]:
        """Keeps the C object, and all memory that it lends, alive for the block."""
        if self._process != os.getpid():
            raise InvalidError(f"the {self._kind} belongs to the process that this one forked from")
        user = object()
        try:
            with self._lock:
                self._users.add(user)
                if self._closed:
                    raise InvalidError(f"the {self._kind} is closed")
            yield self._pointer
        finally:
            self._users.discard(user)
            self._free_if_unused()

    def call(self, verb: str, *arguments: object) -> None:
        with self.borrow() as pointer:
            call(f"spw_{self._kind}_{verb}", pointer, *arguments)

    def close(self) -> None:
        """Other threads' calls end with InvalidError, and the last to return frees the object."""
        self._closed = True
        # A forked child has none of the threads that closing would join.
        if self._process == os.getpid():
            self._free_if_unused()

    def close_at_exit(self) -> None:
        """Also waits a little for other threads to stop using the C object."""
        self._close_forgotten()
        self._freed.wait(_EXIT_PATIENCE)

    def _free_if_unused(self) -> None:
        with self._lock:
            if not self._closed or self._users or self._pointer.value is None:
                return
            pointer, self._pointer = self._pointer, ctypes.c_void_p()
        try:
            call(f"spw_{self._kind}_close", pointer)
        finally:
            _unfreed.discard(self)
            self._freed.set()

    def _close_forgotten(self) -> None:
        if not self.closed and self._kind == "publisher":
            logger.warning("a publisher was never closed, so its last version may be lost")
        self.close()

    def _close_collected(self) -> None:
        # The garbage collector may run in the log callback, on a thread that close() joins.
        if not self.closed:
            _thread.start_new_thread(self._close_forgotten, ())


@atexit.register
def _close_all() -> None:
    """The library's threads must not outlive the interpreter that they log to."""
    for handle in list(_unfreed):
        handle.close_at_exit()


os.register_at_fork(after_in_child=_unfreed.clear)
