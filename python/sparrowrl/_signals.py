"""Turns a signal into an exception in the main thread."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RESEND_SECONDS = 0.05


class Signalled(BaseException):
    """Not an Exception, so that `except Exception` in others' code lets it pass."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def raising_on(*numbers: int) -> Iterator[None]:
    """Raises Signalled once, so that a second signal cannot cut the clean-up short.

    Python drops an exception that is raised in a finalizer or a fork hook. The signal is then sent
    again. Outside the main thread, this does nothing.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main:
        yield
        return
    is_armed = True
    timers: list[threading.Timer] = []

    def handle(number: int, _frame: object) -> None:
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise Signalled(number)

    def resend(number: int) -> None:
        nonlocal is_armed
        is_armed = True
        signal.pthread_kill(main.ident or 0, number)

    def on_dropped(dropped: sys.UnraisableHookArgs) -> None:
        error = dropped.exc_value
        if isinstance(error, Signalled) and error.number in numbers:
            timers.append(threading.Timer(_RESEND_SECONDS, resend, [error.number]))
            timers[-1].start()
        else:
            previous_hook(dropped)

    previous_hook, sys.unraisablehook = sys.unraisablehook, on_dropped
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        is_armed = False
        for timer in timers:
            timer.cancel()
            timer.join()
        sys.unraisablehook = previous_hook
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
