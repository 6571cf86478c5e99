"""Lets an actor start before its hub."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from sparrowrl._actor.follower import ActorFollower
from sparrowrl._binding.library import logger
from sparrowrl._errors import InvalidError, UnreachableError, WaitTimeoutError

_RETRY_SECONDS = 1.0
_NOTICE_EVERY_SECONDS = 60.0


def await_hub(
    connect: Callable[[], ActorFollower],
    hub: str | None,
    seconds: float,
    stop: threading.Event,
    beat: Callable[[], None],
) -> ActorFollower | None:
    """None if it was stopped. A wrong URL or a denial is raised at once, as no wait mends it."""
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidError(f"wait_for_hub is a number of seconds from 0 on, not {seconds!r}")
    deadline, notice_due = time.monotonic() + seconds, 0.0
    while True:
        beat()
        try:
            if (why := _absence_of_url(hub)) is None or time.monotonic() >= deadline:
                return connect()
        except (UnreachableError, WaitTimeoutError) as error:
            if time.monotonic() >= deadline:
                raise
            why = str(error)
        if time.monotonic() >= notice_due:
            logger.info("waiting for the hub: %s", why)
            notice_due = time.monotonic() + _NOTICE_EVERY_SECONDS
        if stop.wait(_RETRY_SECONDS):
            return None


def _absence_of_url(hub: str | None) -> str | None:
    named = os.environ.get("SPARROW_HUB", "") if hub is None else str(hub)
    if not named.startswith("@"):
        return None
    file = Path(named[1:]).expanduser()
    # A file that is being copied here is empty at first.
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return f"there is no URL in {file} yet"
    return None
