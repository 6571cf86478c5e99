"""SGLang's custom weight loader. Each worker calls it inside an update's session.

SGLang unpacks its weights as the session begins, and packs them again as it ends.
"""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.model_loader.loader import DefaultModelLoader
from torch import Tensor

from sparrowrl._weights.reader import list_names
from sparrowrl.engines._patching.applier import Applier, Obstacle, layout_or_obstacle, weights_of
from sparrowrl.engines._patching.copy_counter import CopyCounter
from sparrowrl.engines._patching.placement import Layout, trace_layout

# Their loaders only copy. Others' may also drop a cache, which no trace of tensors would show.
_PATCHABLE = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)


def carry_out(model: Any, named_tensors: Sequence[tuple[str, Tensor]]) -> None:  # noqa: ANN401
    """The hook takes only named tensors, so the order comes as the name of an empty one."""
    [(order, _)] = named_tensors
    _applier_of(model).carry_out(json.loads(order))


@functools.cache
def _applier_of(model: Any) -> Applier:  # noqa: ANN401
    return Applier(model, functools.partial(_reload, model), logging.getLogger("sglang.sparrow"))


@torch.no_grad()
def _reload(model: Any, tensors: Mapping[str, Tensor]) -> Layout | Obstacle:  # noqa: ANN401
    _load_all(model, tensors)
    if type(model).__name__ not in _PATCHABLE:
        return Obstacle(f"{type(model).__name__} is not known to load by plain copies")
    # If the trace finds every tensor as it was after packing, then packing changes nothing.
    device = next(model.parameters()).device
    DefaultModelLoader.postprocess_weights(model, device)
    found = layout_or_obstacle(lambda: trace_layout(model.load_weights, tensors, weights_of(model)))
    if isinstance(found, Obstacle):
        # The session must end on weights that are not packed yet.
        DefaultModelLoader.restore_weights_before_loading(model, device)
        _load_all(model, tensors)
    return found


def _load_all(model: Any, tensors: Mapping[str, Tensor]) -> None:  # noqa: ANN401
    """SGLang would leave a parameter that gets no tensor stale, or random."""
    before = {name: _storage(each) for name, each in model.named_parameters()}
    with CopyCounter() as counter:
        model.load_weights(iter(tensors.items()))
    missing = []
    for name, parameter in model.named_parameters():
        copied = counter.elements[_storage(parameter)]
        if _storage(parameter) != before.get(name) or copied >= parameter.numel():
            continue
        if not copied:
            missing.append(name)
        elif isinstance(model.get_submodule(name.rpartition(".")[0]), LinearBase):
            missing.append(f"a part of {name}")
    if missing:
        raise ValueError(f"no tensor for {list_names(missing)}")


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
