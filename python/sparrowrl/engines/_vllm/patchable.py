"""Knows which of vLLM's layers compute from their parameters, and so can be patched in place."""

from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from sparrowrl.engines._patching.placement import NotPatchableError
from sparrowrl.engines._vllm.quantized import computes_from_codes, is_unquantized_cache

_UNQUANTIZED = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod)
# MoE backends that compute directly from the parameters.
_IN_PLACE_EXPERT_BACKENDS = ("TRITON", "BATCHED_TRITON", "CPU")
# These hooks derive only attention sinks and fused gates, which are checked separately.
_HARMLESS_HOOKS = [
    getattr(kind, "process_weights_after_loading", None)
    for kind in (nn.Module, Attention, MoERunner)
]


def require_in_place_weights(model: nn.Module) -> None:
    """Raises NotPatchableError unless every layer is known to keep no other form of its weights."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizeMethodBase):
            continue
        method = getattr(module, "quant_method", None)
        is_plain = method is None or type(method) in _UNQUANTIZED or is_unquantized_cache(method)
        if not (is_plain or computes_from_codes(module)):
            raise NotPatchableError(f"{name} uses {type(method).__name__}")
        if getattr(module, "cpu_linear", None) not in (None, nn.functional.linear):
            raise NotPatchableError(f"the CPU backend keeps a packed copy of {name}")
        if (backend := expert_backend(module)) not in (None, *_IN_PLACE_EXPERT_BACKENDS):
            raise NotPatchableError(f"{name} uses {backend}, and not moe_backend=triton")
        hook = getattr(type(module), "process_weights_after_loading", None)
        if hook not in _HARMLESS_HOOKS or getattr(module, "has_sink", False) or fuses_gates(module):
            raise NotPatchableError(f"{name or 'the model'} derives tensors from its weights")


def expert_backend(module: nn.Module) -> str | None:
    method = getattr(module, "quant_method", None)
    is_experts = isinstance(method, UnquantizedFusedMoEMethod)
    return str(getattr(method, "unquantized_backend").name) if is_experts else None  # noqa: B009


def fuses_gates(module: nn.Module) -> bool:
    return bool(getattr(module, "_fse_fuse_gate", False))
