"""What a trainer asks of an actor, and what comes back.

They come from another machine, so every field is checked. Bad input raises ValueError.
"""

import copy
import re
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
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256
# The other arguments of apply_chat_template(), which would change the call and not the template.
_NOT_FOR_THE_TEMPLATE = re.compile(
    "conversation|messages|tools|chat_template|add_generation_prompt|continue_final_message|"
    r"tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+"
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One prompt's whole group of samples.

    A prompt is text to continue, chat messages that each have a "role" and a "content", or token
    ids. The seed belongs to the job, so that the samples do not depend on which actor runs it.
    `fields` is the user's own JSON data.

    A `temperature` of 0 is greedy. `top_k` (0 for all) applies before `top_p`. A sample ends with
    the token that completes one of `stop_strings`, or with one of `stop_tokens`. `tools` and
    `chat_template_kwargs` go to the chat template.
    """

    prompt: Prompt
    samples: int
    max_new_tokens: int
    seed: int
    temperature: float = 1.0
    fields: Mapping[str, Any] = field(default_factory=dict)
    top_p: float = 1.0
    top_k: int = 0
    stop_strings: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", _checked_prompt(self.prompt))
        object.__setattr__(self, "fields", _checked_fields(self.fields))
        _require_integer("samples", self.samples, 1, _MAX_INT32)
        _require_integer("max_new_tokens", self.max_new_tokens, 1, _MAX_INT32)
        _require_integer("seed", self.seed, 0, _MAX_INT63)
        _require(
            _is_finite(self.temperature) and self.temperature >= 0,
            "temperature",
            "finite and at least 0",
            self.temperature,
        )
        _require(
            _is_finite(self.top_p) and 0 < self.top_p <= 1,
            "top_p",
            "above 0 and at most 1",
            self.top_p,
        )
        _require_integer("top_k", self.top_k, 0, _MAX_INT32)
        for name, value in (
            ("stop_strings", _checked_stop_strings(self.stop_strings)),
            ("stop_tokens", _checked_stop_tokens(self.stop_tokens)),
            ("tools", _checked_tools(self.tools)),
            ("chat_template_kwargs", _checked_template_arguments(self.chat_template_kwargs)),
        ):
            object.__setattr__(self, name, value)


# What a job can ask for that the first release could not, each with the value that asks nothing.
LATER_OPTIONS: dict[str, object] = {
    "top_p": 1.0,
    "top_k": 0,
    "stop_strings": (),
    "stop_tokens": (),
    "tools": (),
    "chat_template_kwargs": {},
}
TEMPLATE_OPTIONS = frozenset({"tools", "chat_template_kwargs"})
ALL_OPTIONS = frozenset({"greedy", *LATER_OPTIONS})


def options_used(job: Job) -> set[str]:
    """Those of ALL_OPTIONS that change what the job's samples are."""
    used = {name for name, unset in LATER_OPTIONS.items() if getattr(job, name) != unset}
    if not is_chat(job.prompt):
        used -= TEMPLATE_OPTIONS
    return used | {"greedy"} if job.temperature == 0 else used


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Span(NamedTuple):
    """`completion_tokens[start:stop]` were made by this version of the weights."""

    version: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One sample.

    `logprobs` has, for each completion token, its log-probability under the distribution that
    it was drawn from: after the temperature, top_k and top_p. A greedy token has the model's own,
    at a temperature of 1. A stop token is in the tokens but not in `text`. A stop string is in
    both.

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
    return tuple(map(_checked_message, prompt))


def _checked_message(message: Any) -> Any:  # noqa: ANN401
    """Content in parts, or absent beside tool calls, becomes text, which every template takes."""
    if isinstance(message, Mapping):
        content = message.get("content")
        if _is_list(content) and all(map(_is_text_part, content or ())):
            message = {**message, "content": "".join(part["text"] for part in content or ())}
        elif content is None and message.get("tool_calls"):
            message = {**message, "content": ""}
    _require(_is_message(message), "a message", "a role and content, as text", message)
    return _as_json("a message", message)


def _checked_stop_strings(strings: Sequence[str]) -> tuple[str, ...]:
    _require(
        _is_list(strings)
        and len(strings) <= _MAX_STOPS
        and all(_is_text(each) and 0 < len(each) <= _MAX_STOP_LENGTH for each in strings),
        "stop_strings",
        f"a list of up to {_MAX_STOPS} texts, of 1 to {_MAX_STOP_LENGTH} characters",
        strings,
    )
    return tuple(strings)


def _checked_stop_tokens(tokens: Sequence[int]) -> tuple[int, ...]:
    expected = f"a list of up to {_MAX_STOPS} token ids"
    _require(_is_list(tokens) and len(tokens) <= _MAX_STOPS, "stop_tokens", expected, tokens)
    return _checked_tokens("stop_tokens", tokens) if tokens else ()


def _checked_tools(tools: Sequence[Mapping[str, Any]]) -> tuple[Mapping[str, Any], ...]:
    _require(are_tools(tools), "tools", "a list of JSON schemas", tools)
    return tuple(_as_json("tools", tools))


def are_tools(value: Any) -> bool:  # noqa: ANN401
    return _is_list(value) and all(isinstance(each, Mapping) for each in value)


def _checked_template_arguments(arguments: Mapping[str, Any]) -> Any:  # noqa: ANN401
    _require(isinstance(arguments, Mapping), "chat_template_kwargs", "a mapping", arguments)
    checked = _as_json("chat_template_kwargs", arguments)
    if reserved := list(filter(_NOT_FOR_THE_TEMPLATE.fullmatch, checked)):
        raise ValueError(f"chat_template_kwargs are for the template, and cannot set {reserved[0]}")
    return checked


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


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and _is_text(part.get("text"))


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(_is_text(value.get(k)) for k in ("role", "content"))
