"""Jobs that are wanted one by one, each behind a future. They travel in the hub's batches."""

import ctypes
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import SLICE_MS, address_of, from_text, logger, sized
from sparrowrl._errors import (
    DroppedError,
    InvalidError,
    RefusedError,
    WaitTimeoutError,
)
from sparrowrl._payloads import job_to_bytes
from sparrowrl._rollouts import Job
from sparrowrl._trainer.batch_numbers import BatchNumbers
from sparrowrl._trainer.groups import Dropped, Group, read_result

MOST_OPEN_JOBS = 65_536
# With these, single jobs leave room for whole batches within the hub's limits.
_JOBS_IN_A_BATCH = 1024
_MOST_BATCHES = 128
_MOST_OPEN_BYTES = 448 * 2**20
# A job that has ended is released with its batch, which is cheaper, unless this much lingers.
_MOST_LINGERING_BYTES = 64 * 2**20
_ARRIVALS_AT_ONCE = 256
_REVIEW_EVERY_SECONDS = 1.0
_NOTICE_EVERY_SECONDS = 30.0


@dataclass(eq=False)
class _Open:
    job: Job
    number: int
    min_version: int
    size: int
    began: float = field(default_factory=time.monotonic)
    future: Future[Group] = field(default_factory=Future)


@dataclass(eq=False)
class _HubBatch:
    """Its jobs are keyed by their places in it."""

    number: int
    min_version: int
    count: int = 0
    # False once it is full, and while `count` may be wrong, as Ctrl-C can leave it.
    has_room: bool = True
    open_bytes: int = 0
    open: dict[int, _Open] = field(default_factory=dict)
    lingering: list[int] = field(default_factory=list)
    lingering_bytes: int = 0


class SingleJobs:
    """Only its own thread reads or releases results, so none is freed while it is being read.

    `newest_version` tells what the hub has, unless a version is on its way there.
    """

    def __init__(
        self,
        handle: Handle,
        numbers: BatchNumbers,
        *,
        vocabulary: int | None,
        timeout: float,
        most_open: int,
        newest_version: Callable[[], int | None],
    ) -> None:
        self._handle, self._numbers, self._vocabulary = handle, numbers, vocabulary
        self._timeout, self._most_open, self._newest_version = timeout, most_open, newest_version
        self._room = threading.Condition()
        self._batches: dict[int, _HubBatch] = {}
        self._started = 0
        self._cancelled: list[tuple[_HubBatch, int]] = []
        self._thread: threading.Thread | None = None
        self._notice_due = 0.0

    def start(
        self, job: Job, min_version: int, conversation: str | None, timeout: float | None
    ) -> Future[Group]:
        payload, key = job_to_bytes(job), _key_of(conversation)
        timeout = self._timeout if timeout is None else timeout
        if not timeout >= 0:
            raise InvalidError(f"a timeout is a number of seconds from 0 on, not {timeout!r}")
        deadline = time.monotonic() + timeout
        with self._room:
            opened = _Open(job, self._started, min_version, len(payload))
            while not (batch := self._try_to_submit(opened, payload, key)):
                # A future's callback runs on the thread that would have to make the room.
                left = deadline - time.monotonic()
                if left <= 0 or threading.current_thread() is self._thread:
                    raise WaitTimeoutError(
                        f"no room for another job, with {self._open_count()} open in "
                        f"{len(self._batches)} batches: wait for some of them, or cancel some"
                    )
                self._room.wait(min(left, _REVIEW_EVERY_SECONDS))
                opened = _Open(job, self._started, min_version, len(payload))
            place = batch.count - 1
        opened.future.add_done_callback(_noting_cancellation(self._cancelled, batch, place))
        return opened.future

    def _open_count(self) -> int:
        return sum(len(batch.open) for batch in self._batches.values())

    def _try_to_submit(self, opened: _Open, payload: bytes, key: int) -> _HubBatch | None:
        # A callback may follow its job with another, even if another thread has taken the room.
        allowance = 1.5 if threading.current_thread() is self._thread else 1
        open_bytes = sum(batch.open_bytes for batch in self._batches.values())
        if (
            self._open_count() >= allowance * self._most_open
            or open_bytes >= allowance * _MOST_OPEN_BYTES
        ):
            return None
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="sparrow-jobs", daemon=True)
            self._thread.start()
        with self._numbers.lock:
            batch = self._batch_with_room(opened.min_version)
            if batch is None and len(self._batches) >= allowance * _MOST_BATCHES:
                return None
            batch = batch or _HubBatch(self._numbers.take(is_single=True), opened.min_version)
            batch.has_room, self._batches[batch.number] = False, batch
            sent = abi.spw_bytes(address_of(payload), len(payload))
            try:
                self._handle.call(
                    "submit_singly", batch.number, batch.min_version, sent, ctypes.c_uint64(key), 1
                )
            except (InvalidError, RefusedError) as error:
                batch.has_room = True
                self._release_if_empty(batch)
                if isinstance(error, InvalidError):
                    raise
                return None
        self._started += 1
        batch.open[batch.count] = opened
        batch.open_bytes += opened.size
        batch.count += 1
        batch.has_room = batch.count < _JOBS_IN_A_BATCH
        return batch

    def _batch_with_room(self, min_version: int) -> _HubBatch | None:
        for batch in reversed(self._batches.values()):
            # Lower numbers are served first, and a job must not pass a batch that came before it.
            if batch.number < self._numbers.newest_whole or not batch.has_room:
                break
            if batch.min_version == min_version:
                return batch
        return None

    def _release_if_empty(self, batch: _HubBatch) -> None:
        if not batch.open:
            del self._batches[batch.number]
            with suppress(InvalidError):
                self._handle.call("release", batch.number)

    def _run(self) -> None:
        arrivals = (abi.spw_arrival * _ARRIVALS_AT_ONCE)()
        review_due = time.monotonic() + _REVIEW_EVERY_SECONDS
        while True:
            try:
                self._take(arrivals)
                self._release_cancelled()
                if time.monotonic() >= review_due:
                    review_due = time.monotonic() + _REVIEW_EVERY_SECONDS
                    self._review()
            # A callback's sys.exit() must not leave the other futures waiting.
            except BaseException as error:
                self._fail(error, lambda _: True)
            with self._room:
                if not self._batches:
                    self._thread = None
                    return

    def _take(self, arrivals: ctypes.Array[abi.spw_arrival]) -> None:
        count = ctypes.c_size_t()
        with self._handle.borrow():
            with suppress(WaitTimeoutError):
                self._handle.call("take_arrivals", SLICE_MS, arrivals, len(arrivals), count)
            for arrival in arrivals[: count.value]:
                with self._room:
                    batch = self._batches.get(arrival.batch)
                    # A call that was interrupted may have left a job that has no future.
                    opened = batch.open.get(arrival.index) if batch else None
                if batch and opened and (outcome := self._read(opened, arrival)):
                    self._end(batch, arrival.index, arrival.result.payload.size)
                    _resolve(opened.future, outcome)

    def _read(self, opened: _Open, arrival: abi.spw_arrival) -> Group | DroppedError | None:
        """None if the result was refused, so that the job runs again."""
        try:
            outcome = read_result(opened.number, opened.job, arrival.result, self._vocabulary)
        except ValueError as error:
            why = f"actor {from_text(arrival.result.actor)!r} sent {error}"
            logger.warning("refused job %d: %s", opened.number, why)
            self._handle.call("refuse", arrival.batch, arrival.index, why.encode(errors="replace"))
            return None
        return DroppedError(outcome.reason) if isinstance(outcome, Dropped) else outcome

    def _end(self, batch: _HubBatch, place: int, result_bytes: int | None) -> None:
        """With None for the result's size, the job has not ended at the hub."""
        with self._room, suppress(InvalidError):
            size = batch.open.pop(place).size
            batch.open_bytes -= size
            self._room.notify(1 if batch.open else self._most_open)
            if not batch.open:
                self._release_if_empty(batch)
            elif result_bytes is None:
                self._handle.call("release_job", batch.number, place)
            else:
                batch.lingering.append(place)
                batch.lingering_bytes += size + result_bytes

    def _release_cancelled(self) -> None:
        while self._cancelled:
            batch, place = self._cancelled.pop()
            if place in batch.open:
                self._end(batch, place, None)

    def _review(self) -> None:
        with self._room:
            if sum(b.lingering_bytes for b in self._batches.values()) > _MOST_LINGERING_BYTES:
                for batch in self._batches.values():
                    while batch.lingering:
                        self._handle.call("release_job", batch.number, batch.lingering.pop())
                    batch.lingering_bytes = 0
                self._room.notify_all()
            for batch in list(self._batches.values()):
                self._release_if_empty(batch)
            count = self._open_count()
            oldest = [next(iter(batch.open.values())).began for batch in self._batches.values()]
        now = time.monotonic()
        waited = now - min(oldest, default=now)
        state = sized(abi.spw_job_state)
        self._handle.call("get_job_state", state)
        why = "" if state.ready_actors else ", and no actor is ready to take one"
        if why and waited > _REVIEW_EVERY_SECONDS and now >= self._notice_due:
            logger.warning("still waiting for %d jobs%s", count, why)
            self._notice_due = now + _NOTICE_EVERY_SECONDS
        if waited >= self._timeout:
            late = WaitTimeoutError(
                f"a job has not ended{why} (gave up after {self._timeout:g} seconds)"
            )
            self._fail(late, lambda opened: now - opened.began >= self._timeout)
        started = self._started
        if (newest := self._newest_version()) is not None:
            lost = RefusedError(f"the hub has no version after {newest}: publish() again")
            self._fail(lost, lambda each: each.min_version > newest and each.number < started)

    def _fail(self, error: BaseException, is_affected: Callable[[_Open], bool]) -> None:
        with self._room:
            affected = [
                (batch, place, opened)
                for batch in self._batches.values()
                for place, opened in batch.open.items()
                if is_affected(opened)
            ]
            for batch in list(self._batches.values()):
                self._release_if_empty(batch)
        for batch, place, opened in affected:
            self._end(batch, place, None)
            with suppress(SystemExit):
                _resolve(opened.future, error)


def _key_of(conversation: str | None) -> int:
    if conversation is None:
        return 0
    if not isinstance(conversation, str):
        raise InvalidError(
            f"a conversation is named by a string, not {type(conversation).__name__}"
        )
    named = hashlib.blake2b(conversation.encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(named.digest(), "little") or 1


def _noting_cancellation(
    cancelled: list[tuple[_HubBatch, int]], batch: _HubBatch, place: int
) -> Callable[[Future[Group]], None]:
    def note(future: Future[Group]) -> None:
        if future.cancelled():
            # Until this call, wait() and as_completed() do not count the future as done.
            future.set_running_or_notify_cancel()
            cancelled.append((batch, place))

    return note


def _resolve(future: Future[Group], outcome: Group | BaseException) -> None:
    with suppress(InvalidStateError):
        if isinstance(outcome, Group):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)
