"""A reward function with its weight and its limits, and how one call of it is made."""

from __future__ import annotations

import asyncio
import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from sparrowrl._binding.library import DEFAULT_TIMEOUT
from sparrowrl._errors import CancelledError, InvalidError, WaitTimeoutError
from sparrowrl._rollouts import Rollout
from sparrowrl._signals import Signalled, raising_on
from sparrowrl._trainer.groups import Group

RewardFunction = Callable[[Group, Rollout], float | Awaitable[float]]

MOST_AT_ONCE = 4096
MOST_RETRIES = 100
_ASYNC_AT_ONCE = 128
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_STOP_GRACE_SECONDS, _WATCH_EVERY_SECONDS = 3.0, 0.1


@dataclass(frozen=True)
class Reward:
    """`function(group, rollout)` gives a number, and may be async.

    A rollout's reward is the sum of the values times their weights. `name`, by default the
    function's, is its key in Group.scores.

    `concurrency` is how many calls run at once. It is 128 for an async function. For a plain one it
    is 1, which means on the thread that asks for the batch; more run on threads of their own.

    A call fails if it raises, gives no finite number, or lasts `timeout` seconds: by default an
    hour, or without limit on the caller's thread. After `retries` more calls, `on_failure` says
    what happens: "raise", "drop" the group, or a number to use in its place.
    """

    function: RewardFunction
    _: KW_ONLY
    weight: float = 1.0
    name: str = ""
    concurrency: int | None = None
    timeout: float | None = None
    retries: int = 0
    on_failure: Literal["raise", "drop"] | float = "raise"

    def __post_init__(self) -> None:
        at_once, timeout, choice = self.concurrency, self.timeout, self.on_failure
        for name, holds, expected in (
            ("function", callable(self.function), "a function"),
            ("weight", _is_number(self.weight), "a finite number"),
            ("name", isinstance(self.name, str), "text"),
            ("concurrency", at_once in (None, *range(1, MOST_AT_ONCE + 1)), f"1 to {MOST_AT_ONCE}"),
            ("timeout", timeout is None or (_is_number(timeout) and timeout > 0), "above 0"),
            ("retries", self.retries in range(MOST_RETRIES + 1), f"0 to {MOST_RETRIES}"),
            (
                "on_failure",
                choice in ("raise", "drop") or _is_number(choice),
                "raise, drop or a number",
            ),
        ):
            if not holds:
                raise InvalidError(f"a reward's {name} is {expected}, not {getattr(self, name)!r}")
        named: Any = getattr(self.function, "func", self.function)
        object.__setattr__(
            self, "name", self.name or getattr(named, "__name__", type(named).__name__)
        )


Rewards = RewardFunction | Reward | Sequence[RewardFunction | Reward] | None


def as_rewards(given: Rewards) -> list[Reward]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    rewards = [each if isinstance(each, Reward) else Reward(each) for each in listed]  # type: ignore[arg-type]
    if len(set(names := [each.name for each in rewards])) < len(names):
        raise InvalidError(f"the rewards are called {names}: give each a name of its own")
    return rewards


def limit_of(reward: Reward) -> int:
    return reward.concurrency or (_ASYNC_AT_ONCE if is_async(reward.function) else 1)


def runs_on_the_caller(reward: Reward) -> bool:
    """Such a function may use signals, or objects that belong to its thread."""
    can_be_timed = reward.timeout is None or threading.current_thread() is threading.main_thread()
    return not is_async(reward.function) and limit_of(reward) == 1 and can_be_timed


def call_here(
    reward: Reward, group: Group, rollout: Rollout, stop: threading.Event | None
) -> float | Exception:
    """Returns the last failure, if every try failed."""
    for attempt in range(reward.retries + 1):
        time.sleep(_pause_before(attempt))
        try:
            with _interrupting(reward.timeout, stop):
                return _checked(reward.function(group, rollout), group)
        except Signalled as signalled:
            if signalled.number != signal.SIGRTMAX:
                raise
            if stop is not None and stop.is_set():
                raise CancelledError(f"stopped while the reward {reward.name} ran") from None
            failure: Exception = _too_slow(reward, group)
        except Exception as error:
            failure = error
    return failure


async def call_in_the_background(
    reward: Reward, group: Group, rollout: Rollout, turns: asyncio.Semaphore
) -> float | Exception:
    """The timeout counts from when the call gets its turn."""
    for attempt in range(reward.retries + 1):
        await asyncio.sleep(_pause_before(attempt))
        async with turns:
            call = asyncio.ensure_future(_call(reward, group, rollout))
            try:
                await asyncio.wait([call], timeout=reward.timeout or DEFAULT_TIMEOUT)
                outcome = call.result() if call.done() else _too_slow(reward, group)
            finally:
                call.cancel()
        if not isinstance(outcome, Exception):
            break
    return outcome


async def _call(reward: Reward, group: Group, rollout: Rollout) -> float | Exception:
    try:
        if is_async(reward.function):
            value: Any = reward.function(group, rollout)
        else:
            value = await asyncio.wrap_future(on_a_thread(lambda: reward.function(group, rollout)))
        return _checked(await value if inspect.isawaitable(value) else value, group)
    except Exception as error:
        return error
    # sys.exit() would end the event loop, and a stray cancellation would look like our own.
    except BaseException as error:
        return InvalidError(f"the reward for prompt {group.index} raised {error!r}")


def on_a_thread(call: Callable[[], Any]) -> Future[Any]:
    """Not a pool's thread: a call that hangs would keep that, and keep the process from ending."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        # An asyncio future refuses this one, and would never end.
        except StopIteration as error:
            future.set_exception(RuntimeError(f"the reward raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="sparrow-reward", daemon=True).start()
    return future


@contextmanager
def _interrupting(seconds: float | None, stop: threading.Event | None) -> Iterator[None]:
    """After `seconds`, or soon after `stop`.

    Not with SIGALRM, which math-verify and many checkers of code use themselves.
    """
    caller, ended = threading.current_thread(), threading.Event()
    if (seconds is None and stop is None) or caller is not threading.main_thread():
        yield
        return

    def watch(deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0:
            if ended.wait(min(left, _WATCH_EVERY_SECONDS)):
                return
            if stop is not None and stop.is_set():
                deadline = min(deadline, time.monotonic() + _STOP_GRACE_SECONDS)
        signal.pthread_kill(caller.ident or 0, signal.SIGRTMAX)

    watcher = threading.Thread(target=watch, args=[time.monotonic() + (seconds or math.inf)])
    with raising_on(signal.SIGRTMAX):
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


def _checked(value: Any, group: Group) -> float:  # noqa: ANN401
    if isinstance(value, Exception):
        raise value
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidError("the reward returns a coroutine: define it with `async def`")
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise InvalidError(f"the reward for prompt {group.index} is {value!r}, not a finite number")
    return float(value)


def _too_slow(reward: Reward, group: Group) -> WaitTimeoutError:
    seconds = reward.timeout or DEFAULT_TIMEOUT
    return WaitTimeoutError(
        f"the reward {reward.name} took over {seconds:g} s for prompt {group.index}"
    )


def _pause_before(attempt: int) -> float:
    return (
        min(_FIRST_PAUSE_SECONDS * 2.0 ** (attempt - 1), _LONGEST_PAUSE_SECONDS) if attempt else 0
    )


def is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
