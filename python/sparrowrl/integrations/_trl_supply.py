"""Keeps a data set's prompts running as single jobs, and gives TRL their samples in order."""

import asyncio
import concurrent.futures
import itertools
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from sparrowrl._errors import DroppedError, InvalidError, RefusedError, SparrowError
from sparrowrl._rollouts import Job
from sparrowrl._trainer.groups import Group
from sparrowrl._trainer.prompt_feed import Feed, Position
from sparrowrl._trainer.trainer import Trainer
from sparrowrl.integrations._trl_samples import samples_of

_MOST_USELESS_GROUPS_IN_A_ROW = 4096

_Scored = tuple[list[object], dict[str, object]]


class _Running(NamedTuple):
    number: int
    job: Job
    # The version that the job asked for.
    version: int
    scoring: Future[_Scored | BaseException]


class Supply:
    """What TRL takes for its worker's queue of samples. It works only while TRL asks for one."""

    def __init__(
        self,
        owner: Any,  # noqa: ANN401
        size: int,
        reward_funcs: Sequence[Callable[..., Any]],
        report: Callable[[dict[str, object]], None],
    ) -> None:
        self._owner, self._size, self._reward_funcs = owner, size, reward_funcs
        self._report = report
        self._rows: dict[int, Mapping[str, Any]] = {}
        self._running: deque[_Running] = deque()
        self._samples: deque[object] = deque()

    def begin(self, run: Trainer, *, first_row: int, trl_version: int) -> None:
        args = self._owner.args
        template = Job(
            prompt="",
            samples=args.num_generations,
            max_new_tokens=args.max_completion_length,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k,
            seed=run.state_dict()["seed"],
        )
        self._run, self._useless, self._one_at_a_time = run, 0, asyncio.Lock()
        self._feed = Feed(self._prompts(first_row), template, Position(pass_number=0))
        self._version_offset = trl_version - self._position(self._published())

    def end(self) -> None:
        while self._running:
            self._running.pop().scoring.cancel()
        self._samples.clear()

    def qsize(self) -> int:
        return len(self._samples)

    def get(self, timeout: float) -> object:
        while not self._samples:
            self._start_more()
            if not concurrent.futures.wait([self._running[0].scoring], timeout).done:
                raise queue.Empty
            index, job, version, scoring = self._running.popleft()
            scored = scoring.result()
            # The hub lost the job's version, and TRL has published another since.
            if isinstance(scored, RefusedError) and version != self._published():
                self._running.appendleft(self._start(index, job))
            elif isinstance(scored, BaseException):
                raise scored
            else:
                del self._rows[index]
                self._feed.consume([index])
                self._take(index, *scored)
        return self._samples.popleft()

    def _take(self, index: int, samples: list[object], metrics: dict[str, object]) -> None:
        self._report(metrics)
        # A bare number tells TRL that the prompt is consumed, with nothing to train on.
        self._samples += samples or [index]
        self._useless = 0 if samples else self._useless + 1
        if self._useless >= _MOST_USELESS_GROUPS_IN_A_ROW:
            raise SparrowError(f"{self._useless} groups in a row were dropped or had equal rewards")

    def _start_more(self) -> None:
        # TRL fetches a step ahead, which leaves one step fewer than it allows.
        ahead = max(self._owner.args.max_staleness - 1, 0)
        while len(self._running) <= ahead * self._size:
            jobs = self._feed.take(self._size)
            self._running += (self._start(index, job) for index, job in jobs.items())

    def _start(self, index: int, job: Job) -> _Running:
        scoring = self._score(index, self._rows[index], self._run.generate(job))
        return _Running(index, job, self._published(), self._run._background.start(scoring))  # noqa: SLF001

    def _published(self) -> int:
        return self._run._unbroken[-1]  # noqa: SLF001

    async def _score(
        self, index: int, row: Mapping[str, Any], generating: Future[Group]
    ) -> _Scored | BaseException:
        try:
            try:
                group = await asyncio.wrap_future(generating)
            except DroppedError:
                return [], {}
            version = self._position(group.version) + self._version_offset
            async with self._one_at_a_time:
                return await samples_of(group, index, row, self._reward_funcs, version)
        # sys.exit() in a reward would end the event loop, and leave TRL waiting.
        except BaseException as error:
            return error

    def _position(self, version: int) -> int:
        """TRL measures staleness by differences, so numbers that a hub skipped must not count."""
        return self._run._numbering.position(version)  # noqa: SLF001

    def _prompts(self, first_row: int) -> Iterator[Mapping[str, Any]]:
        template_options = self._owner.args.chat_template_kwargs
        endless = _over_and_over(self._owner.train_dataset)
        for index, row in enumerate(itertools.islice(endless, first_row, None)):
            self._rows[index] = row
            if template_options and not isinstance(row["prompt"], str):
                tokens = self._owner.processing_class.apply_chat_template(
                    row["prompt"], add_generation_prompt=True, return_dict=False, **template_options
                )
                row = {**row, "prompt": tokens}
            yield row


def _over_and_over(dataset: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    while True:
        rows = iter(dataset)
        if (first := next(rows, None)) is None:
            raise InvalidError("train_dataset is empty, or can be read only once")
        yield first
        yield from rows
