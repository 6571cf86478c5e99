"""Learns where a model's own loader puts each element of a checkpoint, by watching it run.

Sparrow then needs no rules for fusing or sharding, and a patch writes only the changed elements.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# An engine leaves little of a GPU's memory free, so only this many elements go there at a time.
_CHUNK_ELEMENTS = 1 << 24


class NotPatchableError(Exception):
    """Writing to the weights in place might not do what loading them does."""


class Placement(NamedTuple):
    """A strided block of a checkpoint's tensor, copied to a block of `weight`'s storage."""

    weight: str
    shape: Sequence[int]
    source_offset: int
    source_strides: Sequence[int]
    target_offset: int
    target_strides: Sequence[int]

    def locate(self, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Turns a patch's ascending indices into the storage's; drops those outside the block."""
        last = self.source_offset + _reach(self.shape, self.source_strides)
        start = int(torch.searchsorted(indices, self.source_offset))
        stop = int(torch.searchsorted(indices, last, right=True))
        end = self.target_offset + _reach(self.shape, self.target_strides)
        rest = indices[start:stop].to(torch.int32 if end < 2**31 else torch.int64)
        rest, values = rest - self.source_offset, values[start:stop]
        axes = _axes(self.shape, self.source_strides, self.target_strides)
        is_one_run = last - self.source_offset + 1 == torch.Size(self.shape).numel()
        if is_one_run and all(source == target for source, _, target in axes):
            return rest + self.target_offset, values

        inside = torch.ones_like(rest, dtype=torch.bool)
        targets = torch.full_like(rest, self.target_offset)
        for source_stride, size, target_stride in axes:
            position = rest // source_stride
            rest -= position * source_stride
            inside &= position < size
            targets += position * target_stride
        inside &= rest == 0
        return targets[inside], values[inside]

    def copy(self, tensor: Tensor, weight: Tensor) -> None:
        source = tensor.as_strided(self.shape, self.source_strides, self.source_offset)
        weight.data.as_strided(self.shape, self.target_strides, self.target_offset).copy_(source)


# Keyed by checkpoint name. A tensor that only other workers hold is absent.
Layout = Mapping[str, Sequence[Placement]]


def trace_layout(
    load: Callable[[Iterable[tuple[str, Tensor]]], object],
    tensors: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
) -> Layout:
    """Runs `load` without letting it write. `weights` must hold the tensors already.

    Each tensor must have a storage to itself. Raises NotPatchableError if the loader does anything
    but copy blocks, or if a block is not found bit for bit where it would be copied to.
    """
    tracer = _Tracer(tensors, weights)
    with torch.no_grad(), tracer:
        load(tensors.items())
    return tracer.layout


def fingerprint(layout: Layout) -> str:
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()


def locate_patches(
    layout: Layout, patches: Mapping[str, tuple[Tensor, Tensor]]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields one patch for each weight, so that hundreds of experts take one write."""
    sources: dict[str, list[tuple[str, Placement]]] = {}
    for name in patches:
        for placement in layout.get(name, ()):
            sources.setdefault(placement.weight, []).append((name, placement))
    for weight, blocks in sources.items():
        parts = [placement.locate(*patches[name]) for name, placement in blocks]
        indices, values = zip(*parts, strict=True)
        yield weight, torch.cat(indices), torch.cat(values)


def write_located(weight: Tensor, indices: Tensor, values: Tensor) -> None:
    elements = weight.untyped_storage().nbytes() // weight.element_size()
    storage = weight.data.as_strided((elements,), (1,), 0)
    for where, new in zip(_chunks(indices), _chunks(values), strict=True):
        # As integers, since PyTorch cannot scatter FP8.
        _bits(storage).index_copy_(0, where.to(storage.device).long(), _bits(new.to(storage)))


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(_bits(first), _bits(second))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


class _Tracer(TorchDispatchMode):
    def __init__(self, tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layout: dict[str, list[Placement]] = {}
        self._sources, self._targets = _by_storage(tensors), _by_storage(weights)

    def __torch_dispatch__(
        self,
        func: Any,  # noqa: ANN401
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is torch.ops.aten.copy_.default:
            self._record(args[0], args[1])
            return args[0]
        # Skip fills, which are padding. Any other fill would fail the comparison in _record().
        if func.overloadpacket in (torch.ops.aten.fill_, torch.ops.aten.zero_):
            return args[0]
        if not func.is_view:
            for each in tree_leaves((args, kwargs)):
                key = _storage(each) if isinstance(each, Tensor) else None
                if known := self._sources.get(key) or self._targets.get(key):
                    raise NotPatchableError(f"the loader computes {func} of {known[0]}")
        return func(*args, **(kwargs or {}))

    def _record(self, target: Tensor, source: Tensor) -> None:
        if not source.numel():
            return
        name, source_dtype = self._sources.get(_storage(source), ("a value of its own", None))
        weight, target_dtype = self._targets.get(_storage(target), ("a buffer of its own", None))
        if (source.dtype, target.dtype) != (source_dtype, target_dtype) or not _is_block(source):
            raise NotPatchableError(f"the loader does not plainly copy {name} to {weight}")
        pairs = zip(_chunks(source), _chunks(target), strict=True)
        if source.shape != target.shape or not all(same_bits(a.to(b), b) for a, b in pairs):
            raise NotPatchableError(f"{weight} is repacked after loading")
        self.layout.setdefault(name, []).append(
            Placement(
                weight,
                tuple(source.shape),
                int(source.storage_offset()),
                source.stride(),
                int(target.storage_offset()),
                target.stride(),
            )
        )


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.numel() <= _CHUNK_ELEMENTS:
        return [tensor]
    longest = tensor.shape.index(max(tensor.shape))
    return tensor.chunk(-(-tensor.numel() // _CHUNK_ELEMENTS), longest)


def _storage(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _by_storage(tensors: Mapping[str, Tensor]) -> dict[object, tuple[str, torch.dtype]]:
    return {_storage(each): (name, each.dtype) for name, each in tensors.items() if each.numel()}


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _axes(
    shape: Sequence[int], source_strides: Sequence[int], target_strides: Sequence[int]
) -> list[tuple[int, int, int]]:
    """Each axis's source stride, size and target stride, outermost first."""
    axes = zip(source_strides, shape, target_strides, strict=True)
    return sorted((axis for axis in axes if axis[1] > 1), reverse=True)


def _is_block(view: Tensor) -> bool:
    """Whether each stride exceeds the span of the smaller ones, as locate() relies on."""
    reach = 0
    for stride, size, _ in reversed(_axes(view.shape, view.stride(), view.stride())):
        if stride <= reach:
            return False
        reach += (size - 1) * stride
    return True
