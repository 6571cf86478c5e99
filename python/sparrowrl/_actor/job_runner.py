"""Takes an actor's jobs from the hub, and runs each on a thread of its own."""

from __future__ import annotations

import ctypes
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from sparrowrl._actor.abandonment import abandoned_by
from sparrowrl._actor.managed_engine import ManagedEngine, describe, with_spans
from sparrowrl._actor.sampler import JobSampler, Sampler
from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import SLICE_MS, address_of, logger
from sparrowrl._errors import (
    CancelledError,
    InvalidError,
    MismatchError,
    RefusedError,
    WaitTimeoutError,
)
from sparrowrl._payloads import job_from_bytes, rollouts_to_bytes
from sparrowrl._result_checks import check_result
from sparrowrl._rollouts import Job, Rollout

if TYPE_CHECKING:
    from ctypes import _Pointer

    _Lease = _Pointer[abi.spw_job]

RolloutFunction = Callable[[Job, Sampler], Sequence[Rollout]]

_CHECK_LEASES_SECONDS = 1.0
_RETRY_SECONDS = 0.005
_THREADS_END_SECONDS = 2.0
# An engine still running a job this long after the lease ended is considered hung.
_HUNG_SECONDS = 600.0


class JobRunner:
    """The threads are daemons, so that a stuck job cannot keep the process alive."""

    def __init__(self, handle: Handle, rollout: RolloutFunction) -> None:
        self.engine: ManagedEngine | None = None
        self._handle, self._rollout = handle, rollout
        self._lock = threading.Lock()
        self._running: dict[_RunningJob, threading.Thread] = {}
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._taker = threading.Thread(target=self._take_jobs, name="sparrow-jobs", daemon=True)

    def start(self) -> None:
        self._taker.start()

    def require_running(self) -> None:
        if self._failure is not None:
            raise self._failure

    def stop(self) -> None:
        """Takes no more jobs."""
        self._stopping.set()
        if self._taker.is_alive():
            self._taker.join()

    def abandon(self, why: str) -> None:
        """Lets go of the engine and fails its jobs, without waiting for their threads."""
        with self._lock:
            self.engine = None
            for job in self._running:
                job.fail(why)

    def await_threads(self) -> None:
        deadline = time.monotonic() + _THREADS_END_SECONDS
        with self._lock:
            threads = list(self._running.values())
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _take_jobs(self) -> None:
        check_at = 0.0
        try:
            while not self._stopping.is_set():
                self._take_job()
                if time.monotonic() >= check_at:
                    self._check_leases()
                    check_at = time.monotonic() + _CHECK_LEASES_SECONDS
        except Exception as error:
            self._failure = error

    def _take_job(self) -> None:
        lease = ctypes.POINTER(abi.spw_job)()
        try:
            self._handle.call("take_job", SLICE_MS, lease)
        except WaitTimeoutError:
            # take_job returns at once while an update is ready, so avoid a busy loop.
            self._stopping.wait(_RETRY_SECONDS)
            return
        with self._lock:
            if self.engine is None:
                self._handle.call("fail_job", lease, b"the engine is out of service")
                return
            job = _RunningJob(self._handle, lease, self.engine)
            thread = threading.Thread(target=self._run, args=[job], name="sparrow-job", daemon=True)
            thread.start()
            self._running[job] = thread

    def _run(self, job: _RunningJob) -> None:
        try:
            job.run(self._rollout)
        finally:
            with self._lock:
                del self._running[job]

    def _check_leases(self) -> None:
        with self._lock:
            for job in self._running:
                job.check_lease()


class _RunningJob:
    """Keeps its lease while it is inside the engine, since draining waits only for leases."""

    def __init__(self, handle: Handle, lease: _Lease, engine: ManagedEngine) -> None:
        self._handle, self._engine = handle, engine
        self._label = f"job {lease.contents.index} of batch {lease.contents.batch}"
        payload = lease.contents.payload
        self._payload = ctypes.string_at(payload.data, payload.size)
        self._first_version = engine.active or 0

        self._changed = threading.Condition()
        self._lease: _Lease | None = lease
        self._may_generate = True
        self._calls = self._tokens = 0
        self._revoked_at: float | None = None
        self._abandoned: Future[None] = Future()

    def run(self, rollout: RolloutFunction) -> None:
        try:
            try:
                job = job_from_bytes(self._payload)
                made = rollout(job, JobSampler(job, self._generate, self._engine.tokenizer))
            finally:
                self._leave_engine()
            rollouts = with_spans(made, self._first_version, "a rollout function")
            _require_sound(rollouts, job, self._engine.vocabulary)
            result = rollouts_to_bytes(rollouts)
        # sys.exit() in a user's tool would end this thread alone, and keep the lease.
        except BaseException as error:
            self._await_withdrawal()
            if self._abandoned.done():
                self._give_up()
            elif self.fail(describe(error)):
                where = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{where.filename}:{where.lineno}"
                logger.warning("%s failed: %s (%s)", self._label, describe(error), place)
        else:
            self._finish(result)

    def fail(self, why: str) -> bool:
        """False if the job had ended already."""
        with self._changed:
            lease, self._lease, self._may_generate = self._lease, None, False
            if lease is not None:
                self._handle.call("fail_job", lease, why.encode(errors="replace"))
            self._changed.notify_all()
        return lease is not None

    def check_lease(self) -> None:
        """Gives up the job if the hub has revoked it. Otherwise it would delay later versions."""
        with self._changed:
            if self._lease is None:
                return
            with suppress(RefusedError):
                self._handle.call("progress", self._lease, self._tokens)
                return
            self._may_generate = False
            if self._revoked_at is None:
                self._revoked_at = time.monotonic()
                self._abandoned.set_result(None)
            if self._calls == 0:
                self._give_up()
            elif time.monotonic() - self._revoked_at > _HUNG_SECONDS:
                self._engine.declare_lost(f"it hangs on {self._label}")

    def _give_up(self) -> None:
        if self.fail("its lease is gone"):
            logger.info("gave up %s, which the hub has taken back", self._label)

    def _generate(self, job: Job) -> list[Rollout]:
        with self._changed:
            if not self._may_generate:
                raise CancelledError("the job has ended")
            self._calls += 1
        rollouts = []
        try:
            with abandoned_by(self._abandoned):
                rollouts = self._engine.generate(job)
        finally:
            with self._changed:
                self._calls -= 1
                self._tokens += sum(len(each.completion_tokens) for each in rollouts)
                self._changed.notify_all()
        return rollouts

    def _leave_engine(self) -> None:
        """Waits for any generate() calls that the rollout function's threads left running."""
        with self._changed:
            self._may_generate = False
            self._changed.wait_for(lambda: self._calls == 0)

    def _await_withdrawal(self) -> None:
        """Delays failing a lost engine's job, or the hub would send it straight back here."""
        if self._engine.is_lost:
            with self._changed:
                self._changed.wait_for(lambda: self._lease is None, _HUNG_SECONDS)

    def _finish(self, result: bytes) -> None:
        with self._changed:
            lease, self._lease = self._lease, None
            if lease is None:
                return
            try:
                sent = abi.spw_bytes(address_of(result), len(result))
                self._handle.call("finish_job", lease, sent, self._tokens)
            except (InvalidError, MismatchError) as error:
                logger.warning("%s failed: %s", self._label, error)


def _require_sound(rollouts: Sequence[Rollout], job: Job, vocabulary: int | None) -> None:
    try:
        check_result(rollouts, job, vocabulary)
    except ValueError as error:
        raise InvalidError(f"its result has {error}") from None
