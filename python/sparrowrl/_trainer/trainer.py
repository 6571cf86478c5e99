"""A training loop's side of a run: it publishes the model, and gets rollouts back."""

from __future__ import annotations

import functools
import statistics
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sparrowrl._binding import abi
from sparrowrl._binding.library import (
    DEFAULT_TIMEOUT,
    StrPath,
    logger,
    to_milliseconds,
    to_text,
    to_unsigned,
)
from sparrowrl._errors import CancelledError, InvalidError, RefusedError, WaitTimeoutError
from sparrowrl._loading import require_packages
from sparrowrl._result_checks import vocabulary_of
from sparrowrl._rollouts import Job
from sparrowrl._trainer import broadcast
from sparrowrl._trainer.base_model import base_options
from sparrowrl._trainer.carrying import CarryingPipeline
from sparrowrl._trainer.evaluation import MOST_EVALUATED, Evaluation, EvaluationJobs
from sparrowrl._trainer.groups import Batch, Group
from sparrowrl._trainer.logprob_gaps import GapJudge, Gaps
from sparrowrl._trainer.pipeline import Pipeline
from sparrowrl._trainer.prompt_feed import Feed, Position, Row
from sparrowrl._trainer.publisher import PublisherBase
from sparrowrl._trainer.ranks import group_of
from sparrowrl._trainer.rewards import Rewards, as_rewards
from sparrowrl._trainer.saved_state import Progress, progress_from_dict
from sparrowrl._trainer.scoring import Background, Scorer
from sparrowrl._trainer.single_jobs import MOST_OPEN_JOBS, SingleJobs
from sparrowrl._trainer.step_labels import StepLabels
from sparrowrl._trainer.submissions import Submissions

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from sparrowrl._gateway.server import Gateway
    from sparrowrl._trainer.logprob_gaps import Scored
    from sparrowrl._weights import Tensors


@dataclass(eq=False)
class _Pass:
    """One call of batches(), and the batch that it yielded last."""

    batch: Batch = field(default_factory=lambda: Batch(groups=()))
    refusals: dict[int, str] = field(default_factory=dict)
    # Where a resume begins if that batch is refused. None if this pass is inside another.
    position_before: Position | None = None


class Trainer(PublisherBase):
    """Publishes `model` as it is now, then trades prompts for rollouts.

    Actors build their engines from a transformers model's config and `tokenizer`, which by default
    is loaded from where the model was. For any other engine, give `files` instead.

    Each job's seed follows from `seed`. A job is dropped after `max_attempts` failures (3). A
    silent actor keeps its jobs for at least `lease` seconds (10), and a live one for at most
    `job_deadline` (an hour). With `in_flight`, actors activate a version without draining, so a
    rollout may have several spans. `timeout` is by default an hour, and for a batch an hour more
    than all of a job's attempts can take. The rest is as for Publisher.

    With `quantize` as "fp8" or "int8", the actors run the model in that format.

    With a `task`, jobs go only to the actors that run the task of that name. generate() waits
    while `max_open_jobs` of its jobs are open.

    `base` is where new actors can download the run's first weights, as "OWNER/NAME@COMMIT" at
    Hugging Face. By default it is where `model` was loaded from, and False names none.

    In a distributed trainer, every rank makes every call, and gets the same batches. The ranks are
    those of `process_group`: by default the world for an FSDP2 model, and a DDP model's own group.
    """

    def __init__(
        self,
        hub: str | None,
        model: Tensors,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        files: Mapping[str, bytes] | None = None,
        dtype: torch.dtype | None = None,
        quantize: str | None = None,
        step: int = 0,
        seed: int = 0,
        max_attempts: int | None = None,
        lease: float | None = None,
        job_deadline: float | None = None,
        in_flight: bool = False,
        task: str | None = None,
        max_open_jobs: int = 16_384,
        base: str | bool = True,
        process_group: torch.distributed.ProcessGroup | None = None,
        encoding: str = "adaptive",
        threads: int | None = None,
        streams: int | None = None,
        scratch: StrPath | None = None,
        connect_timeout: float | None = None,
        timeout: float | None = None,
    ) -> None:
        # Check the arguments first, since connecting may download the hub's weights.
        if files is None:
            files = _engine_files(model, tokenizer, dtype)
        elif tokenizer is not None:
            raise InvalidError("give a tokenizer or files, not both")
        _require_integer("max_open_jobs", max_open_jobs, 1, MOST_OPEN_JOBS)
        self._model, self._dtype, self._quantize = model, dtype, quantize
        self._files, self._name = files, _name_of(model)
        self._steps = StepLabels()
        self._gateways: weakref.WeakSet[Gateway] = weakref.WeakSet()
        self._progress = Progress(seed=to_unsigned("seed", seed, bits=63, least=0), step=step)
        # A quantized version shares few tensors with the model that it was loaded from.
        base = False if quantize and base is True else base
        # Set by load_state_dict(), and cleared by the next publish and the next pass.
        self._must_publish = self._must_resume = False
        self._in_a_pass = False
        self._passes: list[_Pass] = []
        self._judge = GapJudge()
        self._background = Background()
        # Those that need the newest version to stay the newest. Other ranks than 0 have None.
        self._evaluating: list[EvaluationJobs | None] = []
        super().__init__(
            hub,
            encoding=encoding,
            threads=threads,
            streams=streams,
            scratch=scratch,
            connect_timeout=connect_timeout,
            timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
            process_group=group_of(model) if process_group is None else process_group,
            in_flight=bool(in_flight),
            task=to_text(task),
            max_attempts=to_unsigned("max_attempts", max_attempts),
            lease_ms=to_milliseconds("lease", lease),
            job_deadline_ms=to_milliseconds("job_deadline", job_deadline),
            **base_options(base, model, step),
        )
        # A trainer that is forgotten must still be collected, and so closed.
        weakly, vocabulary = weakref.proxy(self), vocabulary_of(files)
        self._submissions = Submissions(self._handle, timeout, vocabulary, lambda: weakly._number)  # noqa: SLF001
        self._singles = SingleJobs(
            self._handle,
            self._submissions.numbers,
            vocabulary=vocabulary,
            timeout=self._submissions.timeout,
            most_open=max_open_jobs,
            newest_version=lambda: weakly._newest_at_the_hub(),  # noqa: SLF001
        )
        try:
            first = self._publish(
                model, step=step, dtype=dtype, files=files, allow_removal=False, quantize=quantize
            )
        except BaseException:
            self._disconnect()
            raise
        # The latest versions that are steps of one training, with none lost or rolled back between.
        self._unbroken = range(first, first + 1)
        self._steps.note(first, step)

    def publish(
        self,
        weights: Tensors | None = None,
        *,
        step: int | None = None,
        behind: torch.optim.Optimizer | bool = False,
    ) -> int:
        """Publishes the model and returns the version's number. Sending goes on in the background.

        `step` is the version's label, by default one more than the last. `weights` replace the
        model from now on. An iterator can be read only once, so pass a new one each time.

        With an optimizer as `behind`, the weights are read in the background too, and only its next
        step() waits for that. See Publisher.publish().
        """
        if self.has_refused:
            raise InvalidError("groups were refused: take their batch again before publishing")
        if self._evaluating:
            self._together(self._await_evaluations)
            self._evaluating = []
        self._model = self._model if weights is None else weights
        step = self._progress.step + 1 if step is None else step
        try:
            number = self._publish_model(step, behind)
        except RefusedError:
            if isinstance(self._model, Iterator) or not self._hub_has_lost_versions(None):
                raise
            number = self._publish_model(step, behind)
        self._progress.step, self._must_publish = step, False
        return number

    def batches(
        self,
        prompts: Iterable[Row],
        *,
        size: int,
        group: int,
        max_lag: int = 1,
        mean_lag: int | None = None,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        stop_strings: Sequence[str] = (),
        stop_tokens: Sequence[int] = (),
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        reward: Rewards = None,
        keep: Callable[[Group], bool] | None = None,
        stop: threading.Event | None = None,
    ) -> Generator[Batch, None, None]:
        """Yields a batch for each `size` prompts, in order, with `group` samples of each.

        A prompt may be a mapping with a "prompt" and other JSON fields, which go with its job.
        `max_new_tokens` bounds each turn of a rollout, and the options after it are as for Job.
        A row's "tools" replace these, and its "chat_template_kwargs" are added to these. With a
        `seed`, the samples depend neither on the Trainer's seed nor on earlier calls.

        No group is more than `max_lag` versions older than the newest one published when its batch
        is yielded. Up to that many later batches are generated while the caller trains.

        With a `mean_lag` below `max_lag`, only that many batches are generated ahead, and each
        batch takes the first groups to finish. It waits for a slow one only when that would expire.

        `reward` is a function, a Reward or a list of them. It is called for each rollout that came
        without one, as groups arrive. If `keep` then rejects a group, later prompts replace it,
        until the batch is full or has used 16 times its size.

        Once `stop` is set, as by a signal handler, asking for a batch raises CancelledError.
        In a distributed trainer, only rank 0's prompts, `reward`, `keep` and `stop` count.
        """
        for name, value, least in (("size", size, 1), ("max_lag", max_lag, 0)):
            _require_integer(name, value, least)
        kind: Callable[..., Pipeline] = Pipeline
        if mean_lag is not None:
            _require_integer("mean_lag", mean_lag, 0, max_lag)
            if mean_lag < max_lag:
                kind = functools.partial(CarryingPipeline, mean_lag=mean_lag)
        rewards = as_rewards(reward)
        template = _template_for(
            prompts,
            group,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            stop_strings=stop_strings,
            stop_tokens=stop_tokens,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs or {},
            seed=0 if seed is None else seed,
        )

        def steps(start: Position, refusals: dict[int, str]) -> broadcast.Steps:
            seeded = replace(template, seed=self._progress.seed) if seed is None else template
            feed = Feed(prompts, seeded, start, has_own_seed=seed is not None)
            pipeline = kind(
                submissions=self._submissions,
                feed=feed,
                size=size,
                max_lag=max_lag,
                scorer=Scorer(rewards, self._background, stop),
                keep=keep,
                stop=stop or threading.Event(),
                newest_version=lambda: self._number,
                position_of=self._numbering.position,
                while_waiting=self._while_waiting,
                refusals=refusals,
            )
            with closing(pipeline.run()) as batches:
                for batch in batches:
                    yield batch, feed.position()

        return self._run_pass(steps)

    def generate(
        self,
        job: Job,
        *,
        conversation: str | None = None,
        max_lag: int = 0,
        timeout: float | None = None,
    ) -> Future[Group]:
        """Runs one job on the newest version, or on one up to `max_lag` older, from any thread.

        Jobs that name the same `conversation` go to one actor where they can. The future can be
        cancelled until it is done, and has a DroppedError if the job failed at every attempt.

        While too many jobs are open, it waits for up to `timeout` seconds, by default the
        Trainer's. In a distributed trainer, only rank 0 calls it.
        """
        if not isinstance(job, Job):
            raise InvalidError(f"generate() takes a Job, not {type(job).__name__}")
        _require_integer("max_lag", max_lag, 0)
        if self._ranks.rank > 0:
            raise InvalidError("only rank 0 of a distributed trainer can call generate()")
        if self._must_publish:
            raise InvalidError("a state was loaded: publish() its weights before generate()")
        allowed = self._unbroken[-1 - max_lag :]
        return self._singles.start(job, allowed.start, conversation, timeout)

    def gateway(
        self,
        *,
        listen: str = "127.0.0.1:0",
        api_key: str | None = None,
        max_lag: int = 0,
        max_open_requests: int = 4096,
    ) -> Gateway:
        """Serves the actors as one OpenAI-compatible endpoint, until it is closed.

        Each request runs as generate() with `max_lag`. `listen` is HOST:PORT, by default a free
        port of loopback, and the key is by default a new one. Only rank 0 calls it.
        """
        _require_integer("max_lag", max_lag, 0)
        _require_integer("max_open_requests", max_open_requests, 1, MOST_OPEN_JOBS)
        if self._ranks.rank > 0:
            raise InvalidError("only rank 0 of a distributed trainer can open a gateway")
        require_packages("a gateway", "aiohttp", "transformers", extra="gateway")
        from sparrowrl._gateway.model import ServedModel
        from sparrowrl._gateway.server import Gateway

        gateway = Gateway(
            ServedModel(self._files, self._name),
            lambda job, name: self.generate(job, conversation=name, max_lag=max_lag, timeout=0),
            self._steps.of,
            listen=listen,
            api_key=api_key,
            most_open=max_open_requests,
        )
        self._gateways.add(gateway)
        return gateway

    def evaluate(
        self,
        prompts: Iterable[Row],
        *,
        group: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        reward: Rewards = None,
        stop: threading.Event | None = None,
        **sampling: Any,  # noqa: ANN401
    ) -> Evaluation:
        """Has the actors sample all of `prompts` on the newest version, while the caller goes on.

        It returns once the hub holds that version. The next publish() waits for any rollouts that
        are still missing, but not for their rewards. The arguments are as for batches(), and by
        default sampling is greedy. It changes neither state_dict() nor the training's samples.
        """
        rewards = as_rewards(reward)
        sampling |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
        template = _template_for(prompts, group, **sampling)
        if self._must_publish:
            self.publish(step=self._progress.step)

        def meanwhile() -> None:
            if stop is not None and stop.is_set():
                raise CancelledError("stopped before the evaluation had ended")
            self._while_waiting()

        own = None
        with self._ranks.together():
            version = self.wait()
            assert version is not None
            if self._ranks.rank == 0:
                feed = Feed(prompts, template, Position(pass_number=0), has_own_seed=True)
                if not 0 < len(jobs := feed.take(MOST_EVALUATED + 1)) <= MOST_EVALUATED:
                    raise InvalidError(f"an evaluation takes from 1 to {MOST_EVALUATED:,} prompts")
                scorer = Scorer(rewards, self._background, stop)
                own = EvaluationJobs(self._submissions, jobs, version, scorer, meanwhile)
        self._evaluating.append(own)
        return Evaluation(version, own, self._together)

    def plot(
        self, step: int, *, reward: float | None = None, evaluation: float | None = None
    ) -> None:
        """Adds to the status page's curves. batches() adds each batch's mean reward by itself."""
        step = to_unsigned("step", step, bits=63, least=0)
        for curve, value in (("reward", reward), ("evaluation", evaluation)):
            if value is not None and self._ranks.rank == 0:
                self._handle.call("plot", abi.CURVES[curve], step, float(value))

    def refuse(self, group: Group, found: str) -> None:
        """Refuses a group of the last batch, for what was `found` in it, such as "no reward".

        Its actor is suspended, and its prompt runs again. The next batch is the same one, with the
        new group in its place, so leave this one without training on it.
        """
        if not self._passes or not any(each is group for each in self._passes[-1].batch):
            raise InvalidError("only a group of the batch that was yielded last can be refused")
        current = self._passes[-1]
        current.refusals[group.index] = found
        if current.position_before is not None:
            self._progress.position = current.position_before

    @property
    def has_refused(self) -> bool:
        """Whether a group of the last batch was refused, so that the batch will come again."""
        return bool(self._passes and self._passes[-1].refusals)

    def logprob_gaps(self, scored: Iterable[Scored], *, refuse: bool = False) -> dict[str, float]:
        """Returns each actor's mean absolute gap to the trainer, and warns if one stands out.

        `scored` has (group, rollout, logprobs): the trainer's own for each completion token, as
        token_logprobs() gives them. Each rank of a trainer gives those that it computed.

        With `refuse`, it calls refuse() for the groups of each actor whose gap shows other weights.
        """
        gaps = Gaps(scored, self._ranks, self._number, quantized=self._quantize is not None)
        if self._ranks.rank == 0:
            gaps.warn()
        if refuse and self._passes:
            found = self._judge.judge(gaps)
            for group in self._passes[-1].batch:
                if group.actor in found:
                    self.refuse(group, found[group.actor])
        return gaps.of_each_actor()

    def state_dict(self) -> dict[str, Any]:
        """The step, the seeds and which prompts are consumed, as JSON data to save with the model.

        A prompt is consumed once its batch is yielded. A call of batches() inside the loop of
        another, as for an evaluation, does not move the position.
        """
        return self._progress.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next batches() continue the saved one. Give it the same prompts, all of them.

        That call first publishes the model again, so rollouts come only from the restored weights.
        Restore them before opening the Trainer, to avoid sending other weights first.
        """
        self._progress = progress_from_dict(state)
        self._must_publish = self._must_resume = True
        for each in self._passes:
            each.refusals.clear()
        self._in_a_pass = False

    def _run_pass(
        self, steps: Callable[[Position, dict[int, str]], broadcast.Steps]
    ) -> Generator[Batch, None, None]:
        progress, outermost = self._progress, not self._in_a_pass
        if self._must_publish:
            self.publish(step=progress.step)
        start = (self._must_resume and progress.position) or Position(pass_number=progress.passes)
        progress.passes = max(progress.passes, start.pass_number + 1)
        if outermost:
            progress.position, self._in_a_pass = start, True
        current = _Pass()
        self._passes.append(current)
        try:
            with closing(self._shared(steps(start, current.refusals))) as shared:
                for batch, position in shared:
                    current.batch = batch
                    current.refusals.clear()
                    # Passes may take turns, and the one that yielded last is the current one.
                    self._passes.sort(key=lambda each: each is current)
                    if outermost:
                        current.position_before = progress.position
                        progress.position, self._must_resume = position, False
                        self.plot(min(progress.step + 1, 2**63 - 1), reward=_mean_reward(batch))
                    yield batch
                    if self._progress is not progress:
                        raise InvalidError("another state was loaded: call batches() again")
            if outermost:
                progress.position, self._must_resume = None, False
        finally:
            self._passes.remove(current)
            if outermost and self._progress is progress:
                self._in_a_pass = False

    def _shared(self, steps: broadcast.Steps) -> broadcast.Steps:
        if self._ranks.rank > 0:
            return broadcast.follow(self._ranks, self._publish_again)
        return steps if self._ranks.size == 1 else broadcast.lead(steps, self._ranks)

    def _together(self, work: Callable[[], Batch | None]) -> Batch | None:
        def steps() -> broadcast.Steps:
            if (batch := work()) is not None:
                yield batch, Position(pass_number=0)

        return next(iter([batch for batch, _ in self._shared(steps())]), None)

    def _await_evaluations(self) -> None:
        for each in filter(None, self._evaluating):
            each.await_rollouts()

    def _disconnect(self) -> None:
        # In a forked child it counts as closed, and the gateways are the parent's.
        for gateway in [] if self._handle.closed else list(self._gateways):
            gateway.close()
        self._background.close()
        super()._disconnect()

    def _while_waiting(self) -> None:
        broadcast.tell_to_keep_waiting(self._ranks)
        # The jobs may be waiting for a version that the hub has refused, or has lost.
        try:
            has_lost = self._hub_has_lost_versions(0)
        except WaitTimeoutError:
            return
        except RefusedError:
            if not (has_lost := self._hub_has_lost_versions(None)):
                raise
        if has_lost:
            broadcast.tell_to_publish_again(self._ranks)
            self._publish_again()

    def _publish_model(self, step: int, behind: torch.optim.Optimizer | bool = False) -> int:
        self._steps.expect(step)
        number = self._publish(
            self._model,
            step=step,
            dtype=self._dtype,
            files=None,
            allow_removal=False,
            behind=behind,
            quantize=self._quantize,
        )
        self._steps.note(number, step)
        follows = number == self._unbroken.stop and not self._must_publish
        self._unbroken = range(self._unbroken.start if follows else number, number + 1)
        return number

    def _newest_at_the_hub(self) -> int | None:
        """None if that cannot be told without waiting."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._unreported is None:
                self.wait(timeout=0)
        except WaitTimeoutError:
            return None
        # The caller who published must still hear of it.
        except Exception as error:
            self._unreported = error
        finally:
            self._lock.release()
        return self._number

    def _hub_has_lost_versions(self, timeout: float | None) -> bool:
        """As it has if it resumed from a bucket that was behind."""
        self.wait(timeout=timeout)
        return self._number < self._numbering.highest

    def _publish_again(self) -> None:
        lost = f"the hub has lost the versions after {self._number}"
        if isinstance(self._model, Iterator):
            raise RefusedError(f"{lost}, and an iterator cannot be read again: resume the trainer")
        logger.warning("%s: publishing the model again", lost)
        # Another rank may not have heard yet that its last version was refused.
        with suppress(RefusedError):
            self.wait()
        self._publish_model(self._progress.step)


def _require_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if not isinstance(value, int) or value < least or (most is not None and value > most):
        end = "on" if most is None else f"to {most}"
        raise InvalidError(f"{name} is an integer from {least} {end}, not {value!r}")


def _template_for(prompts: Iterable[Row], group: int, **sampling: Any) -> Job:  # noqa: ANN401
    if isinstance(prompts, str | Mapping):
        raise InvalidError("prompts must be an iterable of prompts, not one of them")
    _require_integer("group", group, 1)
    try:
        return Job(prompt="", samples=group, **sampling)
    except ValueError as error:
        raise InvalidError(str(error)) from None


def _name_of(model: Tensors) -> str:
    import torch

    from sparrowrl._weights import unwrap

    bare = unwrap(model) if isinstance(model, torch.nn.Module) else None
    return str(getattr(bare, "name_or_path", "")) or "sparrow"


def _mean_reward(batch: Batch) -> float | None:
    rollouts = (each for group in (*batch, *batch.rejected) for each in group.rollouts)
    rewards = [each.reward for each in rollouts if each.reward is not None]
    return statistics.mean(rewards) if rewards else None


def _engine_files(
    model: Tensors, tokenizer: PreTrainedTokenizerBase | None, dtype: torch.dtype | None
) -> dict[str, bytes]:
    import torch

    from sparrowrl._side_files import side_files
    from sparrowrl._weights import unwrap

    bare = unwrap(model) if isinstance(model, torch.nn.Module) else model
    if not isinstance(model, torch.nn.Module) or not hasattr(bare, "save_pretrained"):
        raise InvalidError(
            f"{type(bare).__name__} is not a transformers model: give the files that its engine "
            "is built from, or files={} if it needs none"
        )
    if tokenizer is None:
        tokenizer = _load_tokenizer(str(getattr(bare, "name_or_path", "")))
    return side_files(model, tokenizer, dtype=dtype)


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
