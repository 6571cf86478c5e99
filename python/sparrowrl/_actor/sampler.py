"""What a rollout function works with."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sparrowrl._actor.chat import Chat, play_all
from sparrowrl._binding.library import logger
from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import TEMPLATE_OPTIONS, Job, Rollout, Span, is_chat, options_used
from sparrowrl._templates import NoRoomError

# A loop that ignores finish_reason must end too.
_MOST_OVERFLOWS_A_SAMPLE = 100


class Sampler(ABC):
    """The actor's engine, for the length of one job. It may be used from several threads."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any:  # noqa: ANN401
        """The run's transformers tokenizer."""

    @abstractmethod
    def generate(self, job: Job) -> list[Rollout]:
        """Samples one turn. Raises CancelledError once the hub has taken the job back.

        A later turn whose tokens fill the model's context gets no text, and ends with "length".
        """

    def chats(
        self, job: Job, play: Callable[[Chat], float | None], *, max_tokens: int | None = None
    ) -> list[Rollout]:
        """Calls `play` for each of the job's samples, side by side. It returns the reward, or None.

        `max_tokens` bounds all that follows the prompt: the replies, and what is added to them.
        """
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise InvalidError(f"max_tokens is an integer from 1 on, not {max_tokens!r}")
        return play_all(self, job, play, max_tokens)

    @staticmethod
    def join(turns: Sequence[Rollout]) -> Rollout:
        """Makes one rollout of an episode's turns, each prompted with all the tokens before it.

        What a prompt adds, such as a tool's answer, gets a loss mask and a logprob of 0. The text,
        finish reason, reward and fields are the last turn's.
        """
        if not turns or not all(turn.spans for turn in turns):
            raise InvalidError("join() takes one or more rollouts that generate() made")
        if made := [turn for turn in turns if not turn.loss_mask or any(turn.loss_mask)]:
            # A turn that found no room adds nothing but how the episode ended.
            last = turns[-1]
            if made[-1] is not last:
                ending: dict[str, Any] = {"reward": last.reward, "fields": last.fields}
                made[-1] = replace(made[-1], finish_reason=last.finish_reason, **ending)
                turns = made
        tokens = list(turns[0].prompt_tokens)
        prompt_length = len(tokens)
        logprobs: list[float] = []
        mask: list[int] = []
        spans: list[Span] = []
        for number, turn in enumerate(turns, 1):
            if list(turn.prompt_tokens[: len(tokens)]) != tokens:
                raise InvalidError(
                    f"the prompt of turn {number} must begin with every token of turn {number - 1}"
                    ": add token ids to those, since text may tokenize differently a second time"
                )
            added = len(turn.prompt_tokens) - len(tokens)
            for span in turn.spans:
                _extend_spans(spans, span.version, len(mask) + added + span.stop)
            tokens = [*turn.prompt_tokens, *turn.completion_tokens]
            logprobs += [0.0] * added + list(turn.logprobs)
            mask += [0] * added + list(turn.loss_mask or [1] * len(turn.logprobs))
        return replace(
            turns[-1],
            prompt_tokens=tokens[:prompt_length],
            completion_tokens=tokens[prompt_length:],
            logprobs=logprobs,
            loss_mask=mask,
            spans=spans,
        )


class JobSampler(Sampler):
    def __init__(
        self, job: Job, generate: Callable[[Job], list[Rollout]], tokenizer: Callable[[], Any]
    ) -> None:
        self._job, self._generate, self._tokenizer = job, generate, tokenizer
        self._overflows = itertools.count(1)
        self._version: int | None = None

    @property
    def tokenizer(self) -> Any:  # noqa: ANN401
        return self._tokenizer()

    def generate(self, job: Job) -> list[Rollout]:
        asked = options_used(self._job) - (set() if is_chat(job.prompt) else TEMPLATE_OPTIONS)
        if asked and not options_used(job):
            _warn_once_of_lost(", ".join(sorted(asked)))
        try:
            rollouts = self._generate(job)
        except NoRoomError:
            tokens: Any = job.prompt
            if self._version is None or not isinstance(tokens[0], int):
                raise
            if next(self._overflows) > _MOST_OVERFLOWS_A_SAMPLE * self._job.samples:
                raise
            return [_no_reply(tokens, self._version)] * job.samples
        self._version = rollouts[0].spans[-1].version if rollouts else self._version
        return rollouts


def _no_reply(prompt: Sequence[int], version: int) -> Rollout:
    """A rollout needs a completion, so the prompt's last token stands in, masked."""
    return Rollout(
        prompt_tokens=prompt[:-1],
        completion_tokens=prompt[-1:],
        logprobs=[0.0],
        loss_mask=[0],
        spans=[Span(version=version, start=0, stop=1)],
        text="",
        finish_reason="length",
    )


@functools.cache
def _warn_once_of_lost(options: str) -> None:
    logger.warning(
        "the rollout function samples without the trainer's %s: make its jobs with "
        "dataclasses.replace(job, ...)",
        options,
    )


def _extend_spans(spans: list[Span], version: int, stop: int) -> None:
    start = spans[-1].stop if spans else 0
    if spans and spans[-1].version == version:
        start = spans.pop().start
    spans.append(Span(version=version, start=start, stop=stop))
