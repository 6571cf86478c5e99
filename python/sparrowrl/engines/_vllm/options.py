"""An actor's engine arguments: those that Sparrow fixes, its defaults, and what it refuses."""

import dataclasses
import difflib
import math
import os
import shutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs, envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from sparrowrl._errors import InvalidError, SparrowError
from sparrowrl.engines._vllm import ACTOR_BACKEND, PLUGIN

# Sparrow supplies the weights, runs no remote code, and needs the logprobs used for sampling.
_FIXED = {
    "load_format": "dummy",
    "trust_remote_code": False,
    "logprobs_mode": "processed_logprobs",
    "weight_transfer_config": {"backend": ACTOR_BACKEND},
}
_DEFAULTS = {
    "disable_log_stats": True,
    # As much of the model's context as the GPU has room for.
    "max_model_len": -1,
    # Jobs are text, and a run sends no image processor.
    "language_model_only": True,
    # That cache fills the GPU, and so is freed and committed again inside every pause.
    "enable_extensible_kv_cache": False,
}
_KNOWN = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
_SHARED_MEMORY = Path("/dev/shm")
# vLLM's largest queue between its processes takes 240 MiB, and NCCL needs a little more.
_SHARED_MEMORY_BYTES = 256 << 20


def check_options(options: Mapping[str, Any]) -> None:
    """Checks what it can without the model, which an actor has only after a long download."""
    if fixed := options.keys() & {"model", *_FIXED}:
        raise InvalidError(f"Sparrow sets vLLM's {', '.join(sorted(fixed))} itself")
    for name in sorted(options.keys() - _KNOWN - {"capacity"}):
        hint = "".join(
            f": did you mean {each}?" for each in difflib.get_close_matches(name, _KNOWN, 1)
        )
        raise InvalidError(f"vLLM has no engine argument {name}{hint}")
    if not entry_points(group="vllm.general_plugins", name=PLUGIN):
        raise SparrowError('vLLM finds Sparrow only once it is installed: pip install ".[vllm]"')
    if envs.VLLM_PLUGINS is not None and PLUGIN not in envs.VLLM_PLUGINS:
        raise SparrowError(f"VLLM_PLUGINS is set, so it must name {PLUGIN}")
    if not current_platform.device_type:
        raise SparrowError("vLLM finds no GPU: check nvidia-smi, and the container's --gpus")
    _require_shared_memory(options)


def _require_shared_memory(options: Mapping[str, Any]) -> None:
    sizes = [options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")]
    if not all(isinstance(size, int) for size in sizes):
        raise InvalidError("tensor_parallel_size and pipeline_parallel_size are whole numbers")
    if math.prod(sizes) == 1 or not _SHARED_MEMORY.is_dir():
        return
    if (free := shutil.disk_usage(_SHARED_MEMORY).free) < _SHARED_MEMORY_BYTES:
        raise SparrowError(
            f"vLLM on several GPUs needs {_SHARED_MEMORY_BYTES >> 20} MiB in {_SHARED_MEMORY}, "
            f"which has {free >> 20} MiB free: give the container --shm-size=1g or --ipc=host"
        )


def make_config(folder: str | os.PathLike[str], options: Mapping[str, Any]) -> VllmConfig:
    known_defaults = {name: value for name, value in _DEFAULTS.items() if name in _KNOWN}
    given = {"model": os.fspath(folder), **known_defaults, **options, **_FIXED}
    if current_platform.is_cuda_alike():
        given = _gpu_defaults(AsyncEngineArgs(**given).create_model_config(), options) | given
    elif current_platform.is_cpu():
        # Packing a matrix replaces its parameter, which vLLM's direct reload refuses.
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
    # Without a usage context, vLLM would run 128 sequences at once on any GPU.
    config = AsyncEngineArgs(**given).create_engine_config(UsageContext.LLM_CLASS)
    require_supported(config)
    return config


def _gpu_defaults(model: ModelConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    # Other kernels shuffle the experts, which then cannot be patched. Quantized models and latent
    # attention are reloaded whatever the kernel, so they keep vLLM's choice.
    if model.is_moe and not (model.quantization or model.use_mla or "kernel_config" in options):
        defaults["moe_backend"] = "triton"
    # With whole CUDA graphs, vLLM refuses to start unless the recurrent states of max_num_seqs
    # sequences fit, and at its own default they often do not.
    if model.is_hybrid and "max_num_seqs" not in options:
        defaults["compilation_config"] = {"cudagraph_mode": "PIECEWISE"}
    return defaults


def require_supported(config: VllmConfig) -> None:
    """Refuses the settings under which weights move, vanish or are out of reach."""
    parallel, offload = config.parallel_config, config.offload_config
    for setting, is_set in {
        "enable_sleep_mode": config.model_config.enable_sleep_mode,
        "enable_lora": config.lora_config is not None,
        "enable_eplb": parallel.enable_eplb,
        "enable_elastic_ep": parallel.enable_elastic_ep,
        "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "an engine on several hosts": parallel.nnodes > 1
        or parallel.data_parallel_size_local != parallel.data_parallel_size,
    }.items():
        if is_set:
            raise ValueError(f"Sparrow cannot update vLLM with {setting}")
