"""Tells whether a tensor still has the bits that it had, without keeping them.

PyTorch's version counters cannot. They miss writes through `.data` or a DTensor's local shard,
fused optimizers, and foreach optimizers on DTensors.
"""

import torch
from torch import Tensor

from sparrowrl._errors import InvalidError

# Words are added up in this many columns. With a prime, rows that trade places change columns.
_COLUMNS = 127
# Adding up this many rows side by side, and folding them after, reaches the speed of memory.
_FOLDS = 64
_WORD = torch.int64


class Watched:
    """Notes a checksum of `values`. Only require_unchanged() waits for a GPU."""

    def __init__(self, name: str, values: Tensor) -> None:
        self._name, self._values = name, values
        self._memory = values.untyped_storage().data_ptr()
        self._checksum = _checksum(values)
        # Made now: small blocks that outlive a copy would keep malloc from reusing its memory.
        self._differs = torch.zeros_like(self._checksum, dtype=torch.bool)

    def copy(self, room: Tensor | None = None) -> Tensor:
        """It is the copy that is checked, so even a change that is later undone shows.

        `room` is bytes on the same device to make it in.
        """
        values = self._live()
        if room is None:
            copy = values.new_empty(values.shape)
        else:
            copy = room[: values.nbytes].view(values.dtype).view(values.shape)
        copy.copy_(values)
        self._differs |= _checksum(copy) != self._checksum
        return copy

    def check(self) -> None:
        self._differs |= _checksum(self._live()) != self._checksum

    def require_unchanged(self) -> None:
        if self._differs.cpu().any():
            raise self._changed()

    def _live(self) -> Tensor:
        # Offloading may free a storage under its tensors, and reading it then would crash.
        if self._values.untyped_storage().data_ptr() != self._memory:
            raise self._changed()
        return self._values

    def _changed(self) -> InvalidError:
        return InvalidError(
            f"{self._name} changed while it was being published: "
            "call wait() before anything but the given optimizer changes the weights"
        )


def _checksum(values: Tensor) -> Tensor:
    words = _as_words(values)
    rows, rest = divmod(len(words), _FOLDS * _COLUMNS)
    sums = words[rest:].view(rows, _FOLDS * _COLUMNS).sum(0)
    sums[:rest].add_(words[:rest])
    return sums.view(_FOLDS, _COLUMNS).sum(0)


def _as_words(values: Tensor) -> Tensor:
    """The same words for the same elements, whatever their layout."""
    start = values.storage_offset() * values.itemsize
    is_aligned = not any(n % _WORD.itemsize for n in (values.data_ptr(), start, values.nbytes))
    is_plain = values.is_contiguous() and not (values.is_conj() or values.is_neg())
    if is_aligned and is_plain and values.numel() > 1:
        return values.view(-1).view(_WORD)
    words = torch.zeros(-(-values.nbytes // _WORD.itemsize), dtype=_WORD, device=values.device)
    if values.numel():
        words.view(values.dtype)[: values.numel()].view(values.shape).copy_(values)
    return words
