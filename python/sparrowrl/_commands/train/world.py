"""The processes that torchrun started. Without torchrun, there is a single rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor


@contextmanager
def joined(timeout: float) -> Iterator[None]:
    # Some schedulers set WORLD_SIZE=1 without the other variables that a process group needs.
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not distributed.is_torchelastic_launched():
        yield
        return
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))
    yield
    # Skipped after an error, when it could wait on ranks that torchrun is about to stop.
    distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def add_up(tensor: Tensor) -> Tensor:
    """Replaces the tensor with its sum over the ranks."""
    if distributed.is_initialized():
        distributed.all_reduce(tensor)
    return tensor


def barrier() -> None:
    add_up(torch.zeros(1))


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of the tensor, as a view rather than a copy."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
