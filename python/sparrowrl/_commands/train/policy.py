"""The model under training: fp32 masters and their AdamW state."""

import functools
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparrowrl import InvalidError
from sparrowrl._commands.train import world
from sparrowrl._commands.train.learning_rate import learning_rate_for
from sparrowrl._weights import serving_dtypes

_MAX_GRADIENT_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")

logger = logging.getLogger("sparrowrl.train")


class Policy:
    """Loads a causal language model from a folder or by its Hugging Face name.

    AdamW moves the fp32 `masters`; under torchrun, those of this rank's rows. Gradients are taken
    at their bf16 roundings, which is what actors run. With `bf16`, the model holds the masters and
    rounds them as it computes. Without, it holds a rounded copy and computes in fp32, which is
    faster on most CPUs. `recompute` keeps only each layer's input for the backward pass.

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
        bf16: bool = False,
        recompute: bool = False,
        device: str | None = None,
    ) -> None:
        self.model, self.tokenizer = _load(os.fspath(name_or_folder))
        # Dropout stays off, or the importance ratio would measure its noise.
        self.model.eval()
        dtypes = serving_dtypes(self.model)
        self._dtypes = {name: dtypes[each] for name, each in self.model.named_parameters()}
        self._bf16 = bf16
        self._place(device or ("cuda" if torch.cuda.is_available() else "cpu"), recompute)
        self._parameters = [self.model.get_parameter(name) for name in self._dtypes]
        self.masters = [world.local(each) for each in self._parameters]
        if not bf16:
            self.masters = [each.clone() for each in self.masters]
        if dither:
            self._dither_masters()
        self.write_model()
        if learning_rate is None:
            learning_rate = learning_rate_for(self.masters, share=0.01)
        self.optimizer = torch.optim.AdamW(
            self.masters, lr=learning_rate, weight_decay=0.0, fused=True
        )
        self.start_optimizer(steps=0)

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate

    def step(self) -> float:
        """Applies and clears the gradients. Returns their norm before clipping."""
        for master, parameter in zip(self.masters, self._parameters, strict=True):
            master.grad = None if parameter.grad is None else world.local(parameter.grad)
            parameter.grad = None
        own = nn.utils.get_total_norm([m.grad for m in self.masters if m.grad is not None])
        norm = world.add_up(own.cpu().square()).sqrt()
        try:
            if not math.isfinite(norm):
                raise InvalidError("the gradient is not finite; the weights were left as they were")
            if norm > _MAX_GRADIENT_NORM:
                nn.utils.clip_grads_with_norm_(self.masters, _MAX_GRADIENT_NORM, norm)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        self.write_model()
        return norm.item()

    def discard_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        """This rank's masters and moments, by kind and name, as flat views rather than copies."""
        masters = dict(zip(self._dtypes, self.masters, strict=True))
        state = {"masters": {name: master.view(-1) for name, master in masters.items()}}
        for kind in _MOMENTS:
            state[kind] = {n: self.optimizer.state[m][kind].view(-1) for n, m in masters.items()}
        return state

    def start_optimizer(self, *, steps: int) -> None:
        """Zeroes the moments, and sets AdamW's step count to `steps`."""
        for master in self.masters:
            self.optimizer.state[master] = {kind: torch.zeros_like(master) for kind in _MOMENTS}
            self.optimizer.state[master]["step"] = master.new_tensor(steps)

    def write_model(self) -> None:
        """Copies the masters into the model's parameters, unless they share memory."""
        for master, parameter, dtype in zip(
            self.masters, self._parameters, self._dtypes.values(), strict=True
        ):
            if (held := world.local(parameter)).data_ptr() != master.data_ptr():
                held.copy_(master if self._bf16 else master.to(dtype))

    def _place(self, device: str, recompute: bool) -> None:
        """Moves the model to the device in fp32 and shards it, one layer at a time."""
        layer_names = getattr(self.model, "_no_split_modules", None) or ()
        layers = [each for each in self.model.modules() if type(each).__name__ in layer_names]
        precision = MixedPrecisionPolicy(torch.bfloat16 if self._bf16 else None, torch.float32)
        for module in (*reversed(layers), self.model):
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter:  # not yet sharded
                    parameter.data = parameter.data.to(device, torch.float32).contiguous()
            if distributed.is_initialized():
                fully_shard(module, mp_policy=precision)
        if isinstance(self.model, FSDPModule):
            backend = distributed.get_backend()
            logger.info("sharded with FSDP2 over %s, world size %d", backend, world.size())
        else:
            self.model.to(device)
        # transformers' own gradient checkpointing works only in training mode, with dropout on.
        for layer in layers if recompute else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        if self._bf16:
            autocast = torch.autocast(torch.device(device).type, torch.bfloat16)
            self.model.forward = autocast(self.model.forward)

    def _dither_masters(self) -> None:
        generator = torch.Generator(self.masters[0].device).manual_seed(world.rank())
        for master, dtype in zip(self.masters, self._dtypes.values(), strict=True):
            # An fp32 checkpoint has real low bits, which are better than random ones.
            if dtype != torch.bfloat16 or (master != master.bfloat16()).any():
                continue
            bits = master.view(torch.int32)
            offsets = torch.empty_like(bits).random_(-0x7FFF, 0x8000, generator=generator)
            # Leave zeros alone: a negative offset would wrap their bits into a NaN.
            bits.add_(offsets * (master != 0))


def _load(source: str) -> tuple[nn.Module, Any]:
    try:
        # In the checkpoint's own dtype, so that no rank ever holds the whole model in fp32.
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto", trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # For a folder with no tokenizer files, transformers makes up an empty tokenizer.
        if not tokenizer("1", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no tokenizer files")
        return model, tokenizer
    except (OSError, ValueError) as error:
        if Path(source).is_dir() or not isinstance(error, OSError):
            reason = str(error).strip().partition("\n")[0]
        else:
            reason = "no such folder, and the Hugging Face Hub did not supply a model of that name"
        raise OSError(f"cannot load the model {source}: {reason}") from error
