"""Loads a whole model into a running worker, and refuses one that leaves a part unloaded.

vLLM reloads in one of two ways. Up to 0.34 it builds each layer again in temporary tensors. From
0.35 it writes straight into the parameters, where the model allows that.
"""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel
from vllm.utils.torch_utils import set_default_torch_dtype

from sparrowrl._weights.reader import list_names
from sparrowrl.engines._patching.copy_counter import CopyCounter
from sparrowrl.engines._vllm.patchable import expert_backend, fuses_gates

# From 0.34, start_reload() and finish_reload() choose the way, and run all post-load steps.
_HAS_LIFECYCLE = hasattr(reload, "start_reload")


def require_reloadable(model: nn.Module) -> None:
    """Refuses a model that an older vLLM's reload may leave partly stale."""
    if _HAS_LIFECYCLE:
        return
    if hasattr(model, "process_weights_after_loading"):
        raise ValueError(f"{type(model).__name__} derives tensors that vLLM's reload may miss")
    if any(fuses_gates(module) for module in model.modules()):
        raise ValueError("vLLM's reload may miss fused shared experts' gates: turn that fusion off")


def reload_model(
    model: nn.Module, config: ModelConfig, device: torch.device, tensors: Mapping[str, Tensor]
) -> list[Tensor]:
    """Returns tensors that must be kept until the next reload.

    vLLM's CPU kernels keep bare pointers to the scales of its temporary layers.
    """
    scales = []

    def keep_scale(_: nn.Module, name: str, parameter: Tensor | None) -> None:
        if "scale" in name and parameter is not None and parameter.is_cpu:
            scales.append(parameter)

    with (
        torch.no_grad(),
        # As in a cold start, since some kernels take their output's dtype from the default.
        set_default_torch_dtype(config.dtype),
        nn.modules.module.register_module_parameter_registration_hook(keep_scale),
    ):
        _reload(model, config, device, tensors)
    return scales


def _reload(
    model: nn.Module, config: ModelConfig, device: torch.device, tensors: Mapping[str, Tensor]
) -> None:
    for module in model.modules():
        # vLLM's CPU backend packs experts only when it builds their kernel.
        if expert_backend(module) == "CPU":
            module.quant_method.moe_kernel = None  # type: ignore[union-attr]
    parameters = [name for name, _ in model.named_parameters() if _is_loadable(model, name)]
    (reload.start_reload if _HAS_LIFECYCLE else reload.initialize_layerwise_reload)(model)
    by_layers = any(get_layerwise_info(module).can_load() for module in model.modules())
    try:
        with CopyCounter() as counter:
            loaded = model.load_weights(tensors.items())  # type: ignore[operator]
        missing = _find_missing(model, parameters, loaded, quantized=bool(config.quantization))
        missing += _find_partly_loaded(model, None if by_layers else counter.elements)
        if missing:
            raise ValueError(f"no tensor for {list_names(missing)}")
        if by_layers and (lost := _find_lost_writes(model, loaded or set())):
            raise ValueError(
                f"vLLM's reload by layers would leave {list_names(lost)} stale: this model needs "
                "the direct reload of vLLM 0.35 or later"
            )
    except Exception:
        if by_layers:
            _restore_layers(model, config)
        raise
    if _HAS_LIFECYCLE:
        reload.finish_reload(model, config, device)
    else:
        reload.finalize_layerwise_reload(model, config)
    if by_layers:
        _repack_tied(model)


def _is_loadable(model: nn.Module, name: str) -> bool:
    """False for a parameter that is derived after loading, such as latent attention's W_UV."""
    layer, _, own_name = name.rpartition(".")
    as_built, _ = get_layerwise_info(model.get_submodule(layer)).restore_metadata
    return own_name in as_built or own_name in SKIP_TENSORS


def _find_missing(
    model: nn.Module, parameters: list[str], loaded: set[str] | None, *, quantized: bool
) -> list[str]:
    """Parameters that got no tensor. vLLM would leave them stale or uninitialised."""
    missing = [] if loaded is None else [name for name in parameters if name not in loaded]
    if not quantized:
        return missing
    # Scales may be computed or have defaults, so require only one loaded tensor per layer.
    touched = {name.rpartition(".")[0] for name in loaded or ()}
    return [
        name
        for name in missing
        if (layer := name.rpartition(".")[0]) not in touched
        and not isinstance(model.get_submodule(layer), Attention)
    ]


def _find_partly_loaded(model: nn.Module, copied: Counter[int] | None) -> list[str]:
    """vLLM reports a fused tensor as loaded once any of its parts is."""
    found = []
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if not isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod):
            continue
        if copied is None:
            info = get_layerwise_info(module)
            counts = [(info.load_numel, info.load_numel_total)] if info.can_load() else []
        else:
            counts = [
                (copied[each.untyped_storage().data_ptr()], get_tensor_load_numel(each))
                for each in module.parameters(recurse=False)
            ]
        if any(0 < count < total for count, total in counts):
            found.append(f"a part of {name}")
    return found


def _find_lost_writes(model: nn.Module, loaded: set[str]) -> list[str]:
    """A reload by layers misses what a loader, such as gpt-oss's, copies straight into place."""
    found = []
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        info = get_layerwise_info(module)
        # A tied weight counts for only one of its layers.
        may_be_tied = isinstance(getattr(module, "quant_method", None), UnquantizedEmbeddingMethod)
        is_untouched = info.can_load() and not info.load_numel and parameter.is_meta
        if name in loaded and is_untouched and not may_be_tied:
            found.append(name)
    return found


def _restore_layers(model: nn.Module, config: ModelConfig) -> None:
    """Half-loaded layers get their old tensors back, so that the next reload starts clean."""
    for module in model.modules():
        info = get_layerwise_info(module)
        info.loaded_weights.clear()
        info.load_numel = 0
    reload.finalize_layerwise_reload(model, config)


def _repack_tied(model: nn.Module) -> None:
    """vLLM post-processes a tied weight for only one layer, which leaves a packed head stale."""
    seen = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, UnquantizedEmbeddingMethod):
            if id(module.weight) in seen:
                method.process_weights_after_loading(module)
            seen.add(id(module.weight))
