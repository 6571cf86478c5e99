"""Finds the learning rate at which a given share of the bf16 weights changes in a step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLED_WEIGHTS = 50_000


def learning_rate_for(
    masters: Sequence[Tensor], *, share: float, steps: range = range(1, 13)
) -> float:
    """The rate at which about `share` of the bf16 weights change in each of `steps`, from 1.

    Adam moves a weight by an amount that hardly depends on its gradient's scale. So a sample of
    the weights, driven by noise, predicts a real run, whatever the scale of the weights and
    whether or not they start on bf16 values.
    """
    generator = torch.Generator().manual_seed(0)
    weights = _sample_weights(masters, generator)
    path = _adam_path(len(weights), steps.stop - 1, generator)[steps.start - 1 :]
    low, high = 1e-10, 1e-1
    while high > 1.02 * low:
        rate = math.sqrt(low * high)
        served = (weights + rate * path).bfloat16().view(torch.int16)
        if (served[1:] != served[:-1]).float().mean() < share:
            low = rate
        else:
            high = rate
    return float(f"{high:.2g}")


def _sample_weights(masters: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    total = sum(master.numel() for master in masters)
    samples = []
    for master in masters:
        count = round(_SAMPLED_WEIGHTS * master.numel() / total)
        indices = torch.randint(master.numel(), (count,), generator=generator)
        samples.append(master.flatten()[indices].cpu())
    return torch.cat(samples)


def _adam_path(count: int, steps: int, generator: torch.Generator) -> Tensor:
    """Row i is how far i steps at learning rate 1 carry `count` weights."""
    position = torch.zeros(count)
    optimizer = torch.optim.Adam([position], lr=1.0)
    path = [position.clone()]
    for _ in range(steps):
        position.grad = torch.randn(count, generator=generator)
        optimizer.step()
        path.append(position.clone())
    return torch.stack(path)
