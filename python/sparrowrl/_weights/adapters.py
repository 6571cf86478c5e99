"""Merges peft adapters into copies of their weights, a layer at a time.

peft's own merge does the arithmetic, on a weight of the full shape even where a rank holds only
some rows. A matrix product's rounding can depend on its shape, and sharding must not alter digests.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparrowrl._errors import InvalidError
from sparrowrl._weights.shards import Shard, crop, is_distributed
from sparrowrl._weights.wrappers import Stripped, children_of, is_a, stand_in, unwrap


class Merger:
    """The constructor gathers the adapters, though not the weights, so all ranks must call it."""

    def __init__(self, stripped: Stripped, shards: dict[Tensor, Shard]) -> None:
        self._shards = shards
        self._layers: dict[Tensor, tuple[str, nn.Module]] = {}
        self._gathered: dict[Tensor, Tensor] = {}
        self._held: dict[Tensor, Callable[[], Tensor]] = {}
        parameters = list(stripped.model.named_parameters(remove_duplicate=False))
        uses = Counter(tensor for _, tensor in parameters)
        for name, weight in parameters:
            layer = stripped.adapters.get(weight)
            if layer is None or weight not in shards or not any(map(_unmerged, _nested(layer))):
                continue
            if uses[weight] > 1:
                raise InvalidError(
                    f"{name} is tied, so merging its adapter would change the other layer too: "
                    "train it through modules_to_save"
                )
            if shards[weight].cut and not all(map(_by_rows, _nested(layer))):
                raise InvalidError(f"the adapter of {name} cannot be merged shard by shard")
            self._layers[weight] = name, layer
            for tensor in (*layer.parameters(), *layer.buffers()):
                if is_distributed(tensor) and tensor not in shards and tensor not in self._gathered:
                    self._gathered[tensor] = _gather(tensor)

    def hold(self, weight: Tensor, watch: Callable[[str, Tensor], Callable[[], Tensor]]) -> bool:
        """Whether the weight has an adapter to merge. If so, merged() no longer needs the model.

        `watch` is given each of the layer's tensors, and returns a call that copies it.
        """
        if weight not in self._layers:
            return False
        name, layer = self._layers[weight]
        self._layers[weight] = name, _as_it_is(layer)
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor not in self._held:
                shard = self._shards.get(tensor)
                values = shard.values if shard else self._gathered.get(tensor, tensor).detach()
                self._held[tensor] = watch(name if shard else f"the adapter of {name}", values)
        return True

    def merged(self, weight: Tensor) -> Tensor:
        """This rank's values of the weight, with any adapter merged in."""
        shard = self._shards[weight]
        if weight not in self._layers:
            return shard.values
        name, layer = self._layers[weight]
        copies: dict[Tensor, Tensor] = {}
        with torch.no_grad(), torch.autocast(shard.values.device.type, enabled=False):
            for each in _nested(self._copy_layer(layer, copies)):
                try:
                    if _unmerged(each):
                        each.merge()
                except (NotImplementedError, ValueError) as error:
                    raise InvalidError(f"cannot merge the adapter of {name}: {error}") from error
        return crop(copies[weight].detach(), shard.box)

    def _copy_layer(self, module: nn.Module, copies: dict[Tensor, Tensor]) -> nn.Module:
        module = unwrap(module)
        children = children_of(module).items()
        twin = stand_in(module, {name: self._copy_layer(each, copies) for name, each in children})
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, tensor in (*parameters, *buffers):
            is_served = tensor in self._shards
            own = self._copy_weight(tensor) if is_served else self._copy_adapter(tensor)
            if isinstance(tensor, nn.Parameter):
                own = nn.Parameter(own, requires_grad=False)
            if is_served:
                copies[tensor] = own
            setattr(twin, name, own)
        return twin

    def _copy_weight(self, weight: Tensor) -> Tensor:
        shard = self._shards[weight]
        copy = shard.values.new_zeros(weight.shape)
        crop(copy, shard.box).copy_(self._held[weight]() if self._held else shard.values)
        return copy

    def _copy_adapter(self, tensor: Tensor) -> Tensor:
        if self._held:
            return self._held[tensor]()
        return self._gathered.get(tensor, tensor).detach().clone()


def _as_it_is(module: nn.Module) -> nn.Module:
    """Shares the tensors, but does not follow later swaps of them, or changes of scale."""
    return stand_in(module, {name: _as_it_is(each) for name, each in children_of(module).items()})


def _nested(layer: nn.Module) -> Iterator[Any]:
    while is_a(layer := unwrap(layer), "peft.tuners.tuners_utils", "BaseTunerLayer"):
        yield layer
        layer = layer.get_submodule("base_layer")


def _unmerged(layer: Any) -> bool:  # noqa: ANN401
    return not set(layer.active_adapters) <= set(layer.merged_adapters)


def _by_rows(layer: Any) -> bool:  # noqa: ANN401
    """Whether a merged row depends on no other row of the weight. DoRA takes each row's norm."""
    if not is_a(layer, "peft.tuners.lora", "LoraLayer"):
        return False
    variants = {type(variant).__name__ for variant in layer.lora_variant.values()}
    return not variants or (variants == {"DoraLinearVariant"} and not layer.fan_in_fan_out)


def _gather(tensor: Any) -> Tensor:  # noqa: ANN401
    # An offloaded parameter is on the CPU, where the mesh's backend may have no collectives.
    whole: Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole.to(tensor.to_local().device)
