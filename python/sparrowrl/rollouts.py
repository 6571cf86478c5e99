"""What a trainer asks of an actor, what comes back, and the bytes that carry both.

The bytes come from another machine, so every field is checked. Bad input raises ValueError.
"""

import json
import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar, get_args

Prompt = str | Sequence[Mapping[str, str]]
FinishReason = Literal["stop", "length"]

_FORMAT = 1
_MAX_INT32 = 2**31 - 1
_MAX_SEED = 2**63 - 1


@dataclass(frozen=True, kw_only=True)
class Job:
    """One prompt's whole group of samples.

    A prompt is text to continue, or chat messages that each have a "role" and a "content".
    The seed belongs to the job, so that the samples do not depend on which actor runs it.
    """

    prompt: Prompt
    samples: int
    max_new_tokens: int
    seed: int
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if isinstance(self.prompt, str):
            _require(_is_text(self.prompt), "prompt", "valid Unicode", self.prompt)
        else:
            _require(
                _is_list(self.prompt) and len(self.prompt) > 0,
                "prompt",
                "text or a list of chat messages",
                self.prompt,
            )
            for message in self.prompt:
                _require(_is_message(message), "a message", "a role and content, as text", message)
            object.__setattr__(self, "prompt", tuple(dict(message) for message in self.prompt))
        _require_integer("samples", self.samples, 1, _MAX_INT32)
        _require_integer("max_new_tokens", self.max_new_tokens, 1, _MAX_INT32)
        _require_integer("seed", self.seed, 0, _MAX_SEED)
        _require(
            _is_finite(self.temperature) and self.temperature > 0,
            "temperature",
            "finite and above 0",
            self.temperature,
        )


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One sample.

    `logprobs` has, for each completion token, its log-probability under the distribution that
    it was drawn from, temperature included. A stop token is in the tokens but not in `text`.
    """

    prompt_tokens: Sequence[int]
    completion_tokens: Sequence[int]
    logprobs: Sequence[float]
    text: str
    finish_reason: FinishReason

    def __post_init__(self) -> None:
        for name in ("prompt_tokens", "completion_tokens", "logprobs"):
            values = getattr(self, name)
            _require(_is_list(values) and len(values) > 0, name, "a non-empty list", values)
            object.__setattr__(self, name, tuple(values))
        for token in (*self.prompt_tokens, *self.completion_tokens):
            _require_integer("a token", token, 0, _MAX_INT32)
        for logprob in self.logprobs:
            _require(
                _is_finite(logprob) and logprob <= 0, "a logprob", "finite and at most 0", logprob
            )
        if len(self.logprobs) != len(self.completion_tokens):
            raise ValueError(
                f"{len(self.logprobs)} logprobs for {len(self.completion_tokens)} completion tokens"
            )
        _require(_is_text(self.text), "text", "valid Unicode", self.text)
        _require(
            self.finish_reason in get_args(FinishReason),
            "finish_reason",
            " or ".join(get_args(FinishReason)),
            self.finish_reason,
        )


def job_to_bytes(job: Job) -> bytes:
    return _pack("job", vars(job))


def job_from_bytes(data: bytes) -> Job:
    try:
        return _build(Job, _unpack("job", data))
    except ValueError as error:
        raise ValueError(f"malformed job: {error}") from None


def rollouts_to_bytes(rollouts: Sequence[Rollout]) -> bytes:
    """Encodes one job's rollouts. Logprobs come back bit for bit."""
    return _pack("rollouts", [vars(rollout) for rollout in rollouts])


def rollouts_from_bytes(data: bytes) -> list[Rollout]:
    try:
        records = _unpack("rollouts", data)
        _require(_is_list(records) and len(records) > 0, "rollouts", "a non-empty list", records)
        return [_build(Rollout, record) for record in records]
    except ValueError as error:
        raise ValueError(f"malformed rollouts: {error}") from None


def _pack(key: str, body: object) -> bytes:
    return json.dumps({"format": _FORMAT, key: body}, separators=(",", ":")).encode()


def _unpack(key: str, data: bytes) -> Any:  # noqa: ANN401
    try:
        envelope = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON ({error})") from None
    if not isinstance(envelope, dict) or "format" not in envelope:
        raise ValueError("no format number")
    if envelope["format"] != _FORMAT:
        found = reprlib.repr(envelope["format"])
        raise ValueError(f"format {found}, but this release of sparrowrl reads format {_FORMAT}")
    if key not in envelope:
        raise ValueError(f"missing {key}")
    return envelope[key]


_Record = TypeVar("_Record", Job, Rollout)


def _build(kind: type[_Record], record: Any) -> _Record:  # noqa: ANN401
    """Ignores unknown fields, so that a later release can add some within one format."""
    _require(isinstance(record, dict), f"a {kind.__name__.lower()}", "an object", record)
    names = [field.name for field in fields(kind)]
    if missing := [name for name in names if name not in record]:
        raise ValueError(f"missing {', '.join(missing)}")
    return kind(**{name: record[name] for name in names})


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
    return (
        isinstance(value, Mapping)
        and {"role", "content"} <= value.keys()
        and all(_is_text(item) for item in (*value.keys(), *value.values()))
    )
