"""What a trainer asks of an actor, and what comes back.

They come from another machine, so every field is checked. Bad input raises ValueError.
"""

import copy
import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
FinishReason = Literal["stop", "length"]

_MAX_INT32 = 2**31 - 1
_MAX_INT63 = 2**63 - 1
_MAX_NESTING = 32


@dataclass(frozen=True, kw_only=True)
class Job:
    """One prompt's whole group of samples.

    A prompt is text to continue, chat messages that each have a "role" and a "content", or token
    ids. The seed belongs to the job, so that the samples do not depend on which actor runs it.
    `fields` is the user's own JSON data.
    """

    prompt: Prompt
    samples: int
    max_new_tokens: int
    seed: int
    temperature: float = 1.0
    fields: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", _checked_prompt(self.prompt))
        object.__setattr__(self, "fields", _checked_fields(self.fields))
        _require_integer("samples", self.samples, 1, _MAX_INT32)
        _require_integer("max_new_tokens", self.max_new_tokens, 1, _MAX_INT32)
        _require_integer("seed", self.seed, 0, _MAX_INT63)
        _require(
            _is_finite(self.temperature) and self.temperature > 0,
            "temperature",
            "finite and above 0",
            self.temperature,
        )


class Span(NamedTuple):
    """`completion_tokens[start:stop]` were made by this version of the weights."""

    version: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One sample.

    `logprobs` has, for each completion token, its log-probability under the distribution that
    it was drawn from, temperature included. A stop token is in the tokens but not in `text`.

    `loss_mask` has a 1 for each completion token that the model made, and a 0 for others, such
    as a tool's answer. `spans` cover the completion, in order. An actor may leave either empty;
    a trainer gets both filled in. `fields` is the user's own JSON data.
    """

    prompt_tokens: Sequence[int]
    completion_tokens: Sequence[int]
    logprobs: Sequence[float]
    text: str
    finish_reason: FinishReason
    loss_mask: Sequence[int] = ()
    spans: Sequence[Span] = ()
    reward: float | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        prompt = _checked_tokens("prompt_tokens", self.prompt_tokens)
        completion = _checked_tokens("completion_tokens", self.completion_tokens)
        for name, value in (
            ("prompt_tokens", prompt),
            ("completion_tokens", completion),
            ("logprobs", _checked_logprobs(self.logprobs, len(completion))),
            ("loss_mask", _checked_mask(self.loss_mask, len(completion))),
            ("spans", _checked_spans(self.spans, len(completion))),
            ("fields", _checked_fields(self.fields)),
        ):
            object.__setattr__(self, name, value)
        _require(_is_text(self.text), "text", "valid Unicode", self.text)
        _require(
            self.finish_reason in get_args(FinishReason),
            "finish_reason",
            " or ".join(get_args(FinishReason)),
            self.finish_reason,
        )
        _require(
            self.reward is None or _is_finite(self.reward), "reward", "a finite number", self.reward
        )


def amended(rollout: Rollout, **checked: object) -> Rollout:
    """A copy with values that the caller has checked. replace() would check every token again."""
    twin = copy.copy(rollout)
    vars(twin).update(checked)
    return twin


def _checked_prompt(prompt: Any) -> Prompt:  # noqa: ANN401
    if isinstance(prompt, str):
        _require(_is_text(prompt), "prompt", "valid Unicode", prompt)
        return prompt
    _require(
        _is_list(prompt) and len(prompt) > 0, "prompt", "text, chat messages or token ids", prompt
    )
    if isinstance(prompt[0], int):
        return _checked_tokens("prompt", prompt)
    for message in prompt:
        _require(_is_message(message), "a message", "a role and content, as text", message)
    return tuple(_as_json("a message", message) for message in prompt)


def _checked_tokens(name: str, tokens: Sequence[int]) -> tuple[int, ...]:
    _require(_is_list(tokens) and len(tokens) > 0, name, "a non-empty list", tokens)
    # A batch has millions of tokens, so loop over them only to name a bad one.
    if set(map(type, tokens)) != {int} or min(tokens) < 0 or max(tokens) > _MAX_INT32:
        for token in tokens:
            _require_integer("a token", token, 0, _MAX_INT32)
    return tuple(tokens)


def _checked_logprobs(logprobs: Sequence[float], count: int) -> tuple[float, ...]:
    _require(_is_list(logprobs), "logprobs", "a list", logprobs)
    if set(map(type, logprobs)) != {float} or not _is_finite(sum(logprobs)) or max(logprobs) > 0:
        for each in logprobs:
            _require(_is_finite(each) and each <= 0, "a logprob", "finite and at most 0", each)
    if len(logprobs) != count:
        raise ValueError(f"{len(logprobs)} logprobs for {count} completion tokens")
    return tuple(logprobs)


def _checked_mask(mask: Sequence[int], count: int) -> tuple[int, ...]:
    _require(
        _is_list(mask)
        and len(mask) in (0, count)
        and set(map(type, mask)) <= {int, bool}
        and set(mask) <= {0, 1},
        "loss_mask",
        f"a 0 or 1 for each of {count} completion tokens",
        mask,
    )
    return tuple(map(int, mask))


def _checked_spans(spans: Sequence[Span], count: int) -> tuple[Span, ...]:
    expected = f"[version, start, stop] lists that cover {count} completion tokens in order"
    _require(_is_list(spans), "spans", expected, spans)
    covered = 0
    for span in spans:
        _require(_is_list(span) and list(map(type, span)) == [int] * 3, "spans", expected, spans)
        version, start, stop = span
        _require(version >= 0 and covered == start < stop, "spans", expected, spans)
        covered = stop
    _require(covered in (0, count), "spans", expected, spans)
    return tuple(Span(*span) for span in spans)


def _checked_fields(data: object) -> Any:  # noqa: ANN401
    _require(isinstance(data, Mapping), "fields", "a mapping", data)
    return _as_json("fields", data)


def _as_json(name: str, value: object, depth: int = 0) -> Any:  # noqa: ANN401
    """A copy that equals what the other side will read."""
    _require(depth <= _MAX_NESTING, "JSON data", f"nested at most {_MAX_NESTING} deep", value)
    if isinstance(value, Mapping):
        _require(all(map(_is_text, value)), f"the keys of {name}", "text", list(value))
        return {key: _as_json(f"{name}[{key!r}]", each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(f"an item of {name}", each, depth + 1) for each in value]
    _require(
        value is None or isinstance(value, bool) or _is_finite(value) or _is_text(value),
        name,
        "JSON data: text, a finite number, a bool, None, a list or a mapping",
        value,
    )
    return value


def _require(holds: bool, name: str, expected: str, found: object) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(found)}")


def _require_integer(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        found = reprlib.repr(value)
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {found}")


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_finite(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    # Not math.isfinite, which overflows on the huge integers that JSON allows.
    return abs(value) <= sys.float_info.max


def _is_text(value: object) -> bool:
    # JSON can spell a lone surrogate, which tokenizers and terminals refuse.
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(_is_text(value.get(k)) for k in ("role", "content"))
