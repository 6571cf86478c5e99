"""Loads a whole model into a running worker, and knows when less than that will do."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import layerwise
from vllm.utils.torch_utils import set_default_torch_dtype

from sparrowrl._weights.reader import list_names
from sparrowrl.engines._vllm.placement import NotPatchableError

_UNQUANTIZED = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod)
# Those that compute from the parameters themselves.
_IN_PLACE_EXPERT_BACKENDS = ("TRITON", "BATCHED_TRITON", "CPU")
# They derive nothing but attention sinks and fused gates, which are looked for apart.
_HARMLESS_HOOKS = [
    getattr(kind, "process_weights_after_loading", None)
    for kind in (nn.Module, Attention, MoERunner)
]


def reload_model(
    model: nn.Module, config: ModelConfig, tensors: Mapping[str, Tensor]
) -> list[Tensor]:
    """Returns tensors that must be kept until the next reload.

    vLLM reloads each layer in temporary tensors, and its CPU kernels keep bare pointers to scales.
    """
    scales = []

    def keep_scale(_: nn.Module, name: str, parameter: Tensor | None) -> None:
        if "scale" in name and parameter is not None and parameter.is_cpu:
            scales.append(parameter)

    with (
        torch.no_grad(),
        # As in a cold start: some kernels take their output's dtype from it.
        set_default_torch_dtype(config.dtype),
        nn.modules.module.register_module_parameter_registration_hook(keep_scale),
    ):
        _reload(model, config, tensors)
    return scales


def _reload(model: nn.Module, config: ModelConfig, tensors: Mapping[str, Tensor]) -> None:
    for module in model.modules():
        # vLLM's CPU backend packs experts only when it builds their kernel.
        if _expert_backend(module) == "CPU":
            module.quant_method.moe_kernel = None  # type: ignore[union-attr]
    parameters = [name for name, _ in model.named_parameters()]
    layerwise.initialize_layerwise_reload(model)
    try:
        loaded = model.load_weights(tensors.items())  # type: ignore[operator]
        missing = _find_missing(model, parameters, loaded, quantized=bool(config.quantization))
        if missing:
            raise ValueError(f"no tensor for {list_names(missing)}")
    except Exception:
        # Half-loaded layers then get their old tensors back, and the next reload starts clean.
        for module in model.modules():
            info = layerwise.get_layerwise_info(module)
            info.loaded_weights.clear()
            info.load_numel = 0
        raise
    finally:
        layerwise.finalize_layerwise_reload(model, config)
    _repack_tied(model)


def require_reloadable(model: nn.Module) -> None:
    """Refuses the models of which vLLM's reload may leave a part stale."""
    if hasattr(model, "process_weights_after_loading"):
        raise ValueError(f"{type(model).__name__} derives tensors that vLLM's reload may miss")
    if any(getattr(module, "_fse_fuse_gate", False) for module in model.modules()):
        raise ValueError("vLLM's reload may miss fused shared experts' gates: turn that fusion off")


def require_in_place_weights(model: nn.Module) -> None:
    """Raises NotPatchableError unless every layer is known to keep no other form of its weights."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizeMethodBase):
            continue
        method = getattr(module, "quant_method", None)
        if method is not None and type(method) not in _UNQUANTIZED:
            raise NotPatchableError(f"{name} uses {type(method).__name__}")
        if getattr(module, "cpu_linear", nn.functional.linear) is not nn.functional.linear:
            raise NotPatchableError(f"the CPU backend keeps a packed copy of {name}")
        if (backend := _expert_backend(module)) not in (None, *_IN_PLACE_EXPERT_BACKENDS):
            raise NotPatchableError(f"{name} uses the {backend} backend")
        hook = getattr(type(module), "process_weights_after_loading", None)
        if hook not in _HARMLESS_HOOKS or getattr(module, "has_sink", False):
            raise NotPatchableError(f"{name} derives tensors from its weights")


def _expert_backend(module: nn.Module) -> str | None:
    method = getattr(module, "quant_method", None)
    is_experts = isinstance(method, UnquantizedFusedMoEMethod)
    return str(getattr(method, "unquantized_backend").name) if is_experts else None  # noqa: B009


def _find_missing(
    model: nn.Module, parameters: list[str], loaded: set[str] | None, *, quantized: bool
) -> list[str]:
    """vLLM would leave these as they were, or fill them with whatever was in memory."""
    missing = [] if loaded is None else [name for name in parameters if name not in loaded]
    if quantized:
        # Scales may be computed, or have defaults: ask only for something of each layer.
        touched = {name.rpartition(".")[0] for name in loaded or ()}
        missing = [
            name
            for name in missing
            if (layer := name.rpartition(".")[0]) not in touched
            and not isinstance(model.get_submodule(layer), Attention)
        ]
    for name, module in model.named_modules():
        info = layerwise.get_layerwise_info(module)
        method = getattr(module, "quant_method", None)
        can_be_fused = isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod)
        if can_be_fused and info.can_load() and 0 < info.load_numel < info.load_numel_total:
            missing.append(f"a part of {name}")
    return missing


def _repack_tied(model: nn.Module) -> None:
    """vLLM processes a tied weight for one of its layers, which leaves a packed head stale."""
    seen = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, UnquantizedEmbeddingMethod):
            if id(module.weight) in seen:
                method.process_weights_after_loading(module)
            seen.add(id(module.weight))
