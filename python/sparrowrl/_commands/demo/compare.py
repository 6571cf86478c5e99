"""Compares weights byte by byte, with none of Sparrow's own code: no digest, and no codec."""

import json
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_LENGTH_BYTES = 8


class _Stored(NamedTuple):
    dtype: str
    shape: list[int]
    contents: memoryview


def differing_tensors(expected: Iterable[Path], found: Iterable[Path]) -> list[str]:
    """Names the tensors that differ between two sets of safetensors files, or are in only one."""
    left, right = _read(expected), _read(found)
    return sorted(name for name in left | right if not _same(left.get(name), right.get(name)))


def _same(left: _Stored | None, right: _Stored | None) -> bool:
    return (
        left is not None
        and right is not None
        and (left.dtype, left.shape) == (right.dtype, right.shape)
        and bytes(left.contents) == bytes(right.contents)
    )


def _read(paths: Iterable[Path]) -> dict[str, _Stored]:
    tensors = {}
    for path in paths:
        with path.open("rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        start = _LENGTH_BYTES + int.from_bytes(mapped[:_LENGTH_BYTES], "little")
        header = json.loads(bytes(mapped[_LENGTH_BYTES:start]))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            contents = mapped[start + begin : start + end]
            tensors[name] = _Stored(entry["dtype"], entry["shape"], contents)
    return tensors
