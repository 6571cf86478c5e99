"""Reads any kind of weights as a table of tensors, followed by this rank's pieces of them."""

import ctypes
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparrowrl._binding.library import StrPath
from sparrowrl._errors import FileError, InvalidError
from sparrowrl._weights.models import Entry, ModelParts, Part, named_parts
from sparrowrl._weights.quantizing import Quantizer
from sparrowrl._weights.staging import CudaCopier, Piece, stage

Tensors = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_Named = Iterable[tuple[Entry, list[Part]]]

_MAX_NAMES_LISTED = 10


class Weights(NamedTuple):
    """`table` is the same on all ranks. Call `pieces` once; a piece is valid until the next."""

    table: list[Entry]
    pieces: Callable[[], Iterator[Piece]]


class Reader:
    """Reads one publisher's weights, version after version.

    A version's table is needed before its contents, but an iterator can be read only once. So the
    first iterator is spooled to a file in `scratch`, and later ones must have the same table.
    """

    def __init__(self, scratch: StrPath | None = None) -> None:
        self._scratch = scratch
        self._streamed: list[Entry] | None = None

    @contextmanager
    def open(
        self,
        weights: Tensors,
        dtype: torch.dtype | None = None,
        *,
        leader: int | None = None,
        may_differ: bool = False,
        quantize: str | None = None,
    ) -> Iterator[Weights]:
        """`leader` is the global rank that sends unsharded tensors; None if there is one rank.

        With `may_differ`, an iterator's table may differ from that of the previous version.
        """
        expected, self._streamed = None if may_differ else self._streamed, None
        quantizer = Quantizer(quantize)
        if isinstance(weights, nn.Module):
            check_dtype(dtype)
            parts = ModelParts(weights, dtype or torch.bfloat16, leader)
            table = quantizer.table(checked(parts.table))
            yield Weights(table, lambda: stage(parts, CudaCopier(), quantizer))
            return
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        if not isinstance(pairs, Iterable):
            raise InvalidError(f"weights must be a module or named tensors, not {type(pairs)}")
        if isinstance(pairs, Collection):
            check_dtype(dtype)
            table = [named_parts(pair, dtype, leader)[0] for pair in pairs]
            named = (named_parts(pair, dtype, leader) for pair in pairs)
            yield _following(checked(table), named, quantizer)
            return
        with _drained(iter(pairs)) as stream, ExitStack() as stack:
            check_dtype(dtype)
            named = (named_parts(pair, dtype, leader) for pair in stream)
            table = expected or []
            if expected:
                yield _following(table, named, quantizer)
            else:
                yield self._spool(named, table, quantizer, stack)
        self._streamed = table

    def _spool(
        self, named: _Named, table: list[Entry], quantizer: Quantizer, stack: ExitStack
    ) -> Weights:
        """Fills `table` with the tensors as they were given."""

        def parts() -> Iterator[Part]:
            for entry, found in named:
                table.append(entry)
                yield from found

        with self._file_errors():
            file = stack.enter_context(tempfile.TemporaryFile(dir=self._scratch, buffering=0))  # noqa: SIM115
        written = []
        for name, offset, values in stage(parts(), CudaCopier(), quantizer):
            with self._file_errors():
                _transfer(file.write, values)
            written.append((name, offset, values.dtype, len(values)))

        def pieces() -> Iterator[Piece]:
            file.seek(0)
            for name, offset, dtype, length in written:
                values = torch.empty(length, dtype=dtype, device="cpu")
                with self._file_errors():
                    _transfer(file.readinto, values)
                yield Piece(name, offset, values)

        return Weights(quantizer.table(checked(table)), pieces)

    @contextmanager
    def _file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._scratch or tempfile.gettempdir()
            raise FileError(f"cannot keep an iterator's tensors in {folder}: {error}") from error


def list_names(names: Collection[str]) -> str:
    listed = ", ".join(list(names)[:_MAX_NAMES_LISTED])
    unlisted = len(names) - _MAX_NAMES_LISTED
    return f"{listed} and {unlisted} more" if unlisted > 0 else listed


def check_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")


def checked(table: list[Entry]) -> list[Entry]:
    if not table:
        raise InvalidError("there are no tensors to publish")
    return table


def _following(table: list[Entry], named: _Named, quantizer: Quantizer) -> Weights:
    """Tensors that are read after their table was fixed, and must agree with it."""

    def parts() -> Iterator[Part]:
        awaited = {entry.name: entry for entry in table}
        for entry, found in named:
            if awaited.pop(entry.name, None) != entry:
                raise InvalidError(
                    f"{entry.name} is new, repeated, or has another shape or dtype than before: "
                    "if that is meant, publish again"
                )
            yield from found
        if awaited:
            raise InvalidError(
                f"the weights lack {list_names(awaited)}: if that is meant, use allow_removal"
            )

    return Weights(quantizer.table(table), lambda: stage(parts(), CudaCopier(), quantizer))


@contextmanager
def _drained(stream: Iterator[object]) -> Iterator[Iterator[object]]:
    """Exhausts the iterator on exit. Each item may be a collective that other ranks wait in."""
    try:
        yield stream
    except Exception:
        with suppress(Exception):
            deque(stream, maxlen=0)
        raise
    deque(stream, maxlen=0)


def _transfer(move: Callable[[memoryview], int | None], values: Tensor) -> None:
    rest = memoryview((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
    while rest:
        if not (moved := move(rest)):
            raise OSError("the file ended early")
        rest = rest[moved:]
