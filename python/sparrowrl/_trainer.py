"""A training loop's side of a run: it publishes the model, and gets rollouts back."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from sparrowrl import _abi
from sparrowrl._errors import InvalidError, WaitTimeoutError
from sparrowrl._groups import Batch, Dropped, Group, read_result
from sparrowrl._library import (
    DEFAULT_TIMEOUT,
    StrPath,
    address_of,
    logger,
    to_milliseconds,
    to_unsigned,
    wait_in_slices,
)
from sparrowrl._publisher import PublisherBase
from sparrowrl.rollouts import Job, Prompt, job_to_bytes

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_EVERY_SECONDS = 30.0
# How the library's timeouts say that nothing is being generated.
_STALLS = ("no actor", "reach the hub")


class _Submitted(NamedTuple):
    number: int
    jobs: dict[int, Job]  # by the position of their prompts


class Trainer(PublisherBase):
    """Publishes `model` as it is now, then trades prompts for rollouts.

    Actors build their engines from a transformers model's config and `tokenizer`, which by default
    is loaded from where the model was. For any other engine, give `files` instead.

    Each job's seed follows from `seed`. A job is dropped after `max_attempts` failures (3). A
    silent actor keeps its jobs for at least `lease` seconds (10), and a live one for at most
    `job_deadline` (an hour). The rest is as for Publisher.
    """

    def __init__(
        self,
        hub: str | None,
        model: torch.nn.Module,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        files: Mapping[str, bytes] | None = None,
        dtype: torch.dtype | None = None,
        step: int = 0,
        seed: int = 0,
        max_attempts: int | None = None,
        lease: float | None = None,
        job_deadline: float | None = None,
        encoding: str = "adaptive",
        threads: int | None = None,
        streams: int | None = None,
        scratch: StrPath | None = None,
        connect_timeout: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        # First, since connecting locks out the trainer before this one.
        if files is None:
            files = _engine_files(model, tokenizer, dtype)
        elif tokenizer is not None:
            raise InvalidError("give a tokenizer or files, not both")
        self._model, self._dtype, self._step = model, dtype, step
        self._job_seeds = (_job_seed(seed, count) for count in itertools.count())
        self._batch_numbers = itertools.count()
        super().__init__(
            hub,
            encoding=encoding,
            threads=threads,
            streams=streams,
            scratch=scratch,
            connect_timeout=connect_timeout,
            timeout=timeout,
            max_attempts=to_unsigned("max_attempts", max_attempts),
            lease_ms=to_milliseconds("lease", lease),
            job_deadline_ms=to_milliseconds("job_deadline", job_deadline),
        )
        try:
            self._publish(model, step=step, dtype=dtype, files=files, allow_removal=False)
        except BaseException:
            self._handle.close()
            raise

    def publish(self, *, step: int | None = None) -> int:
        """Reads the model as the next version, and returns its number. Sending goes on behind.

        `step` is the version's label, by default one more than the last.
        """
        step = self._step + 1 if step is None else step
        number = self._publish(
            self._model, step=step, dtype=self._dtype, files=None, allow_removal=False
        )
        self._step = step
        return number

    def batches(
        self,
        prompts: Iterable[Prompt],
        *,
        size: int,
        group: int,
        max_lag: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
    ) -> Generator[Batch, None, None]:
        """Yields a batch for each `size` prompts, in order, with `group` samples of each.

        No group is more than `max_lag` versions older than the newest one published when its batch
        is yielded. Up to that many later batches are generated while the caller trains.
        """
        if isinstance(prompts, str):
            raise InvalidError("prompts must be an iterable of prompts, not one string")
        for name, value, least in (("size", size, 1), ("group", group, 1), ("max_lag", max_lag, 0)):
            if not isinstance(value, int) or value < least:
                raise InvalidError(f"{name} is an integer from {least} on, not {value!r}")

        def make_job(index: int, prompt: Prompt) -> tuple[int, Job]:
            try:
                return index, Job(
                    prompt=prompt,
                    samples=group,
                    max_new_tokens=max_new_tokens,
                    temperature=temperature,
                    seed=next(self._job_seeds),
                )
            except ValueError as error:
                raise InvalidError(f"cannot make a job of prompt {index}: {error}") from None

        return self._pipeline(itertools.starmap(make_job, enumerate(prompts)), size, max_lag)

    def _pipeline(
        self, jobs: Iterator[tuple[int, Job]], size: int, max_lag: int
    ) -> Generator[Batch, None, None]:
        pending: deque[_Submitted] = deque()
        versions_per_batch = 1
        try:
            while True:
                # A batch asks only for a version that exists, so it never waits on the caller.
                while len(pending) <= max_lag // versions_per_batch and (
                    taken := dict(itertools.islice(jobs, size))
                ):
                    pending.append(self._submit(taken))
                if not pending:
                    return
                before = self._number
                yield self._finish(pending.popleft(), oldest=before - max_lag)
                versions_per_batch = max(self._number - before, 1)
        finally:
            for submitted in pending:
                self._release(submitted)

    def _finish(self, submitted: _Submitted, *, oldest: int) -> Batch:
        outcomes = self._collect(submitted)
        if stale := {
            index: submitted.jobs[index]
            for index, each in outcomes.items()
            if isinstance(each, Group) and each.version < oldest
        }:
            logger.warning(
                "generating %d groups again: several versions were published for one batch, "
                "which put them beyond max_lag",
                len(stale),
            )
            outcomes |= self._collect(self._submit(stale))
        dropped = tuple(each for each in outcomes.values() if isinstance(each, Dropped))
        for each in dropped:
            logger.warning("dropped prompt %d: %s", each.index, each.reason)
        groups = tuple(each for each in outcomes.values() if isinstance(each, Group))
        return Batch(groups=groups, dropped=dropped)

    def _submit(self, jobs: dict[int, Job]) -> _Submitted:
        payloads = [job_to_bytes(job) for job in jobs.values()]
        table = (_abi.spw_bytes * len(payloads))(
            *(_abi.spw_bytes(address_of(each), len(each)) for each in payloads)
        )
        submitted = _Submitted(next(self._batch_numbers), jobs)
        self._handle.call("submit", submitted.number, self._number, table, len(table))
        return submitted

    def _collect(self, submitted: _Submitted) -> dict[int, Group | Dropped]:
        results, count = ctypes.POINTER(_abi.spw_result)(), ctypes.c_size_t()
        notice_due = time.monotonic() + _FIRST_NOTICE_SECONDS

        def attempt(milliseconds: int) -> None:
            nonlocal notice_due
            try:
                self._handle.call("collect", submitted.number, milliseconds, results, count)
            except WaitTimeoutError as waiting:
                # The jobs may be waiting for a version that the hub has refused.
                with suppress(WaitTimeoutError):
                    self.wait(timeout=0)
                if time.monotonic() >= notice_due and any(s in str(waiting) for s in _STALLS):
                    logger.warning("%s", waiting)
                    notice_due = time.monotonic() + _NOTICE_EVERY_SECONDS
                raise

        try:
            with self._handle.borrow():
                wait_in_slices(attempt, self._timeout)
                pairs = zip(submitted.jobs.items(), results[: count.value], strict=True)
                return {index: read_result(index, job, result) for (index, job), result in pairs}
        finally:
            self._release(submitted)

    def _release(self, submitted: _Submitted) -> None:
        # An unfinished generator may be collected long after the trainer is closed.
        with suppress(InvalidError):
            self._handle.call("release", submitted.number)


def _job_seed(run_seed: int, count: int) -> int:
    hashed = hashlib.blake2b(f"{run_seed} {count}".encode(), digest_size=8).digest()
    return int.from_bytes(hashed, "little") >> 1


def _engine_files(
    model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None, dtype: torch.dtype | None
) -> dict[str, bytes]:
    import torch

    from sparrowrl.weights import side_files, unwrap

    bare = unwrap(model)
    if not hasattr(bare, "save_pretrained"):
        raise InvalidError(
            f"{type(bare).__name__} is not a transformers model: give the files that its engine "
            "is built from, or files={} if it needs none"
        )
    if tokenizer is None:
        tokenizer = _load_tokenizer(str(getattr(bare, "name_or_path", "")))
    return side_files(model, tokenizer, dtype or torch.bfloat16)


def _load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    if not source:
        raise InvalidError("the model was not loaded by name or from a folder: give its tokenizer")
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            source, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot load a tokenizer from {source}: give one") from error
    return tokenizer
