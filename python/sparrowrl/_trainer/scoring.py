"""Rewards groups as they arrive: in the background where the functions allow it."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sparrowrl._binding.library import logger
from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import amended
from sparrowrl._trainer.groups import Dropped, Group
from sparrowrl._trainer.rewards import (
    Reward,
    call_here,
    call_in_the_background,
    limit_of,
    runs_on_the_caller,
)

_LOOK_EVERY_SECONDS = 0.1
_CLOSE_SECONDS = 2.0


class Background:
    """A trainer's one event loop, since an async client belongs to the first that it is used on."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        # By function, so that an evaluation shares the limit of the training that it runs beside.
        self._turns: list[tuple[object, int, asyncio.Semaphore]] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._lock:
            if self._is_closed:
                work.close()
                raise InvalidError("the publisher is closed")
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=_run, args=[self._loop], name="sparrow-rewards", daemon=True
                ).start()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def turns_for(self, reward: Reward) -> asyncio.Semaphore:
        key = reward.function, limit_of(reward)
        with self._lock:
            if not (found := [each[2] for each in self._turns if each[:2] == key]):
                found = [asyncio.Semaphore(limit_of(reward))]
                self._turns.append((*key, found[0]))
        return found[0]

    def close(self) -> None:
        with self._lock:
            loop, self._loop, self._is_closed = self._loop, None, True
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=_CLOSE_SECONDS))
    loop.close()


@dataclass
class _Calls:
    """One group's calls, by the reward's name and the rollout's place."""

    group: Group
    futures: dict[tuple[str, int], Future[float | Exception]] = field(default_factory=dict)


class Scorer:
    """One pass's rewards. Only start() may be called from the background."""

    def __init__(
        self, rewards: Sequence[Reward], background: Background, stop: threading.Event | None
    ) -> None:
        self._rewards, self._background, self._stop = rewards, background, stop
        self._here = [each for each in rewards if runs_on_the_caller(each)]
        self._elsewhere = [
            (each, background.turns_for(each)) for each in rewards if each not in self._here
        ]
        self._started: dict[int, _Calls] = {}
        self._lock = threading.Lock()
        self._looking: Future[None] | None = None
        self._failures = 0

    def look_ahead(self, arrivals: Callable[[], Sequence[Group | Dropped]]) -> None:
        """Starts on the groups that come while the caller is busy with something else."""

        async def look() -> None:
            while True:
                # The caller meets the same error, when it next asks the hub.
                with suppress(InvalidError):
                    for each in arrivals():
                        self.start(each)
                await asyncio.sleep(_LOOK_EVERY_SECONDS)

        if self._elsewhere:
            self._looking = self._background.start(look())

    def start(self, outcome: Group | Dropped) -> None:
        if not isinstance(outcome, Group):
            return
        with self._lock:
            if id(outcome) not in self._started:
                calls = self._started[id(outcome)] = _Calls(outcome)
                for reward, turns in self._elsewhere:
                    for place in _unrewarded(outcome):
                        call = call_in_the_background(
                            reward, outcome, outcome.rollouts[place], turns
                        )
                        calls.futures[reward.name, place] = self._background.start(call)

    def finish(self, outcome: Group | Dropped, check: Callable[[], None]) -> Group | Dropped | None:
        """Makes the calls that belong to this thread, with check() before each. None if others
        are still running."""
        if not isinstance(outcome, Group) or not self._rewards:
            return outcome
        self.start(outcome)
        futures = self._started[id(outcome)].futures
        for reward in self._here:
            for place in _unrewarded(outcome):
                if (reward.name, place) not in futures:
                    check()
                    value = call_here(reward, outcome, outcome.rollouts[place], self._stop)
                    if isinstance(value, Exception) and reward.on_failure == "raise":
                        raise value
                    futures[reward.name, place] = Future()
                    futures[reward.name, place].set_result(value)
        if not all(each.done() for each in futures.values()):
            return None
        return self._combine(outcome, {key: each.result() for key, each in futures.items()})

    def forget_all_but(self, kept: Callable[[], Sequence[Group | Dropped]]) -> None:
        with self._lock:
            for key in self._started.keys() - set(map(id, kept())):
                for future in self._started.pop(key).futures.values():
                    future.cancel()

    def take_failures(self) -> int:
        """The calls that have failed for good since this was last asked."""
        failures, self._failures = self._failures, 0
        return failures

    def close(self) -> None:
        # Cancelling fails once the trainer has closed its loop, which has ended the calls.
        with suppress(RuntimeError):
            if self._looking is not None:
                self._looking.cancel()
            self.forget_all_but(tuple)

    def _combine(
        self, group: Group, values: dict[tuple[str, int], float | Exception]
    ) -> Group | Dropped:
        scores: dict[str, list[float | None]] = {}
        totals = dict.fromkeys(_unrewarded(group), 0.0)
        for reward in self._rewards:
            scores[reward.name] = [None] * len(group.rollouts)
            for place in totals:
                if isinstance(value := values[reward.name, place], Exception):
                    if reward.on_failure == "raise":
                        raise value
                    why = f"the reward {reward.name} failed: {type(value).__name__}: {value}"
                    if not self._failures:
                        logger.warning("prompt %d: %s", group.index, why)
                    self._failures += 1
                    if reward.on_failure == "drop":
                        return Dropped(index=group.index, prompt=group.prompt, reason=why)
                    value = float(reward.on_failure)
                scores[reward.name][place] = value
                totals[place] += reward.weight * value
        rollouts = tuple(
            amended(each, reward=totals[place]) if place in totals else each
            for place, each in enumerate(group.rollouts)
        )
        return replace(group, rollouts=rollouts, scores=scores)


def _unrewarded(group: Group) -> list[int]:
    return [place for place, each in enumerate(group.rollouts) if each.reward is None]
