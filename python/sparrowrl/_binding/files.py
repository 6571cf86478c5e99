"""Checkpoints and deltas as files. A checkpoint is a .safetensors file or a model folder."""

import ctypes
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sparrowrl._binding import abi
from sparrowrl._binding.interruptible import run_interruptibly
from sparrowrl._binding.library import (
    StrPath,
    call,
    log_line,
    sized,
    to_encoding,
    to_text,
    to_unsigned,
)


@dataclass(frozen=True, kw_only=True)
class DeltaStats:
    """`digest` is that of the weights which the delta leads to."""

    digest: str
    elements: int
    changed: int
    dense_bytes: int
    delta_bytes: int


def digest(checkpoint: StrPath, *, threads: int | None = None) -> str:
    """The weights' identity, in hex. It covers names, dtypes, shapes and contents."""
    path, found = to_text(os.fspath(checkpoint)), abi.spw_digest()
    _run(lambda options: call("spw_digest_checkpoint", path, options, found), threads)
    return bytes(found).hex()


def diff(
    base: StrPath | None,
    next: StrPath,
    out: StrPath,
    *,
    encoding: str = "adaptive",
    threads: int | None = None,
) -> DeltaStats:
    """Writes the delta from `base` to `next`. With no base, it holds the whole model."""
    paths = to_text(base), to_text(os.fspath(next)), to_text(os.fspath(out))
    stats = sized(abi.spw_delta_stats)
    _run(lambda options: call("spw_diff", *paths, options, stats), threads, encoding)
    return DeltaStats(
        digest=bytes(stats.digest).hex(),
        elements=stats.elements,
        changed=stats.changed,
        dense_bytes=stats.dense_bytes,
        delta_bytes=stats.delta_bytes,
    )


def apply(
    base: StrPath | None,
    deltas: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    threads: int | None = None,
) -> str:
    """Applies one delta, or several in order, and returns the digest of the result.

    `out` is a file if `base` is a file, else a new folder. A wrong base raises MismatchError.
    """
    listed = [deltas] if isinstance(deltas, str | os.PathLike) else list(deltas)
    paths = (ctypes.c_char_p * len(listed))(*(to_text(os.fspath(each)) for each in listed))
    arguments = to_text(base), paths, len(paths), to_text(os.fspath(out))
    found = abi.spw_digest()
    _run(lambda options: call("spw_apply", *arguments, options, found), threads)
    return bytes(found).hex()


def _run(
    work: Callable[[abi.spw_file_options], None], threads: int | None, encoding: str = "adaptive"
) -> None:
    options = sized(
        abi.spw_file_options,
        threads=to_unsigned("threads", threads),
        encoding=to_encoding(encoding),
        log=log_line,
    )
    run_interruptibly(lambda: work(options), options)
