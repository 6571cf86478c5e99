"""The model under training: fp32 masters and their AdamW state."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparrowrl._weights import serving_dtypes

_MAX_GRADIENT_NORM = 1.0
_SAMPLED_WEIGHTS = 50_000


class Policy:
    """Loads a causal language model from a folder or by its Hugging Face name.

    This is mixed-precision training: AdamW moves the fp32 `masters`, and `model` holds them
    rounded to bf16, which is what actors run. Gradients taken at the masters themselves would
    describe a model that drifts further from the actors' with every step.

    The learning rate defaults to the one at which about 1% of the bf16 weights change a step.

    A bf16 checkpoint puts each master in the middle of its rounding interval, so large weights
    need dozens of steps to change at all. `dither` spreads the masters over their intervals, as a
    long run would: the model starts out the same, and follows the gradient from the first step.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        learning_rate: float | None = None,
        dither: bool = True,
        device: str | None = None,
    ) -> None:
        self.model, self.tokenizer = _load(os.fspath(name_or_folder))
        # Dropout stays off, or the importance ratio would measure its noise.
        self.model.eval().to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        dtypes = serving_dtypes(self.model)
        self._serving_dtypes = {name: dtypes[each] for name, each in self.model.named_parameters()}
        self.masters = [parameter.detach().clone() for parameter in self.model.parameters()]
        self._round_masters_into_model()
        if dither:
            self._dither_masters()
        if learning_rate is None:
            learning_rate = learning_rate_for(self.masters, share=0.01)
        self.optimizer = torch.optim.AdamW(
            self.masters, lr=learning_rate, weight_decay=0.0, fused=True
        )

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate

    def step(self) -> float:
        """Applies and clears the gradients. Returns their norm before clipping."""
        for master, parameter in zip(self.masters, self.model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad, None
        norm = nn.utils.clip_grad_norm_(self.masters, _MAX_GRADIENT_NORM).item()
        try:
            if not math.isfinite(norm):
                raise ValueError("the gradient is not finite; the weights were left as they were")
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        self._round_masters_into_model()
        return norm

    def _dither_masters(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for master, (name, _) in zip(self.masters, self.model.named_parameters(), strict=True):
            # An fp32 checkpoint has real low bits, which are better than random ones.
            if self._serving_dtypes[name] != torch.bfloat16 or (master != master.bfloat16()).any():
                continue
            offsets = torch.randint(
                -0x7FFF, 0x8000, master.shape, generator=generator, dtype=torch.int32
            )
            # The bits just below those of zero are a NaN.
            master.view(torch.int32).add_(offsets.to(master.device) * (master != 0))

    def _round_masters_into_model(self) -> None:
        """The model stays fp32, which holds any bf16 value and is far faster on a CPU."""
        parameters = self.model.named_parameters()
        for master, (name, parameter) in zip(self.masters, parameters, strict=True):
            parameter.detach().copy_(master.to(self._serving_dtypes[name]))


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


def _load(source: str) -> tuple[nn.Module, Any]:
    try:
        model = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # For a folder without its files, transformers makes up an empty one.
        if not tokenizer("1", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no tokenizer files")
        return model, tokenizer
    except (OSError, ValueError) as error:
        if Path(source).is_dir() or not isinstance(error, OSError):
            reason = str(error).strip().partition("\n")[0]
        else:
            reason = "no such folder, and the Hugging Face Hub did not supply a model of that name"
        raise OSError(f"cannot load the model {source}: {reason}") from error
