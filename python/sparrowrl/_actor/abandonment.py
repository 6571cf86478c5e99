"""Tells the built-in engines that nobody wants the turn that they are generating any more."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar

from sparrowrl._errors import CancelledError

_CURRENT: ContextVar[Future[None] | None] = ContextVar("abandonment", default=None)


@contextmanager
def abandoned_by(signal: Future[None]) -> Iterator[None]:
    """Calls of an engine inside the block, on this thread, may stop once `signal` is done."""
    token = _CURRENT.set(signal)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def abandonment() -> Future[None]:
    """Its callbacks run under the actor's locks, so they must not wait."""
    return _CURRENT.get() or Future()


def require_wanted() -> None:
    if (signal := _CURRENT.get()) is not None and signal.done():
        raise CancelledError("the hub has taken the job back")
