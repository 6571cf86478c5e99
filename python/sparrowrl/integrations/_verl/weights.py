"""Takes the weights from verl's training engine, shard by shard wherever they can be."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from sparrowrl._errors import InvalidError
from sparrowrl._side_files import files_of, side_files
from sparrowrl._trainer.base_model import base_named
from sparrowrl._weights import Tensors

_HEAD = "lm_head.weight"


def weights_of(engine: Any, dtype: torch.dtype) -> Tensors:  # noqa: ANN401
    module, config = engine.module, engine.model_config
    strategy = engine.engine_config.strategy
    if strategy == "fsdp2" and isinstance(module, FSDPModule) and isinstance(module, nn.Module):
        # Sparrow reads the same shards as verl's export, and also splits experts and merges LoRA.
        return module
    # verl's export of shards is always in bf16.
    if strategy == "fsdp" and dtype == torch.bfloat16 and _has_only_plain_tensors(module):
        named = _as_shards(engine.get_per_tensor_param_shard()[0])
    else:
        named, adapter = engine.get_per_tensor_param()
        if adapter is not None:
            raise InvalidError("actors take whole models: set actor_rollout_ref.model.lora.merge")
    is_tied = getattr(config.hf_config, "tie_word_embeddings", False)
    return ((name, tensor) for name, tensor in named if not (is_tied and name == _HEAD))


def files_for(engine: Any, weights: Tensors, dtype: torch.dtype) -> dict[str, bytes]:  # noqa: ANN401
    config = engine.model_config
    if isinstance(weights, nn.Module):
        return side_files(weights, config.tokenizer, dtype=dtype)
    return files_of(config.hf_config, config.generation_config, config.tokenizer, dtype)


def base_of(engine: Any, step: int) -> str | bool:  # noqa: ANN401
    """A trainer that resumes does not have its base's weights."""
    config = engine.model_config
    return (step == 0 and base_named(str(config.local_path), config.hf_config)) or False


def _has_only_plain_tensors(module: Any) -> bool:  # noqa: ANN401
    """verl's shard export neither merges adapters nor splits fused experts."""
    is_adapted = hasattr(getattr(module, "module", module), "peft_config")
    return not is_adapted and not any("experts" in name for name, _ in module.named_modules())


def _as_shards(exported: Iterable[tuple[str, Tensor, Any]]) -> Iterator[tuple[str, Tensor]]:
    """verl gives each rank's rows flattened, beside where they lie."""
    for name, flat, spec in exported:
        if spec.mesh is None:
            yield name, flat.view(spec.full_shape)
            continue
        whole = torch.empty(spec.full_shape, device="meta")
        rows = flat.view(-1, *whole.shape[1:])
        yield (
            name,
            DTensor.from_local(
                rows, spec.mesh, spec.placements, shape=whole.shape, stride=whole.stride()
            ),
        )
