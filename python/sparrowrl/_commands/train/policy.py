"""The model under training: fp32 masters and their AdamW state."""

import functools
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from sparrowrl import InvalidError
from sparrowrl._commands.train import models, world
from sparrowrl._commands.train.layout import Layout
from sparrowrl._commands.train.learning_rate import learning_rate_for
from sparrowrl._trainer.base_model import base_of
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

    With `lora`, the masters are the adapters. With `keeps_start`, at_the_start() gives the model as
    it was loaded, which takes a second copy unless there are adapters to switch off.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        lora: models.Lora | None = None,
        seed: int = 0,
        keeps_start: bool = False,
        dither: bool = True,
        bf16: bool = False,
        recompute: bool = False,
        device: str | None = None,
    ) -> None:
        self.source, self.lora = os.fspath(name_or_folder), lora
        self.tokenizer = models.load_description(self.source)[0]
        self.model = models.load_model(self.source)
        self.base, self.began_from = base_of(self.model), models.checksum(self.model)
        self.files = models.folder_files(self.model, self.tokenizer, self.source)
        self.layout = None if lora else Layout.of(self.model)
        if lora:
            models.add_adapters(self.model, lora, seed)
        dtypes = serving_dtypes(self.model)
        trained = ((n, each) for n, each in self.model.named_parameters() if each.requires_grad)
        self._dtypes = {name: dtypes.get(each, torch.float32) for name, each in trained}
        self._bf16 = bf16
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._place(self.model, device, recompute)
        if isinstance(self.model, FSDPModule):
            backend = distributed.get_backend()
            logger.info("sharded with FSDP2 over %s, world size %d", backend, world.size())
        self._start = None
        if keeps_start and not lora:
            self._start = models.load_model(self.source).requires_grad_(False)
            self._place(self._start, device, recompute=False)
        self._parameters = [self.model.get_parameter(name) for name in self._dtypes]
        self.masters = [world.local(each) for each in self._parameters]
        if not bf16:
            self.masters = [each.clone() for each in self.masters]
        if dither:
            self._dither_masters()
        self.write_model()
        if learning_rate is None:
            learning_rate = learning_rate_for(self.masters, share=0.01)
        groups = [
            {"params": [m for m in self.masters if m.ndim > 1], "weight_decay": weight_decay},
            {"params": [m for m in self.masters if m.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=learning_rate, fused=True)
        self.start_optimizer(steps=0)

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    @contextmanager
    def at_the_start(self) -> Iterator[nn.Module]:
        adapted: list[Any] = [each for each in self.model.modules() if hasattr(each, "lora_A")]
        # Disabling them instead would change requires_grad under FSDP2's feet.
        for layer in adapted:
            layer.set_scale("default", 0)
        try:
            yield self.model if self._start is None else self._start
        finally:
            for layer in adapted:
                layer.set_scale("default", 1)

    def step(self) -> float:
        """Applies and clears the gradients. Returns their norm before clipping."""
        for master, parameter in zip(self.masters, self._parameters, strict=True):
            master.grad = None if parameter.grad is None else world.local(parameter.grad)
            parameter.grad = None
        # A batch with nothing to learn still lets Adam's momentum run on.
        if all(master.grad is None for master in self.masters):
            for master in self.masters:
                master.grad = torch.zeros_like(master)
        own = nn.utils.get_total_norm([m.grad for m in self.masters if m.grad is not None])
        norm = world.add_up(own.cpu().square()).sqrt()
        try:
            if not math.isfinite(norm):
                raise InvalidError("the gradient is not finite; the weights were left as they were")
            if norm > _MAX_GRADIENT_NORM:
                nn.utils.clip_grads_with_norm_(self.masters, _MAX_GRADIENT_NORM, norm)
            self.optimizer.step()
            self.updates += 1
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
        self.updates = steps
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

    def _place(self, model: nn.Module, device: str, recompute: bool) -> None:
        """Moves the model to the device in fp32 and shards it, one layer at a time."""
        layer_names = getattr(model, "_no_split_modules", None) or ()
        layers = [each for each in model.modules() if type(each).__name__ in layer_names]
        precision = MixedPrecisionPolicy(torch.bfloat16 if self._bf16 else None, torch.float32)
        for parameter, dtype in serving_dtypes(model).items():
            if not parameter.requires_grad and isinstance(parameter, nn.Parameter):
                parameter.data = parameter.data.to(dtype)
        for module in (*reversed(layers), model):
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter:  # not yet sharded
                    parameter.data = parameter.data.to(device, torch.float32).contiguous()
            if distributed.is_initialized():
                fully_shard(module, mp_policy=precision)
        if not isinstance(model, FSDPModule):
            model.to(device)
        # transformers' own gradient checkpointing works only in training mode, with dropout on.
        for layer in layers if recompute else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        if self._bf16:
            autocast = torch.autocast(torch.device(device).type, torch.bfloat16)
            model.forward = autocast(model.forward)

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
