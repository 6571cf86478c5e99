"""Sends batches of jobs to the hub, and waits for what becomes of them."""

import ctypes
import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import (
    DEFAULT_TIMEOUT,
    SLICE_MS,
    address_of,
    from_text,
    logger,
    sized,
)
from sparrowrl._errors import InvalidError, WaitTimeoutError
from sparrowrl._payloads import job_to_bytes
from sparrowrl._rollouts import Job
from sparrowrl._trainer.batch_numbers import BatchNumbers
from sparrowrl._trainer.groups import Dropped, Group, read_result

_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_EVERY_SECONDS = 30.0
_REMINDER_EVERY_SECONDS = 60.0


@dataclass
class Submission:
    """One of the hub's batches. Its mappings are keyed by the prompt's index."""

    number: int
    min_version: int
    jobs: dict[int, Job] = field(default_factory=dict)
    # Each job's position in the hub's batch, unless it ended in one that was replaced.
    places: dict[int, int] = field(default_factory=dict)
    # A job that is refused loses its outcome, and gets another.
    outcomes: dict[int, Group | Dropped] = field(default_factory=dict)
    # Each actor gets one warning for a batch.
    offenders: set[str] = field(default_factory=set)
    is_released: bool = False


class Wait:
    """When one wait for a batch began, and when it is next worth a line in the log."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.notice_due = self.began + _FIRST_NOTICE_SECONDS
        self.reminder_due = self.began + _REMINDER_EVERY_SECONDS


class Submissions:
    def __init__(
        self,
        handle: Handle,
        timeout: float | None,
        vocabulary: int | None,
        newest_version: Callable[[], int],
    ) -> None:
        self._handle, self._vocabulary, self._newest_version = handle, vocabulary, newest_version
        if timeout is None:
            # A shorter timeout would let one hung job end the run before the hub drops that job.
            state = self._state()
            timeout = DEFAULT_TIMEOUT + state.max_attempts * state.job_deadline_ms / 1000
        self.timeout = timeout
        self.numbers = BatchNumbers()
        # arrivals() is also called from the background, and reads results that refusing frees.
        self._lock = threading.RLock()

    def submit(self, jobs: Mapping[int, Job], min_version: int) -> Submission:
        with self.numbers.lock:
            submission = Submission(self.numbers.take(is_single=False), min_version)
            self.add(submission, jobs)
        return submission

    def add(self, submission: Submission, jobs: Mapping[int, Job]) -> None:
        payloads = [job_to_bytes(job) for job in jobs.values()]
        table = (abi.spw_bytes * len(payloads))(
            *(abi.spw_bytes(address_of(each), len(each)) for each in payloads)
        )
        with self._lock:
            self._handle.call(
                "submit", submission.number, submission.min_version, table, len(table)
            )
            submission.places |= zip(jobs, itertools.count(len(submission.places)), strict=False)
            submission.jobs |= jobs

    def refuse(self, submission: Submission, index: int, actor: str, found: str) -> None:
        """The job runs again, or is dropped if that was its last attempt."""
        level = logging.DEBUG if actor in submission.offenders else logging.WARNING
        logger.log(level, "refused prompt %d: actor %r sent %s", index, actor, found)
        submission.offenders.add(actor)
        why = f"actor {actor!r} sent {found}".encode(errors="replace")
        with self._lock:
            if index in submission.places:
                self._handle.call("refuse", submission.number, submission.places[index], why)
            else:
                self.add(submission, {index: submission.jobs[index]})
            submission.outcomes.pop(index, None)

    def arrivals(self, submission: Submission) -> dict[int, Group | Dropped]:
        """The jobs that have a sound result or are dropped, in their order. It does not wait."""
        with self._lock, self._handle.borrow():
            if awaited := submission.jobs.keys() - submission.outcomes.keys():
                results = (abi.spw_result * len(submission.places))()
                self._handle.call("peek", submission.number, results, len(results))
                for index in sorted(awaited):
                    if (result := results[submission.places[index]]).actor is not None:
                        self._read(submission, index, result)
            return {n: submission.outcomes[n] for n in submission.jobs if n in submission.outcomes}

    def _read(self, submission: Submission, index: int, result: abi.spw_result) -> None:
        try:
            outcome = read_result(index, submission.jobs[index], result, self._vocabulary)
        except ValueError as error:
            self.refuse(submission, index, from_text(result.actor), str(error))
        else:
            submission.outcomes[index] = outcome

    def wait_briefly(
        self, submission: Submission, wait: Wait, *, milliseconds: int = SLICE_MS
    ) -> None:
        """Returns after a moment, or once every job has an outcome. Raises when `wait` is over."""
        if submission.is_released:
            return
        if submission.min_version > self._newest_version():
            self._submit_again(submission)
        results, count = ctypes.POINTER(abi.spw_result)(), ctypes.c_size_t()
        try:
            self._handle.call("collect", submission.number, milliseconds, results, count)
        except WaitTimeoutError as waiting:
            now, stalled = time.monotonic(), not self._state().ready_actors
            self.require_time_left(wait, str(waiting))
            if stalled and now >= wait.notice_due:
                logger.warning("%s", waiting)
                wait.notice_due = now + _NOTICE_EVERY_SECONDS
            elif not stalled and now >= wait.reminder_due:
                logger.info("%s; sparrow status tells why", waiting)
                wait.reminder_due = now + _REMINDER_EVERY_SECONDS

    def _submit_again(self, submission: Submission) -> None:
        """A hub that was restored from a backup numbers its versions from there again."""
        with self.numbers.lock, self._lock:
            ended = self.arrivals(submission)
            if unended := {n: job for n, job in submission.jobs.items() if n not in ended}:
                self._handle.call("release", submission.number)
                submission.number = self.numbers.take(is_single=False)
                submission.min_version, submission.places = self._newest_version(), {}
                self.add(submission, unended)

    def require_time_left(self, wait: Wait, what: str) -> None:
        if time.monotonic() >= wait.began + self.timeout:
            raise WaitTimeoutError(f"{what} (gave up after {self.timeout:g} seconds)") from None

    def set_scoring(self, scoring: bool) -> None:
        with suppress(InvalidError):
            self._handle.call("set_scoring", scoring)

    def release(self, submission: Submission) -> None:
        # An unfinished generator may be collected long after the trainer is closed.
        with suppress(InvalidError), self._lock:
            submission.is_released = True
            self._handle.call("release", submission.number)

    def _state(self) -> abi.spw_job_state:
        state = sized(abi.spw_job_state)
        self._handle.call("get_job_state", state)
        return state
