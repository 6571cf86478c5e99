"""Lets layers in 8 bits be patched in place, on the kernels that compute from their parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.kernels.linear.scaled_mm import cutlass, pytorch, triton
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsKVCacheMethod,
)
from vllm.model_executor.model_loader.reload.layerwise import (
    _get_original_loader,
    get_layerwise_info,
)
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from sparrowrl.engines._patching.placement import NotPatchableError

# With a scale for each row and symmetric, dynamic inputs, these at most transpose a view.
_HARMLESS_HOOKS = [
    kind.process_weights_after_loading
    for kind in (
        cutlass.CutlassInt8ScaledMMLinearKernel,
        triton.TritonInt8ScaledMMLinearKernel,
        cutlass.CutlassFP8ScaledMMLinearKernel,
        pytorch.ChannelWiseTorchFP8ScaledMMLinearKernel,
    )
]


def computes_from_codes(layer: nn.Module) -> bool:
    scheme: Any = getattr(layer, "scheme", None)
    if type(scheme) is schemes.CompressedTensorsW8A8Int8 and scheme.input_symmetric:
        kernel = scheme.kernel
    elif type(scheme) is schemes.CompressedTensorsW8A8Fp8:
        kernel = scheme.fp8_linear
    else:
        return False
    is_plain = scheme.strategy == "channel" and not scheme.is_static_input_scheme
    return is_plain and type(kernel).process_weights_after_loading in _HARMLESS_HOOKS


def is_unquantized_cache(method: object) -> bool:
    """vLLM gives such a model's attention a quantization method, though it has nothing to load."""
    return (
        isinstance(method, CompressedTensorsKVCacheMethod)
        and method.quant_config.kv_cache_scheme is None
    )


@contextmanager
def loadable_again(model: nn.Module) -> Iterator[None]:
    """Shows the loader such layers as they were built, on the memory that their kernels read."""
    layers = [each for each in model.modules() if computes_from_codes(each)]
    in_use = [dict(each._parameters) for each in layers]  # noqa: SLF001
    try:
        for layer in layers:
            codes, scales = layer.get_parameter("weight"), layer.get_parameter("weight_scale")
            _show_as_built(layer, "weight", codes.data.t())
            _show_as_built(layer, "weight_scale", scales.data)
        yield
    finally:
        for layer, parameters in zip(layers, in_use, strict=True):
            layer._parameters.update(parameters)  # noqa: SLF001


def _show_as_built(layer: nn.Module, name: str, view: Tensor) -> None:
    built = get_layerwise_info(layer).restore_metadata[0][name]
    if (view.shape, view.dtype) != (built.shape, built.dtype):
        raise NotPatchableError("a quantized weight is padded or converted after loading")
    # As vLLM's reload does: the class and its attributes hold the rules for loading.
    view.__class__, view.__dict__ = type(built), dict(vars(built))
    view = restore_layer_refs(view, layer)
    # A reload by layers leaves its own loader there, which would put the copy off.
    view.weight_loader = _get_original_loader(view)  # type: ignore[attr-defined]
    layer._parameters[name] = view  # type: ignore[assignment]  # noqa: SLF001
