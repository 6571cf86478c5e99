"""What a rollout function works with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import Job, Rollout, Span


class Sampler(ABC):
    """The actor's engine, for the length of one job. It may be used from several threads."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any:  # noqa: ANN401
        """The run's transformers tokenizer."""

    @abstractmethod
    def generate(self, job: Job) -> list[Rollout]:
        """Samples one turn. Raises CancelledError once the hub has taken the job back."""

    @staticmethod
    def join(turns: Sequence[Rollout]) -> Rollout:
        """Makes one rollout of an episode's turns, each prompted with all the tokens before it.

        What a prompt adds, such as a tool's answer, gets a loss mask and a logprob of 0. The text,
        finish reason, reward and fields are the last turn's.
        """
        if not turns or not all(turn.spans for turn in turns):
            raise InvalidError("join() takes one or more rollouts that generate() made")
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
        self, generate: Callable[[Job], list[Rollout]], tokenizer: Callable[[], Any]
    ) -> None:
        self._generate, self._tokenizer = generate, tokenizer

    @property
    def tokenizer(self) -> Any:  # noqa: ANN401
        return self._tokenizer()

    def generate(self, job: Job) -> list[Rollout]:
        return self._generate(job)


def _extend_spans(spans: list[Span], version: int, stop: int) -> None:
    start = spans[-1].stop if spans else 0
    if spans and spans[-1].version == version:
        start = spans.pop().start
    spans.append(Span(version=version, start=start, stop=stop))
