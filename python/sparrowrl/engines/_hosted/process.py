"""Starts an engine's process, calls it, and notices its end."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from typing import Any

from sparrowrl._actor.abandonment import abandonment
from sparrowrl._binding.library import logger
from sparrowrl._errors import EngineLostError
from sparrowrl._rollouts import Job, Rollout
from sparrowrl._templates import NoRoomError
from sparrowrl.engines._hosted.channel import Channel

BUILD_SECONDS = 3600
UPDATE_SECONDS = 1800
_CLOSE_SECONDS = 3
# A GPU's driver can take this long to free a killed process's memory.
_EXIT_SECONDS = 60
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from sparrowrl.engines._hosted.child import main; main(int(sys.argv[1]))"
)
# The errors that an actor tells apart.
_KINDS = {kind.__name__: kind for kind in (EngineLostError, NoRoomError)}


class EngineProcess:
    """`label` begins its lines in the log. `on_end` is called once the process has gone."""

    def __init__(
        self,
        settings: Mapping[str, str],
        label: str = "",
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        self.ending: str | None = None
        self._label, self._on_end = label, on_end
        self._lock = threading.Lock()
        self._numbers, self._turns = itertools.count(), itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            # In a group of its own, so that all of the engine's workers can be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **settings},
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read, name="sparrow-engine", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="sparrow-engine", daemon=True)
        self._reader.start()
        self._watcher.start()

    def start(self, verb: str, **arguments: object) -> Future[Any]:
        """The future has an EngineLostError if the process ends first."""
        future: Future[Any] = Future()
        with self._lock:
            if self.ending is not None:
                future.set_exception(EngineLostError(self.ending))
                return future
            number = next(self._numbers)
            self._calls[number] = future
        self._channel.send(number=number, verb=verb, arguments=arguments)
        return future

    def generate(self, job: Job) -> list[Rollout]:
        turn = next(self._turns)
        made = self.start("generate", turn=turn, job=job)

        def abandon(_: object) -> None:
            if not made.done():
                self._channel.send(verb="abandon", turn=turn)

        abandonment().add_done_callback(abandon)
        return [Rollout(**each) for each in made.result()]

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        close_all([self])

    def await_end(self) -> None:
        self._watcher.join(_EXIT_SECONDS)

    def _read(self) -> None:
        for message in self._channel:
            if "log" in message:
                logger.log(message["level"], "%s%s", self._label, message["log"])
                continue
            with self._lock:
                future = self._calls.pop(message["number"])
            if "error" in message:
                kind = _KINDS.get(message["kind"]) or type(message["kind"], (Exception,), {})
                future.set_exception(kind(message["error"]))
            else:
                future.set_result(message["result"])

    def _watch(self) -> None:
        status = self._process.wait()
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A worker that was forked may still hold the other end.
        self._channel.hang_up()
        self._reader.join()
        self._channel.close()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        with self._lock:
            self.ending = f"its process ended with {how}"
            calls, self._calls = self._calls, {}
        for future in calls.values():
            future.set_exception(EngineLostError(self.ending))
        self._on_end()


def result_within(future: Future[Any], seconds: float) -> Any:  # noqa: ANN401
    try:
        return future.result(seconds)
    except FutureTimeoutError:
        raise EngineLostError("its process has stopped answering") from None


def close_all(processes: list[EngineProcess]) -> None:
    """Gives the engines a moment to clean up, and returns once their memory is free."""
    try:
        wait([each.start("close") for each in processes], _CLOSE_SECONDS)
    finally:
        for each in processes:
            each.kill()
    for each in processes:
        each.await_end()
