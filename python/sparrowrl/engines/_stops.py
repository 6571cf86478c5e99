"""Where a sample ends and what its text is, in the same way for every engine."""

from collections.abc import Iterable, Sequence
from typing import Any

from sparrowrl._rollouts import FinishReason, Job, Rollout, Span

# A window that starts within a character, or a word, decodes wrongly for this many tokens.
_MARGIN = 4


class Stops:
    def __init__(self, tokenizer: Any, job: Job, ends: Iterable[int] = ()) -> None:  # noqa: ANN401
        self._tokenizer, self._strings = tokenizer, job.stop_strings
        self.tokens = {*ends, *job.stop_tokens}
        if self._strings:
            # Special tokens never appear in a sample's text.
            added = tokenizer.added_tokens_decoder.items()
            self.tokens |= {n for n, t in added if t.special and t.content in self._strings}
        self._window = max((len(each.encode()) for each in self._strings), default=0) + _MARGIN

    def has_ended(self, tokens: Sequence[int]) -> bool:
        """Call it after each token."""
        if tokens[-1] in self.tokens:
            return True
        return bool(self._strings) and all(
            self._find(self._decode(part)) for part in (tokens[-self._window :], tokens)
        )

    def rollout(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        logprobs: Sequence[float],
        spans: Iterable[Span],
        ending: FinishReason,
        *,
        by_token: bool,
    ) -> Rollout:
        """For an engine that ends samples itself, and may find a stop string some tokens late."""
        count = self._length_to_string(tokens)
        # Only the engine knows which tokens its config ends a sample at.
        if by_token:
            self.tokens.add(tokens[-1])
        text, stopped = self.text(tokens[:count])
        return Rollout(
            prompt_tokens=prompt,
            completion_tokens=list(tokens[:count]),
            logprobs=logprobs[:count],
            text=text,
            finish_reason="stop" if stopped else ending,
            spans=[
                each._replace(stop=min(each.stop, count))
                for each in spans
                if each.start < min(each.stop, count)
            ],
        )

    def _length_to_string(self, tokens: Sequence[int]) -> int:
        count = len(tokens)
        while self._strings and count > 1 and self._find(self._decode(tokens[: count - 1])):
            count -= 1
        return count

    def text(self, tokens: Sequence[int]) -> tuple[str, bool]:
        """Also gives whether a stop ended it."""
        by_token = tokens[-1] in self.tokens
        text = self._decode(tokens[:-1] if by_token else tokens)
        end = self._find(text)
        return text[:end], by_token or end is not None

    def _find(self, text: str) -> int | None:
        ends = (text.find(each) + len(each) for each in self._strings if each in text)
        return min(ends, default=None)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
