"""Which part of a tensor this rank holds, and whether it is the one to send it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from sparrowrl._errors import InvalidError
from sparrowrl._weights.wrappers import is_a

# A range of indices for each dimension.
Box = tuple[range, ...]


class Shard(NamedTuple):
    """`values` fill `box` of the whole tensor. `cut` lists the dimensions that are sharded."""

    values: Tensor
    box: Box
    cut: frozenset[int]
    sends: bool


def is_distributed(tensor: Tensor) -> bool:
    return is_a(tensor, "torch.distributed.tensor", "DTensor")


def whole_box(tensor: Tensor) -> Box:
    return tuple(map(range, tensor.shape))


def crop(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(span.start, span.stop) for span in box)]


def local_shard(name: str, tensor: Tensor, leader: int | None) -> Shard:
    """Needs no communication. Of all the ranks that hold an element, exactly one sends it."""
    if is_distributed(tensor):
        return _distributed_shard(name, tensor.detach(), leader)
    _require_values(name, tensor)
    sends = leader is None or leader == distributed.get_rank()
    return Shard(tensor.detach(), whole_box(tensor), frozenset(), sends)


def _require_values(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise InvalidError(f"{name} is on the meta device, so it has no values")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidError(f"{name} is a sparse or nested tensor: pass a dense one")
    if hasattr(tensor, "ds_id") and not tensor.numel():
        raise InvalidError(f"{name} is partitioned by DeepSpeed: pass gathered tensors by name")


def _distributed_shard(name: str, tensor: Any, leader: int | None) -> Shard:  # noqa: ANN401
    mesh, values = tensor.device_mesh, tensor.to_local()
    _require_values(name, values)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise InvalidError(f"{name} lives on a mesh that this rank is not part of")
    box = list(whole_box(tensor))
    cuts = _cuts(name, tensor)
    for axis, dim in cuts.items():
        size = -(-len(box[dim]) // mesh.size(axis))
        box[dim] = box[dim][coordinate[axis] * size : (coordinate[axis] + 1) * size]
    shape = tuple(map(len, box))
    if values.shape != shape and (values.numel() or math.prod(shape)):
        raise InvalidError(
            f"{name} has a shard of shape {list(values.shape)}, "
            f"where {tensor.placements} should give {list(shape)}"
        )
    if leader is None and cuts:
        raise InvalidError(f"{name} is sharded over several ranks, which must all publish")
    # If a mesh spans only some ranks, others hold replicas. Only the leader's mesh sends.
    sends = leader is None or (
        bool((mesh.mesh == leader).any())
        and not any(index for axis, index in enumerate(coordinate) if axis not in cuts)
    )
    return Shard(values.reshape(shape), tuple(box), frozenset(cuts.values()), sends)


def _cuts(name: str, tensor: Any) -> dict[int, int]:  # noqa: ANN401
    """Maps each sharding axis of the mesh to the dimension it splits, in order of splitting."""
    mesh = tensor.device_mesh
    plain: dict[int, int] = {}
    strided: dict[int, int] = {}
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate() or mesh.size(axis) == 1:
            continue
        # By name: is_shard() is true of a _StridedShard in some releases and false in others.
        kind = type(placement).__name__
        if kind == "Shard":
            plain[axis] = placement.dim % tensor.ndim
            continue
        if kind == "_StridedShard":
            # It describes a split made after those of the later axes, as FSDP2's is.
            dim = placement.dim % tensor.ndim
            later = [mesh.size(each) for each, cut in (plain | strided).items() if cut == dim]
            if placement.split_factor == math.prod(later):
                strided[axis] = dim
                continue
        raise InvalidError(
            f"{name} is placed as {tensor.placements}, so no rank holds a plain slice of it: "
            "redistribute it to Shard(0) or Replicate()"
        )
    return dict(sorted(plain.items())) | strided
