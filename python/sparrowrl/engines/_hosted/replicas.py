"""Several engines that act as one. A replica that fails is replaced while the others go on."""

import functools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sparrowrl._actor.engine import MAX_CAPACITY, Engine, Replicated
from sparrowrl._actor.follower import SharedUpdate, Update
from sparrowrl._actor.managed_engine import describe
from sparrowrl._binding.library import logger
from sparrowrl._binding.version import Version
from sparrowrl._errors import EngineLostError
from sparrowrl._rollouts import Job, Rollout
from sparrowrl.engines._hosted.affinity import Affinity, blocks_of
from sparrowrl.engines._hosted.process import (
    BUILD_SECONDS,
    UPDATE_SECONDS,
    EngineProcess,
    close_all,
    result_within,
)
from sparrowrl.engines._hosted.updates import Description, is_whole

_FIRST_DELAY_SECONDS = 1.0
_LONGEST_DELAY_SECONDS = 600.0


@dataclass(eq=False)
class _Replica:
    index: int
    process: EngineProcess
    built: Future[Any]
    # What its engine holds, and what it has staged.
    version: Version | None = None
    staged: Version | None = None
    calls: int = 0
    failure: Exception | None = None


class Replicas(Engine, Replicated):
    """`settings` has each replica's environment variables. The rest is as for HostedEngine.

    A replica takes jobs only while it holds the version that was activated last.
    """

    def __init__(
        self,
        name: str,
        folder: str | os.PathLike[str],
        options: Mapping[str, Any],
        settings: Sequence[Mapping[str, str]],
    ) -> None:
        self._build = {"name": name, "folder": os.fspath(folder), "options": options}
        self._settings = settings
        self._changed = threading.Condition()
        self._is_closed = False
        self._active: Version | None = None
        self._staged: Description | None = None
        self._affinity = Affinity()
        self._replicas: list[_Replica] = []
        try:
            for index in range(len(settings)):
                self._replicas.append(self._spawn(index))
            results = self._gather({each: each.built for each in self._replicas}, BUILD_SECONDS)
        except BaseException:
            self.close()
            raise
        self._capacity_of_one, self.in_flight, self.job_options = next(iter(results.values()))
        self.capacity = min(self._capacity_of_one * len(settings), MAX_CAPACITY)
        for each in self._replicas:
            threading.Thread(
                target=self._keep, args=[each], name="sparrow-keeper", daemon=True
            ).start()

    def stage(self, update: Update) -> None:
        self._discard()
        self._staged = Description(update)
        current = [each for each in self._ready() if each.version == self._active]
        if self._stage(current, self._staged) and isinstance(update, SharedUpdate):
            update.require_whole()

    def activate(self, update: Update) -> None:
        try:
            done = self._activate([e for e in self._ready() if e.staged == update.version], update)
        finally:
            self._discard()
        with self._changed:
            self._active = update.version
            for each in done:
                each.version = update.version
            self._changed.notify_all()

    def generate(self, job: Job) -> Sequence[Rollout]:
        try:
            return self._generate(job)
        except EngineLostError:
            # Only once more, since the job itself may be what ends engines.
            try:
                return self._generate(job)
            except EngineLostError as error:
                if not self.serving:
                    raise
                raise RuntimeError(f"two replicas failed on it: {error}") from error

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for each in self._replicas:
            if not each.built.done():
                each.process.kill()
        close_all([each.process for each in self._replicas])
        self._discard()

    @property
    def serving(self) -> int:
        return len(self._serving())

    @property
    def wants_weights(self) -> bool:
        return bool(self._replacements())

    def load_replacements(self, update: Update) -> None:
        replicas = self._replacements()
        with closing(Description(update)) as description:
            try:
                self._stage(replicas, description)
                done = self._activate([each for each in replicas if not each.failure], update)
            except Exception:
                return  # Each has been reported, and will be replaced again.
        for each in done:
            each.version = update.version
            logger.info("replica %d is back, with version %d", each.index, update.version.number)
        self._wake()

    def _ready(self) -> list[_Replica]:
        return [
            each
            for each in self._replicas
            if each.built.done()
            and not (each.built.exception() or each.failure or each.process.ending)
        ]

    def _serving(self) -> list[_Replica]:
        return [each for each in self._ready() if each.version and each.version == self._active]

    def _replacements(self) -> list[_Replica]:
        """Those with no weights, or with a version that was passed over."""
        if self._active is None:
            return []
        return [
            each
            for each in self._ready()
            if each.version is None
            or (each.version != self._active and each.version.number <= self._active.number)
        ]

    def _stage(self, replicas: list[_Replica], description: Description) -> bool:
        """Returns whether any of them needs whole tensors to activate it."""
        calls = {
            each: each.process.start("stage", description=description.message) for each in replicas
        }
        results = self._gather(calls, UPDATE_SECONDS)
        for each in results:
            each.staged = description.version
        return any(results.values())

    def _activate(self, replicas: list[_Replica], update: Update) -> list[_Replica]:
        calls = {}
        for each in replicas:
            each.staged = None
            calls[each] = each.process.start("activate", is_whole=is_whole(update))
            # Its weights may be torn, so it must not serve while the others finish.
            calls[each].add_done_callback(functools.partial(self._retire_if_failed, each))
        return list(self._gather(calls, UPDATE_SECONDS))

    def _retire_if_failed(self, replica: _Replica, call: Future[Any]) -> None:
        if isinstance(error := call.exception(), Exception):
            self._retire(replica, error)

    def _gather(self, calls: Mapping[_Replica, Future[Any]], seconds: float) -> dict[_Replica, Any]:
        """Gives the results of those that succeed, and retires the rest. Raises if none does."""
        deadline, results = time.monotonic() + seconds, {}
        for replica, call in calls.items():
            try:
                results[replica] = result_within(call, max(deadline - time.monotonic(), 0))
            except Exception as error:
                self._retire(replica, error)
        if not results:
            failures = (each.failure for each in calls if each.failure)
            raise next(failures, EngineLostError("no replica is left"))
        return results

    def _generate(self, job: Job) -> Sequence[Rollout]:
        replica = self._take_turn(blocks_of(job.prompt))
        try:
            made = replica.process.generate(job)
            if replica.failure is not None:
                raise EngineLostError(describe(replica.failure))
            return made
        except EngineLostError as error:
            self._retire(replica, error)
            raise
        finally:
            with self._changed:
                replica.calls -= 1
                self._changed.notify_all()

    def _take_turn(self, blocks: list[int]) -> _Replica:
        with self._changed:
            while True:
                if self._is_closed or not (serving := self._serving()):
                    raise EngineLostError("no replica is left")
                free = [each for each in serving if self._capacity_of_one > 1 or not each.calls]
                if free:
                    break
                self._changed.wait()
            chosen = min(free, key=lambda each: each.calls)
            cached = self._affinity.best(blocks)
            for each in free:
                # Prompts that only share their instructions must still spread out.
                if each.index == cached and each.calls <= chosen.calls + max(chosen.calls // 4, 1):
                    chosen = each
                    break
            self._affinity.note(blocks, chosen.index)
            chosen.calls += 1
            return chosen

    def _spawn(self, index: int) -> _Replica:
        process = EngineProcess(self._settings[index], f"replica {index}: ", self._wake)
        return _Replica(index, process, process.start("build", **self._build))

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _retire(self, replica: _Replica, error: Exception) -> None:
        with self._changed:
            is_news = replica.failure is None and not self._is_closed
            replica.failure = replica.failure or error
            self._changed.notify_all()
        if is_news:
            logger.warning("replica %d failed: %s", replica.index, describe(error))
        replica.process.kill()

    def _keep(self, replica: _Replica) -> None:
        """Replaces one replica each time that it ends. A bad GPU is tried ever more seldom."""
        delay = _FIRST_DELAY_SECONDS
        while True:
            try:
                result_within(replica.built, BUILD_SECONDS)
            except Exception as error:
                self._retire(replica, error)
            began = time.monotonic()
            with self._changed:
                while not (self._is_closed or replica.process.ending):
                    self._changed.wait()
                self._retire(replica, EngineLostError(replica.process.ending))
                if time.monotonic() - began >= _LONGEST_DELAY_SECONDS:
                    delay = _FIRST_DELAY_SECONDS
                while True:
                    if self._changed.wait_for(lambda: self._is_closed, delay):
                        return
                    delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
                    try:
                        replica = self._replicas[replica.index] = self._spawn(replica.index)
                        break
                    except OSError as error:
                        logger.warning("cannot start replica %d: %s", replica.index, error)

    def _discard(self) -> None:
        if self._staged is not None:
            self._staged.close()
        self._staged = None
