"""What to publish of a PyTorch model: its tensors, and the files that make them a model folder."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_COMPILED = "_orig_mod"


class ServingTensor(NamedTuple):
    """`tensor` is the model's own memory, not yet cast, so that no second model is ever held."""

    name: str
    tensor: Tensor
    dtype: torch.dtype

    def cast(self) -> Tensor:
        """The values to serve, contiguous. A copy only if the dtype or layout needs one."""
        return self.tensor.to(self.dtype).contiguous()


def serving_tensors(
    model: nn.Module, dtype: torch.dtype = torch.bfloat16
) -> Iterator[ServingTensor]:
    """Yields parameters and persistent buffers, under the names that the bare model gives them.

    A tied weight comes once, under its first name. Floating-point parameters are served as
    `dtype`, unless the architecture insists on fp32 for them; all else keeps its own dtype.
    """
    model = unwrap(model)
    fp32_modules = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    seen = set()
    for wrapped_name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or id(tensor) in seen:
            continue
        seen.add(id(tensor))
        # Layers can be compiled one by one, which puts the wrapper in the middle of a name.
        name = ".".join(part for part in wrapped_name.split(".") if part != _COMPILED)
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            served_as = tensor.dtype
        elif any(f".{module}." in f".{name}." for module in fp32_modules):
            served_as = torch.float32
        else:
            served_as = dtype
        yield ServingTensor(name, tensor.detach(), served_as)


def side_files(
    model: nn.Module,
    tokenizer: "PreTrainedTokenizerBase | None",
    dtype: torch.dtype = torch.bfloat16,
) -> dict[str, bytes]:
    """The config, generation config and tokenizer files of a transformers model, by path."""
    bare: Any = unwrap(model)
    config = copy.deepcopy(bare.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    # FSDP2 swaps the model's class for a subclass with this prefix.
    config.architectures = [type(bare).__name__.removeprefix("FSDP")]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        if bare.can_generate():
            # Its save_pretrained refuses settings that published models have and that load well.
            bare.generation_config.to_json_file(Path(folder, "generation_config.json"))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DDP and torch.compile wrappers."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif hasattr(model, _COMPILED):
            model = getattr(model, _COMPILED)
        else:
            return model
