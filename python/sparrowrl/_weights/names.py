"""Where each tensor of a saved checkpoint lies in the model's memory.

transformers renames tensors as it loads them and fuses some, such as a layer's experts, and
reverses that as it saves. Running that reversal on meta tensors shows what goes where.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparrowrl._binding.library import logger
from sparrowrl._weights.shards import Box, crop, whole_box
from sparrowrl._weights.wrappers import is_a


class Region(NamedTuple):
    """The saved tensor `name` is `box` of the tensor in memory, with its dimensions in `order`."""

    name: str
    shape: tuple[int, ...]
    box: Box
    order: tuple[int, ...]

    @staticmethod
    def whole(name: str, tensor: Tensor) -> "Region":
        return Region(name, tuple(tensor.shape), whole_box(tensor), tuple(range(tensor.ndim)))

    def view(self, tensor: Tensor) -> Tensor:
        return crop(tensor, self.box).permute(self.order).view(self.shape)


def saved_state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by their names in memory, with each tied one once."""
    state = model.state_dict(keep_vars=True)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    aliases = getattr(model, "all_tied_weights_keys", None) or ()
    names: dict[Tensor, str] = {}
    for name in sorted(state, key=lambda name: name in aliases):
        if isinstance(state[name], Tensor) and name not in unsaved:
            names.setdefault(state[name], name)
    return {name: tensor for tensor, name in names.items()}


def saved_regions(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, list[Region]]:
    """The saved tensors that tile each one of `state`. The model must have no wrappers."""
    regions: dict[str, list[Region]] = {name: [] for name in state}
    if is_a(model, "transformers.modeling_utils", "PreTrainedModel"):
        covered: Counter[str] = Counter()
        for source, region in _trace_saving(model, state):
            regions[source].append(region)
            covered[source] += math.prod(region.shape)
        if kept := [name for name in state if covered[name] != state[name].numel()]:
            logger.warning(
                "%d tensors, such as %s, keep the names and layout that they have in memory: "
                "transformers does not save them as plain slices",
                len(kept),
                kept[0],
            )
            regions.update({name: [] for name in kept})
    return {name: found or [Region.whole(name, state[name])] for name, found in regions.items()}


class _KeepViews(TorchFunctionMode):
    """Skips copies, which would lose the offset and strides that show where a slice came from."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is Tensor.contiguous:
            return args[0]
        if func is Tensor.view:
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def _trace_saving(model: Any, state: Mapping[str, Tensor]) -> list[tuple[str, Region]]:  # noqa: ANN401
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        # Before release 5, tensors were saved as they are in memory.
        return [(name, Region.whole(name, tensor)) for name, tensor in state.items()]

    blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    try:
        with _KeepViews():
            saved = revert_weight_conversion(model, dict(blanks))
    except (NotImplementedError, RuntimeError, ValueError):
        # Some conversions cannot be undone, or not without the values.
        return []
    # A view shares the storage object of the tensor that it was cut from.
    sources = {blank.untyped_storage(): name for name, blank in blanks.items()}
    found = []
    for name, view in saved.items():
        source = sources.get(view.untyped_storage())
        if source is not None and (region := _locate(name, view, blanks[source])):
            found.append((source, region))
    return found


def _locate(name: str, view: Tensor, base: Tensor) -> Region | None:
    """None unless the view only slices, transposes, and adds or drops dimensions of size 1."""
    if view is base:
        return Region.whole(name, base)
    dim_of = {base.stride(dim): dim for dim in range(base.ndim) if base.shape[dim] > 1}
    lengths = {}
    for length, stride in zip(view.shape, view.stride(), strict=True):
        if length != 1:
            if stride not in dim_of:
                return None
            lengths[dim_of.pop(stride)] = length
    box = []
    for dim, size in enumerate(base.shape):
        start = int(view.storage_offset()) // base.stride(dim) % size
        box.append(range(start, start + lengths.get(dim, 1)))
        if box[-1].stop > size:
            return None
    order = (*(dim for dim in range(base.ndim) if dim not in lengths), *lengths)
    return Region(name, tuple(view.shape), tuple(box), order)
