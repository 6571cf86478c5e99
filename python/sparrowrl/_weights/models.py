"""Maps a module or a named tensor to this rank's parts of the checkpoint's tensors."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sparrowrl._errors import InvalidError
from sparrowrl._weights.adapters import Merger
from sparrowrl._weights.names import Region, saved_regions, saved_state
from sparrowrl._weights.shards import Shard, crop, local_shard
from sparrowrl._weights.wrappers import reshard, strip_wrappers

# A cache, since tracing the names of a model with many experts is too slow for every step.
_traced: WeakKeyDictionary[nn.Module, tuple[object, dict[str, list[Region]]]] = WeakKeyDictionary()


class Entry(NamedTuple):
    """A whole tensor of the checkpoint."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Part(NamedTuple):
    """Consecutive elements of a tensor from `offset` on, not yet cast, on their own device."""

    entry: Entry
    offset: int
    values: Tensor


class ServingTensor(NamedTuple):
    name: str
    tensor: Tensor
    dtype: torch.dtype

    def cast(self) -> Tensor:
        """The values to serve, contiguous. A copy only if the dtype or layout needs one."""
        return self.tensor.to(self.dtype).contiguous()


class ModelParts:
    """This rank's parts of a model. The constructor raises layout errors, on every rank alike."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, leader: int | None) -> None:
        reshard(model)
        stripped = strip_wrappers(model)
        if getattr(stripped.model, "hf_quantizer", None) is not None:
            raise InvalidError("a quantized model cannot be read: publish its saved checkpoint")
        state = saved_state(stripped.model)
        self._shards = {tensor: local_shard(name, tensor, leader) for name, tensor in state.items()}
        shapes = [(name, tensor.shape) for name, tensor in state.items()]
        if model not in _traced or _traced[model][0] != shapes:
            _traced[model] = shapes, saved_regions(stripped.model, state)
        self._regions = {state[name]: regions for name, regions in _traced[model][1].items()}
        self._dtypes = _serving_dtypes(stripped.model, state, dtype)
        self.table: list[Entry] = []
        for tensor, regions in self._regions.items():
            for region in regions:
                _require_consecutive(region, self._shards[tensor])
                self.table.append(Entry(region.name, self._dtypes[tensor], region.shape))
        self.merger = Merger(stripped, self._shards)

    def __iter__(self) -> Iterator[Part]:
        for tensor in self.sent():
            yield from self.parts_of(tensor)

    def sent(self) -> list[Tensor]:
        """The parameters and buffers of which this rank sends something."""
        return [tensor for tensor, shard in self._shards.items() if shard.sends]

    def parts_of(self, tensor: Tensor) -> Iterator[Part]:
        merged = self._shards[tensor]._replace(values=self.merger.merged(tensor))
        for region in self._regions[tensor]:
            yield from _overlap(region, merged, self._dtypes[tensor])


def named_parts(
    pair: object, dtype: torch.dtype | None, leader: int | None
) -> tuple[Entry, list[Part]]:
    match pair:
        case (str() as name, Tensor() as tensor):
            region, shard = Region.whole(name, tensor), local_shard(name, tensor, leader)
            _require_consecutive(region, shard)
            served_as = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            parts = list(_overlap(region, shard, served_as)) if shard.sends else []
            return Entry(name, served_as, region.shape), parts
    raise InvalidError(f"weights must be pairs of a name and a tensor, not {type(pair).__name__}")


def serving_tensors(
    model: nn.Module, dtype: torch.dtype = torch.bfloat16
) -> Iterator[ServingTensor]:
    """The whole tensors of a model that is not sharded. Only a merged adapter makes a copy."""
    for entry, _, values in ModelParts(model, dtype, None):
        yield ServingTensor(entry.name, values.view(entry.shape), entry.dtype)


def serving_dtypes(
    model: nn.Module, dtype: torch.dtype = torch.bfloat16
) -> dict[Tensor, torch.dtype]:
    """The dtype that each parameter or buffer is served in. Adapter parameters are absent."""
    reshard(model)
    bare = strip_wrappers(model).model
    return _serving_dtypes(bare, saved_state(bare), dtype)


def _serving_dtypes(
    model: nn.Module, state: dict[str, Tensor], dtype: torch.dtype
) -> dict[Tensor, torch.dtype]:
    """Floating-point parameters become `dtype`, unless transformers would load them as fp32."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    dtypes = {}
    for name, tensor in state.items():
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            dtypes[tensor] = tensor.dtype
        elif any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
            dtypes[tensor] = torch.float32
        else:
            dtypes[tensor] = dtype
    return dtypes


def _require_consecutive(region: Region, shard: Shard) -> None:
    """Refuses column shards. They would give one range per row, far too short to code well."""
    if not shard.cut:
        return
    inner = [dim for dim in region.order if len(region.box[dim]) > 1][1:]
    if shard.cut.intersection(inner):
        raise InvalidError(
            f"{region.name} is sharded by columns, and only shards of whole rows can be published: "
            "pass named tensors, with this one redistributed to Shard(0) or gathered"
        )


def _overlap(region: Region, shard: Shard, dtype: torch.dtype) -> Iterator[Part]:
    common = [
        range(max(wanted.start, held.start), min(wanted.stop, held.stop))
        for wanted, held in zip(region.box, shard.box, strict=True)
    ]
    if not all(common) and all(region.shape):
        return
    offset = 0
    for dim in region.order:
        offset = offset * len(region.box[dim]) + common[dim].start - region.box[dim].start
    local = tuple(
        range(span.start - held.start, span.stop - held.start)
        for span, held in zip(common, shard.box, strict=True)
    )
    values = crop(shard.values, local).permute(region.order)
    yield Part(Entry(region.name, dtype, region.shape), offset, values)
