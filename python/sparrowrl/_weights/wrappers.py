"""Finds the model under DDP, torch.compile, FSDP2, activation checkpointing and peft."""

import copy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparrowrl._errors import InvalidError

_INNER_MODULES = ("_orig_mod", "_checkpoint_wrapped_module")


class Stripped(NamedTuple):
    """`model` shares the original's tensors. `adapters` has the peft layer over each of them."""

    model: nn.Module
    adapters: dict[Tensor, nn.Module]


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside the outermost wrappers. Its layers may have wrappers of their own."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif inner := [name for name in _INNER_MODULES if name in children_of(model)]:
            model = getattr(model, inner[0])
        elif is_a(model, "peft", "PeftModel"):
            model = _peft_base(model)
        elif is_a(model, "peft.tuners.tuners_utils", "BaseTuner"):
            model = model.get_submodule("model")
        elif is_a(model, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise InvalidError("FullyShardedDataParallel cannot be read: use fully_shard (FSDP2)")
        else:
            return model


def reshard(model: nn.Module) -> None:
    """Restores FSDP2's shards, which a forward pass with no backward leaves gathered.

    It sends nothing, but every rank must call it, or some would enter the next all-gather alone.
    """
    for module in model.modules():
        if is_fully_sharded(module):
            module.reshard()  # type: ignore[operator]


def strip_wrappers(model: nn.Module) -> Stripped:
    """The model as it was before anything wrapped it or its layers. The original stays wrapped."""
    adapters: dict[Tensor, nn.Module] = {}
    return Stripped(_strip(model, adapters), adapters)


def stand_in(module: nn.Module, children: Mapping[str, nn.Module]) -> nn.Module:
    """A copy whose attributes can be set without touching the module. Tensors are shared."""
    kind = type(module)
    # FSDP2 swaps the class for a subclass, which transformers would take for another architecture.
    while is_fully_sharded(twin := object.__new__(kind)):
        kind = kind.__bases__[-1]
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, child in children.items():
        setattr(twin, name, child)
    return twin


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike named_children(), it lists a shared child under each of its names."""
    # Modules in `memo` are passed over, which keeps this from walking the whole tree.
    found = module.named_modules(remove_duplicate=False, memo=_grandchildren(module))
    return {name: child for name, child in found if name and "." not in name}


def _grandchildren(module: nn.Module) -> set[nn.Module]:
    children = set(module.children())
    return {each for child in children for each in child.children()} - children


def is_a(value: object, module: str, name: str) -> bool:
    """isinstance() without importing the module. If it was never imported, no instance exists."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_fully_sharded(module: nn.Module) -> bool:
    return is_a(module, "torch.distributed.fsdp", "FSDPModule")


def _strip(module: nn.Module, adapters: dict[Tensor, nn.Module]) -> nn.Module:
    module = unwrap(module)
    if is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return _strip(_trained_copy(module), adapters)
    if is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        base = _strip(module.get_submodule("base_layer"), adapters)
        # Adapters on the parameters of one module are nested, and the outermost merges them all.
        adapters.update(dict.fromkeys(base.parameters(recurse=False), module))
        return base
    changed = {
        name: stripped
        for name, child in children_of(module).items()
        if (stripped := _strip(child, adapters)) is not child
    }
    return stand_in(module, changed) if changed or is_fully_sharded(module) else module


def _peft_base(model: Any) -> nn.Module:  # noqa: ANN401
    config = model.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InvalidError(f"a {type(config).__name__} adapter cannot be merged into the weights")
    if getattr(config, "layer_replication", None):
        raise InvalidError("an adapter with layer_replication cannot be merged into the weights")
    return model.get_submodule("base_model")  # type: ignore[no-any-return]


def _trained_copy(wrapper: Any) -> nn.Module:  # noqa: ANN401
    if not is_a(wrapper, "peft.utils.other", "ModulesToSaveWrapper"):
        raise InvalidError(f"peft's {type(wrapper).__name__} cannot be read: use modules_to_save")
    copies = wrapper.modules_to_save
    active = [copies[name] for name in wrapper.active_adapters if name in copies]
    module: nn.Module = active[0] if active else wrapper.original_module
    return module
