"""Keeps a fleet of actors running on an existing Ray cluster."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from sparrowrl._actor.by_name import run_named_actor
from sparrowrl._actor.managed_engine import describe
from sparrowrl._binding.library import SLICE_MS, logger
from sparrowrl._errors import DeniedError, InvalidError, WaitTimeoutError

__all__ = ["Fleet"]

_MAX_SIZE = 4096
_FOLLOWER_OPTIONS = (
    "task",
    "seed",
    "fetch_base",
    "region",
    "threads",
    "streams",
    "scratch",
    "connect_timeout",
)
# A replacement downloads the whole model, so back off when an actor keeps failing.
_FIRST_REST_SECONDS = 1.0
_LONGEST_REST_SECONDS = 600.0
_LEAVE_SECONDS = 30.0
_MAX_REFUSALS = 3


@dataclass
class _Place:
    """A position in the fleet, held by one actor after another under the same name."""

    name: str
    task: Any = None
    start_at: float = 0.0
    rest: float = _FIRST_REST_SECONDS
    refusals: int = 0


class Fleet:
    """Runs `size` actors as Ray tasks until it is closed, and replaces any that ends.

    Call ray.init() first. `hub` is read here, so "@FILE" need not exist on the workers. `engine`,
    `engine_options` and `rollout` are as for `sparrow actor`, and name code that the workers have.
    `ray_options` are each task's, one GPU by default. The actors are called NAME-0, NAME-1 and so
    on. `task`, `seed`, `fetch_base`, `region`, `threads`, `streams`, `scratch` and
    `connect_timeout` go to run_actor().
    """

    def __init__(
        self,
        hub: str | None = None,
        *,
        size: int,
        engine: str = "transformers",
        engine_options: Mapping[str, Any] | None = None,
        rollout: str | None = None,
        ray_options: Mapping[str, Any] | None = None,
        name: str = "ray",
        **follower_options: Any,  # noqa: ANN401
    ) -> None:
        if not isinstance(size, int) or not 1 <= size <= _MAX_SIZE:
            raise InvalidError(f"size is an integer from 1 to {_MAX_SIZE}, not {size!r}")
        if unknown := follower_options.keys() - set(_FOLLOWER_OPTIONS):
            raise InvalidError(f"a Fleet has no option {', '.join(sorted(unknown))}")
        if not isinstance(engine, str) or not isinstance(rollout, str | None):
            raise InvalidError('a Fleet takes its engine and rollout by name: "module:function"')
        # Ray would otherwise start a cluster of its own on this machine.
        if not ray.is_initialized():
            raise InvalidError("call ray.init() before starting a Fleet")
        self._hub = hub
        self._url = _read_url(hub)
        self._code = (engine, dict(engine_options or {}), rollout)
        self._follower_options = follower_options
        options = {"num_gpus": 1} if ray_options is None else dict(ray_options)
        # Each actor gets a new process, since a failed one may have a broken CUDA context.
        self._remote = ray.remote(**options | {"max_calls": 1, "max_retries": 0})(_serve)
        self._places = [_Place(f"{name}-{number}") for number in range(size)]
        self._failure: Exception | None = None
        self._closing, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._supervise, name="sparrow-fleet", daemon=True).start()

    def wait(self, *, timeout: float | None = None) -> None:
        """Returns once the fleet is closed. Raises what ended it otherwise.

        That is DeniedError or InvalidError, once every actor has raised one three times in a row.
        """
        if not self._ended.wait(timeout):
            raise WaitTimeoutError("the fleet is still running")
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """The actors hand their jobs back. Any that has not left after 30 seconds is killed."""
        self._closing.set()
        self._ended.wait(2 * _LEAVE_SECONDS)

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _supervise(self) -> None:
        try:
            try:
                while not self._closing.is_set():
                    self._fill_places()
                    self._note_endings()
                    self._closing.wait(SLICE_MS / 1000)
            finally:
                self._dismiss()
        except Exception as error:
            self._failure = error
            logger.error("the fleet has ended: %s", describe(error))
        finally:
            self._ended.set()

    def _fill_places(self) -> None:
        for place in self._places:
            if place.task is None and time.monotonic() >= place.start_at:
                # Read the URL again, as its token may have rotated. On failure, use the last one.
                with suppress(InvalidError):
                    self._url = _read_url(self._hub)
                options = self._follower_options | {"name": place.name}
                place.task = self._remote.remote(self._url, *self._code, options)
                place.start_at = time.monotonic()

    def _note_endings(self) -> None:
        running = {place.task: place for place in self._places if place.task is not None}
        if not running:
            return
        for task in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
            self._vacate(running[task], _error_of(task))

    def _vacate(self, place: _Place, error: Exception | None) -> None:
        place.task = None
        if time.monotonic() - place.start_at > _LONGEST_REST_SECONDS:
            place.rest, place.refusals = _FIRST_REST_SECONDS, 0
        # Allow a few refusals: the token may have been rotated, or one node may lack a module.
        place.refusals = place.refusals + 1 if isinstance(error, DeniedError | InvalidError) else 0
        if error and all(each.refusals >= _MAX_REFUSALS and not each.task for each in self._places):
            raise error
        why = "it was told to stop" if error is None else describe(error)
        logger.warning("actor %s ended (%s); replacing it in %g s", place.name, why, place.rest)
        place.start_at = time.monotonic() + place.rest
        place.rest = min(2 * place.rest, _LONGEST_REST_SECONDS)

    def _dismiss(self) -> None:
        tasks = [place.task for place in self._places if place.task is not None]
        if not tasks or not ray.is_initialized():
            return
        for task in tasks:
            ray.cancel(task)
        for task in ray.wait(tasks, num_returns=len(tasks), timeout=_LEAVE_SECONDS)[1]:
            ray.cancel(task, force=True)


def _serve(*arguments: Any) -> None:  # noqa: ANN401
    """Runs on a worker, whose standard error Ray shows on the driver."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    # ray.cancel() does nothing in a worker that ignores SIGINT, as one started by `&` does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_named_actor(*arguments)


def _error_of(task: Any) -> Exception | None:  # noqa: ANN401
    try:
        ray.get(task)
    except Exception as error:
        # Ray wraps what the task raised.
        cause = getattr(error, "cause", None)
        return cause if isinstance(cause, Exception) else error
    return None


def _read_url(hub: str | None) -> str:
    url = hub or os.environ.get("SPARROW_HUB")
    if not url:
        raise InvalidError("give the hub's URL, or set SPARROW_HUB")
    if not url.startswith("@"):
        return url
    try:
        return Path(url[1:]).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise InvalidError(f"cannot read the hub's URL from {url[1:]}: {describe(error)}") from None
