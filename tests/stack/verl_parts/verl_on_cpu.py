"""Lets verl train on CPUs: each of Ray's make-believe GPUs is a process that uses gloo."""

import contextlib
import types

import torch
import torch.distributed
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA


def _nothing(*_, **__):
    return 0


class _Index(str):
    """verl uses a device's index both as a device, and after "cpu:"."""

    def __format__(self, _):
        return "0"


class _Device(types.ModuleType):
    """torch.cpu, with the bookkeeping of memory that only GPUs have."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {
            "current_device": lambda: _Index("cpu"),
            "mem_get_info": lambda *_: (1, 1),
            "get_device_name": lambda *_: "CPU",
            "get_rng_state": torch.get_rng_state,
            "set_rng_state": torch.set_rng_state,
            "is_available": lambda: True,
        }
        return answers.get(name, _nothing)


@platform_manager.PlatformRegistry.register(platform="cpu")
class Platform(PlatformCUDA):
    device_name = "cpu"
    device_module = _Device("cpu")
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return _Index("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


def _init_with_gloo(backend=None, _real=torch.distributed.init_process_group, **options):
    """verl would ask for "cpu:gloo,cpu:gloo"."""
    return _real("gloo", **options)


platform_manager.set_platform(Platform())
torch.distributed.init_process_group = _init_with_gloo
# FSDP1 assumes that only GPUs can broadcast.
_init_utils._check_module_states_for_sync_module_states = _nothing
torch.Tensor.pin_memory = lambda tensor, *_: tensor
