"""Serves 8-bit weights from a model of ordinary layers, which holds them multiplied out."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparrowrl._weights.quantizing import SCALE_ENDING
from sparrowrl._weights.slots import Slot

_LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
_SCHEME = {"num_bits": 8, "symmetric": True}
_WEIGHTS = _SCHEME | {"strategy": "channel"}
_INPUTS = _SCHEME | {"strategy": "token", "dynamic": True}


def require_known_scheme(settings: Mapping[str, Any]) -> None:
    groups = list((settings.get("config_groups") or {}).values())
    if settings.get("quant_method") != "compressed-tensors" or not all(
        _WEIGHTS.items() <= (each.get("weights") or {}).items()
        and _INPUTS.items() <= (each.get("input_activations") or {}).items()
        for each in groups or [{}]
    ):
        raise ValueError("this engine serves only the formats of quantize=: use --engine vllm")


def is_code(tensor: Tensor) -> bool:
    return tensor.dtype in _LARGEST


class QuantizedWeight:
    """Keeps the codes and scales too, since a patch may change either alone."""

    def __init__(self, name: str, slot: Slot, layer: nn.Module | None) -> None:
        self.name, self._slot = name, slot
        self._held: dict[str, Tensor] = {}
        if layer is not None:
            layer.register_forward_pre_hook(self._round_input)

    @property
    def is_whole(self) -> bool:
        return len(self._held) == 2

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Fails unless the model holds exactly their product."""
        if not torch.equal(self._slot.view(), self._product().to(self._slot.weight.dtype)):
            raise ValueError(f"{self.name} is not the product of its codes and scales")
        return ((name, each.cpu().clone()) for name, each in self._held.items())

    def held(self, name: str) -> Tensor | None:
        return self._held.get(name)

    def write(self, name: str, tensor: Tensor) -> None:
        rows, columns = self._slot.region.shape
        shape = (rows, columns if name == self.name else 1)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(shape)}, not {list(tensor.shape)}")
        self._held[name] = tensor.to(self._slot.weight.device, copy=True)
        if self.is_whole:
            self._slot.view().copy_(self._product())

    def patch(self, name: str, indices: Tensor, values: Tensor) -> None:
        codes, scales = self._held[self.name], self._held[self.name + SCALE_ENDING]
        weight = self._slot.view()
        if name == self.name:
            codes.view(torch.uint8).put_(indices, values.view(torch.uint8))
            products = values.float() * scales.view(-1)[indices // codes.shape[1]]
            weight.put_(indices, products.to(weight.dtype))
        else:
            scales.put_(indices, values)
            rows = codes.view(torch.uint8)[indices].view(codes.dtype)
            weight[indices] = (rows.float() * scales[indices]).to(weight.dtype)

    def _product(self) -> Tensor:
        return self._held[self.name].float() * self._held[self.name + SCALE_ENDING]

    def _round_input(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """As an engine with 8-bit kernels does, so that the two differ little in their logprobs."""
        dtype, values = self._held[self.name].dtype, inputs[0].float()
        scales = (values.abs().amax(-1, keepdim=True) / _LARGEST[dtype]).clamp_min(1e-30)
        values = values / scales
        values = values.to(dtype).float() if dtype.is_floating_point else values.round()
        return (values * scales).to(inputs[0].dtype), *inputs[1:]
