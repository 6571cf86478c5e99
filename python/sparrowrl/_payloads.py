"""Jobs and results as the bytes of docs/internals/protocol.md. Bad input raises ValueError."""

import json
import reprlib
import struct
import zlib
from collections.abc import Sequence
from dataclasses import MISSING, fields
from itertools import chain, islice
from typing import Any, TypeVar

from sparrowrl._rollouts import (
    LATER_OPTIONS,
    Job,
    Rollout,
    _require,
    _require_integer,
    options_used,
)

_FORMAT = 1
# Readers ignore unknown fields, so a job with a later option has a format that older ones refuse.
_FORMAT_WITH_OPTIONS = 2
_MAX_INFLATED = 32 * 2**20
_TOO_LARGE = f"a job's rollouts are above the limit of {_MAX_INFLATED // 2**20} MiB"
_TOKEN_FIELDS = ("prompt_tokens", "completion_tokens")
_FLOAT_CODES = {4: "f", 8: "d"}


def job_to_bytes(job: Job) -> bytes:
    used = options_used(job)
    sent = {name: v for name, v in vars(job).items() if name in used or name not in LATER_OPTIONS}
    return _to_json({"format": _FORMAT_WITH_OPTIONS if used else _FORMAT, "job": sent})


def with_advice(why_dropped: str) -> str:
    if f"format {_FORMAT_WITH_OPTIONS}, but this release" in why_dropped:
        return (
            f"{why_dropped}: upgrade Sparrow on the actors, which lack the job's sampling options"
        )
    return why_dropped


def job_from_bytes(data: bytes) -> Job:
    try:
        envelope = _from_json(data)
        found = envelope.get("format") if isinstance(envelope, dict) else None
        _check_format(found, newest=_FORMAT_WITH_OPTIONS)
        _require(isinstance(envelope.get("job"), dict), "a job", "an object", envelope.get("job"))
        return _build(Job, envelope["job"])
    except ValueError as error:
        raise ValueError(f"malformed job: {error}") from None


def rollouts_to_bytes(rollouts: Sequence[Rollout]) -> bytes:
    """Encodes one job's rollouts. Logprobs come back bit for bit."""
    records = [
        {name: value for name, value in vars(each).items() if name != "logprobs"}
        | {name: len(getattr(each, name)) for name in _TOKEN_FIELDS}
        for each in rollouts
    ]
    # The prompts are stored next to each other, so that their repeats compress well.
    tokens = tuple(chain(*(getattr(each, name) for name in _TOKEN_FIELDS for each in rollouts)))
    logprobs = tuple(chain(*(each.logprobs for each in rollouts)))
    width = 4 if _fits_fp32(logprobs) else 8
    line = _to_json({"logprob_bytes": width, "rollouts": records})
    body = line + b"\n" + _to_planes("I", tokens) + _to_planes(_FLOAT_CODES[width], logprobs)
    if len(body) > _MAX_INFLATED:
        raise ValueError(_TOO_LARGE)
    return bytes([_FORMAT]) + zlib.compress(body, 1)


def rollouts_from_bytes(data: bytes) -> list[Rollout]:
    try:
        _check_format(data[0] if data else None, newest=_FORMAT)
        line, _, numbers = _inflate(data[1:]).partition(b"\n")
        return _read_rollouts(_from_json(line), numbers)
    except ValueError as error:
        raise ValueError(f"malformed rollouts: {error}") from None


def _read_rollouts(header: Any, numbers: bytes) -> list[Rollout]:  # noqa: ANN401
    _require(isinstance(header, dict), "the first line", "an object", header)
    width, records = header.get("logprob_bytes"), header.get("rollouts")
    _require(type(width) is int and width in _FLOAT_CODES, "logprob_bytes", "4 or 8", width)
    _require(isinstance(records, list) and records != [], "rollouts", "a non-empty list", records)
    for record in records:
        _require(isinstance(record, dict), "a rollout", "an object", record)
        for name in _TOKEN_FIELDS:
            _require_integer(name, record.get(name), 1, _MAX_INFLATED)
    prompted, completed = (sum(record[name] for record in records) for name in _TOKEN_FIELDS)
    token_bytes = 4 * (prompted + completed)
    if len(numbers) != (size := token_bytes + width * completed):
        raise ValueError(f"its counts call for {size} bytes of numbers, not {len(numbers)}")
    tokens = iter(_from_planes("I", numbers[:token_bytes]))
    logprobs = iter(_from_planes(_FLOAT_CODES[width], numbers[token_bytes:]))
    for record in records:
        record["logprobs"] = tuple(islice(logprobs, record["completion_tokens"]))
    for name in _TOKEN_FIELDS:
        for record in records:
            record[name] = tuple(islice(tokens, record[name]))
    return [_build(Rollout, record) for record in records]


def _fits_fp32(values: tuple[float, ...]) -> bool:
    layout = struct.Struct(f"<{len(values)}f")
    try:
        return layout.unpack(layout.pack(*values)) == values
    except OverflowError:
        return False


def _to_planes(code: str, values: Sequence[float]) -> bytes:
    packed, width = struct.pack(f"<{len(values)}{code}", *values), struct.calcsize(code)
    return b"".join(packed[plane::width] for plane in range(width))


def _from_planes(code: str, planes: bytes) -> tuple[Any, ...]:
    packed, width = bytearray(len(planes)), struct.calcsize(code)
    count = len(planes) // width
    for plane in range(width):
        packed[plane::width] = planes[plane * count : (plane + 1) * count]
    return struct.unpack(f"<{count}{code}", packed)


def _inflate(data: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        body = stream.decompress(data, _MAX_INFLATED + 1)
    except zlib.error as error:
        raise ValueError(f"not a zlib stream ({error})") from None
    if len(body) > _MAX_INFLATED:
        raise ValueError(_TOO_LARGE)
    if not stream.eof or stream.unused_data:
        raise ValueError("the zlib stream is cut short, or followed by more")
    return body


def _to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def _from_json(data: bytes) -> Any:  # noqa: ANN401
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON ({error})") from None


def _check_format(found: object, *, newest: int) -> None:
    if found is None:
        raise ValueError("no format number")
    if found not in range(_FORMAT, newest + 1):
        number = reprlib.repr(found)
        raise ValueError(f"format {number}, but this release of sparrowrl reads format {newest}")


_Record = TypeVar("_Record", Job, Rollout)


def _build(kind: type[_Record], record: dict[str, Any]) -> _Record:
    """Ignores unknown fields, so that a later release can add some within one format."""
    known = fields(kind)
    required = (f.name for f in known if f.default is MISSING and f.default_factory is MISSING)
    if missing := [name for name in required if name not in record]:
        raise ValueError(f"missing {', '.join(missing)}")
    return kind(**{each.name: record[each.name] for each in known if each.name in record})
