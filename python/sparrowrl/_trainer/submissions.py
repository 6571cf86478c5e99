"""Sends batches of jobs to the hub, and waits for what becomes of them."""

import ctypes
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import (
    DEFAULT_TIMEOUT,
    address_of,
    from_text,
    logger,
    sized,
    wait_in_slices,
)
from sparrowrl._errors import InvalidError, WaitTimeoutError
from sparrowrl._payloads import job_to_bytes
from sparrowrl._rollouts import Job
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
    # Each job's position in the hub's batch.
    places: dict[int, int] = field(default_factory=dict)
    # The jobs that were added or refused since it was last collected.
    awaited: dict[int, Job] = field(default_factory=dict)
    # Each actor gets one warning for a batch.
    offenders: set[str] = field(default_factory=set)


class Submissions:
    def __init__(self, handle: Handle, timeout: float | None, vocabulary: int | None) -> None:
        self._handle, self._vocabulary = handle, vocabulary
        if timeout is None:
            # A shorter timeout would let one hung job end the run before the hub drops that job.
            state = self._state()
            timeout = DEFAULT_TIMEOUT + state.max_attempts * state.job_deadline_ms / 1000
        self._timeout = timeout
        self._numbers = itertools.count()

    def submit(self, jobs: Mapping[int, Job], min_version: int) -> Submission:
        submission = Submission(next(self._numbers), min_version)
        self.add(submission, jobs)
        return submission

    def add(self, submission: Submission, jobs: Mapping[int, Job]) -> None:
        payloads = [job_to_bytes(job) for job in jobs.values()]
        table = (abi.spw_bytes * len(payloads))(
            *(abi.spw_bytes(address_of(each), len(each)) for each in payloads)
        )
        self._handle.call("submit", submission.number, submission.min_version, table, len(table))
        submission.places |= zip(jobs, itertools.count(len(submission.places)), strict=False)
        submission.jobs |= jobs
        submission.awaited |= jobs

    def refuse(self, submission: Submission, index: int, actor: str, found: str) -> None:
        """The job runs again, or is dropped if that was its last attempt."""
        level = logging.DEBUG if actor in submission.offenders else logging.WARNING
        logger.log(level, "refused prompt %d: actor %r sent %s", index, actor, found)
        submission.offenders.add(actor)
        why = f"actor {actor!r} sent {found}".encode(errors="replace")
        self._handle.call("refuse", submission.number, submission.places[index], why)
        submission.awaited[index] = submission.jobs[index]

    def collect(
        self, submission: Submission, meanwhile: Callable[[], None]
    ) -> dict[int, Group | Dropped]:
        """Waits until each awaited job has a sound result or is dropped, and keeps their order."""
        order = list(submission.awaited)
        outcomes: dict[int, Group | Dropped] = {}
        while submission.awaited:
            faults = {}
            with self._handle.borrow():
                results = self._await_results(submission, meanwhile)
                jobs, submission.awaited = submission.awaited, {}
                for index, job in jobs.items():
                    result = results[submission.places[index]]
                    try:
                        outcomes[index] = read_result(index, job, result, self._vocabulary)
                    except ValueError as error:
                        faults[index] = from_text(result.actor), str(error)
            for index, (actor, found) in faults.items():
                self.refuse(submission, index, actor, found)
        return {index: outcomes[index] for index in order}

    def _await_results(
        self, submission: Submission, meanwhile: Callable[[], None]
    ) -> list[abi.spw_result]:
        results, count = ctypes.POINTER(abi.spw_result)(), ctypes.c_size_t()
        notice_due = time.monotonic() + _FIRST_NOTICE_SECONDS
        reminder_due = time.monotonic() + _REMINDER_EVERY_SECONDS

        def attempt(milliseconds: int) -> None:
            nonlocal notice_due, reminder_due
            try:
                self._handle.call("collect", submission.number, milliseconds, results, count)
            except WaitTimeoutError as waiting:
                meanwhile()
                now, stalled = time.monotonic(), not self._state().ready_actors
                if stalled and now >= notice_due:
                    logger.warning("%s", waiting)
                    notice_due = now + _NOTICE_EVERY_SECONDS
                elif not stalled and now >= reminder_due:
                    logger.info("%s; sparrow status tells why", waiting)
                    reminder_due = now + _REMINDER_EVERY_SECONDS
                raise

        wait_in_slices(attempt, self._timeout)
        return results[: count.value]

    def release(self, submission: Submission) -> None:
        # An unfinished generator may be collected long after the trainer is closed.
        with suppress(InvalidError):
            self._handle.call("release", submission.number)

    def _state(self) -> abi.spw_job_state:
        state = sized(abi.spw_job_state)
        self._handle.call("get_job_state", state)
        return state
