"""Brings weights to the CPU in their serving dtype, a small piece at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparrowrl._weights.models import Part
from sparrowrl._weights.quantizing import Quantizer

# A whole number of the codec's blocks, and enough of them to occupy its threads.
PIECE_ELEMENTS = 1 << 22
# One buffer is being encoded while the others fill.
BUFFERS = 3


class Piece(NamedTuple):
    """Elements of a tensor from `offset` on: flat, contiguous, cast and on the CPU."""

    name: str
    offset: int
    values: Tensor


class CudaCopier:
    """Copies from a GPU without waiting.

    Casts and copies are queued on the current stream. That orders them after an iterator's work on
    a tensor, and before its reuse of the memory. A second stream would gain nothing: it is the
    CPU's encoding that the copies overlap.
    """

    def __init__(self) -> None:
        self._synchronized: set[torch.device] = set()

    def synchronize_if_remote(self, tensor: Tensor) -> bool:
        """Whether the tensor is on a GPU. The first call for a GPU waits for all its streams."""
        if tensor.is_cuda and tensor.device not in self._synchronized:
            torch.cuda.synchronize(tensor.device)
            self._synchronized.add(tensor.device)
        return tensor.is_cuda

    def allocate(self, size: int) -> Tensor:
        # PyTorch caches pinned memory, and reuses none of it while a copy into it is under way.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Casts and copies. Returns a call that waits for that."""
        stream = torch.cuda.current_stream(source.device)
        target.copy_(_flatten(source, target.dtype), non_blocking=True)
        # An iterator may have allocated `source` on another stream, and may free it early.
        source.record_stream(stream)
        # A blocking event sleeps, where the default would spin on a core that the codec can use.
        copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        copied.record(stream)
        return copied.synchronize


class _Copy(NamedTuple):
    piece: Piece
    buffer: Tensor
    wait: Callable[[], None]


def stage(
    parts: Iterable[Part], copier: CudaCopier, quantizer: Quantizer | None = None
) -> Iterator[Piece]:
    """A piece is valid until the next is asked for. Those of different devices may interleave."""
    copies: deque[_Copy] = deque()
    for (name, dtype, _), start, values in _as_served(parts, copier, quantizer or Quantizer(None)):
        remote = copier.synchronize_if_remote(values)
        for offset, view in split(values, start):
            if not remote:
                yield Piece(name, offset, _flatten(view, dtype).cpu())
                continue
            buffer = None
            if len(copies) == BUFFERS:
                piece, buffer, wait = copies.popleft()
                wait()
                yield piece
            if buffer is None or len(buffer) < PIECE_ELEMENTS * dtype.itemsize:
                buffer = copier.allocate(PIECE_ELEMENTS * dtype.itemsize)
            target = buffer.view(dtype)[: view.numel()]
            wait = copier.start(target, view)
            copies.append(_Copy(Piece(name, offset, target), buffer, wait))
    for piece, _, wait in copies:
        wait()
        yield piece


def _as_served(parts: Iterable[Part], copier: CudaCopier, quantizer: Quantizer) -> Iterator[Part]:
    for part in parts:
        # Quantizing reads the weights, so other streams must have finished with them.
        copier.synchronize_if_remote(part.values)
        yield from quantizer.parts(part)


def _flatten(view: Tensor, dtype: torch.dtype) -> Tensor:
    return view.to(dtype).contiguous().resolve_conj().resolve_neg().view(-1)


def split(tensor: Tensor, offset: int) -> Iterator[tuple[int, Tensor]]:
    """Small views that cover the tensor in row-major order, so that no cast is ever large."""
    if tensor.is_contiguous():
        flat, done = tensor.view(-1), 0
        while done < len(flat):
            # Cut at multiples of the piece size, so that only a shard's ends split a block.
            length = PIECE_ELEMENTS - (offset + done) % PIECE_ELEMENTS
            yield offset + done, flat[done : done + length]
            done += length
        return
    row = tensor[0].numel()
    if rows := PIECE_ELEMENTS // row:
        for first in range(0, len(tensor), rows):
            yield offset + first * row, tensor[first : first + rows]
    else:
        for index in range(len(tensor)):
            yield from split(tensor[index], offset + index * row)
