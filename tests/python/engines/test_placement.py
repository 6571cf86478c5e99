"""Patching by a loader's traced copies gives what running the loader gives. vLLM is not needed."""

import contextlib
import random

import pytest
import torch

from sparrowrl.engines._patching.memory_file import MemoryFile, map_tensors
from sparrowrl.engines._patching.placement import (
    NotPatchableError,
    Placement,
    locate_patches,
    same_bits,
    trace_layout,
    write_located,
)


def random_bits(shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16).view(torch.bfloat16)


def random_loader(rng):
    """Copies a strided slice of each of two tensors, its axes shuffled, into one padded weight."""
    shape = [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
    starts = [rng.randrange(size) for size in shape]
    cut = tuple(
        slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2]))
        for start, size in zip(starts, shape, strict=True)
    )
    order = rng.sample(range(len(shape)), len(shape))
    block = torch.empty(shape)[cut].permute(order).shape
    padding = rng.randint(0, 1)

    def load(weight, tensors):
        for name, tensor in tensors:
            part = weight["ab".index(name)]
            part[tuple(slice(padding, None) for _ in block)].copy_(tensor[cut].permute(order))

    return shape, torch.zeros(2, *(size + padding for size in block), dtype=torch.bfloat16), load


@pytest.mark.parametrize("seed", range(200))
def test_a_located_patch_or_a_placed_tensor_equals_loading_again(seed):
    torch.manual_seed(seed)
    shape, weight, load = random_loader(random.Random(seed))
    tensors = {name: random_bits(shape) for name in "ab"}
    load(weight, tensors.items())
    layout = trace_layout(lambda pairs: load(weight, pairs), tensors, {"fused": weight})

    indices = (torch.rand(tensors["a"].numel()) < 0.4).nonzero()[:, 0].int()
    values = random_bits(indices.shape)
    tensors["a"].view(-1)[indices] = values
    tensors["b"] = random_bits(shape)
    for name, *located in locate_patches(layout, {"a": (indices, values)}):
        assert name == "fused"
        write_located(weight, *located)
    for placement in layout["b"]:
        placement.copy(tensors["b"], weight)

    expected = torch.zeros_like(weight)
    load(expected, tensors.items())
    assert same_bits(weight, expected)


def test_every_bit_pattern_reaches_the_weight():
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    weight = torch.zeros_like(patterns)
    tensors = {"indices": torch.arange(2**16).int(), "none": torch.ones(0, 3), "values": patterns}
    with contextlib.closing(MemoryFile()) as file:
        mapped = map_tensors(file.address, file.write_tensors(tensors.items()))
    write_located(weight, mapped["indices"], mapped["values"])
    assert same_bits(weight, patterns)
    assert mapped["none"].shape == (0, 3)


def test_targets_past_32_bits_do_not_wrap():
    placement = Placement("experts", (2, 2), 0, (4, 1), 2**31 - 2, (2**32, 1))
    targets, values = placement.locate(torch.tensor([1, 2, 4]).int(), torch.tensor([7, 8, 9]))
    assert targets.tolist() == [2**31 - 1, 2**31 - 2 + 2**32]
    assert values.tolist() == [7, 9]


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (lambda weight, tensor: weight.copy_(tensor * 1), "computes aten.mul"),
        (lambda weight, tensor: weight.copy_(tensor).mul_(1), "computes aten.mul_"),
        (lambda weight, tensor: torch.empty(2, 2).copy_(tensor), "to a buffer of its own"),
        (lambda weight, tensor: weight.copy_(tensor[:1].expand(2, 2)), "does not plainly copy"),
        (lambda weight, tensor: weight.copy_(tensor.t()), "repacked"),
    ],
)
def test_any_other_loader_is_refused_and_writes_nothing(load, words):
    tensor = torch.arange(4.0).view(2, 2)
    weight = tensor.clone()
    with pytest.raises(NotPatchableError, match=words):
        trace_layout(lambda _: load(weight, tensor), {"tensor": tensor}, {"weight": weight})
    assert torch.equal(weight, tensor)


def test_a_closed_file_is_not_confused_with_the_next():
    with contextlib.closing(MemoryFile()) as first:
        table = first.write_tensors([("a", torch.ones(2))])
    with contextlib.closing(MemoryFile()), pytest.raises(OSError, match="follower's host"):
        map_tensors(first.address, table)
