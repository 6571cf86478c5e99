"""Loads the model to train, with all of its checkpoint: also what transformers has no use for."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import cached_file

from sparrowrl import InvalidError, side_files
from sparrowrl._architectures import auto_class, is_passed_over

_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
_CHUNK_ELEMENTS = 1 << 22


class Lora(NamedTuple):
    rank: int
    alpha: float
    targets: Sequence[str] = ()  # by default, the language model's linear layers


def load_description(source: str) -> tuple[Any, Any]:
    """The tokenizer and the config, which need no weights."""
    with _explaining(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # For a folder with no tokenizer files, transformers makes up an empty tokenizer.
        if not tokenizer("1", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no tokenizer files")
    return tokenizer, config


def load_model(source: str, revision: str | None = None) -> Any:  # noqa: ANN401
    """Only its language model requires gradients."""
    with _explaining(source):
        how: dict[str, Any] = {"trust_remote_code": False, "revision": revision}
        config = AutoConfig.from_pretrained(source, **how)
        # In the checkpoint's own dtype, so that no rank ever holds the whole model in fp32.
        model = auto_class(config).from_pretrained(source, dtype="auto", **how)
        if passed_over := _read_passed_over(model, source, revision):
            model.register_state_dict_post_hook(lambda _, state, *__: state.update(passed_over))
    if config.get_text_config() is not config:
        model.requires_grad_(False)
        for part in (
            model.get_decoder(),
            model.get_input_embeddings(),
            model.get_output_embeddings(),
        ):
            part.requires_grad_(True)
    # Dropout stays off, or the importance ratio would measure its noise.
    return model.eval()


def checksum(model: nn.Module) -> int:
    """Tells apart models of one shape, such as a base and its tuned copy.

    It is a sum of bf16 bits, so that it holds when transformers renames, fuses or turns tensors.
    """
    trained = (each.detach().flatten() for each in model.parameters() if each.requires_grad)
    chunks = (chunk for each in trained for chunk in torch.split(each, _CHUNK_ELEMENTS))
    return sum(int(each.bfloat16().view(torch.int16).sum()) for each in chunks)


def folder_files(model: Any, tokenizer: Any, source: str) -> dict[str, bytes]:  # noqa: ANN401
    """All of a model folder but its tensors."""
    files = side_files(model, tokenizer)
    for name in _PROCESSOR_FILES if model.config.get_text_config() is not model.config else ():
        if path := _find(source, name):
            files.setdefault(name, path.read_bytes())
    return files


def add_adapters(model: Any, lora: Lora, seed: int) -> None:  # noqa: ANN401
    import peft

    head = model.get_output_embeddings()
    linear = {
        name: each
        for name, each in model.named_modules()
        if type(each) in (nn.Linear, Conv1D) and each is not head and each.weight.requires_grad
    }
    for target in lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            kinds = sorted({name.rpartition(".")[2] for name in linear})
            raise InvalidError(f"the model has no linear layer {target}, only {', '.join(kinds)}")
    endings = tuple(f".{each}" for each in lora.targets) or ("",)
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=[name for name in linear if f".{name}".endswith(endings)],
        fan_in_fan_out=any(type(each) is Conv1D for each in linear.values()),
    )
    # Every rank must draw the same adapters, since each keeps only its rows.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        peft.inject_adapter_in_model(config, model)
    model.eval()


def try_adapters(config: Any, lora: Lora) -> None:  # noqa: ANN401
    """Finds a wrong target without loading any weights."""
    with torch.device("meta"):
        add_adapters(auto_class(config).from_config(copy.deepcopy(config)), lora, seed=0)


def rope_switch(config: Any) -> int | None:  # noqa: ANN401
    """The length beyond which LongRoPE gives every position of a pass other frequencies."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    name = "original_max_position_embeddings"
    return int(rope.get(name) or getattr(config, name))


def _read_passed_over(model: Any, source: str, revision: str | None) -> dict[str, Tensor]:  # noqa: ANN401
    names = ["model.safetensors"]
    if index := _find(source, "model.safetensors.index.json", revision):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    held, found = model.state_dict().keys(), dict[str, Tensor]()
    for path in filter(None, (_find(source, name, revision) for name in names)):
        with safe_open(path, "pt") as file:
            wanted = (n for n in file.keys() - held if is_passed_over(model, n))
            found |= {name: file.get_tensor(name) for name in sorted(wanted)}
    return found


def _find(source: str, name: str, revision: str | None = None) -> Path | None:
    try:
        path = cached_file(source, name, revision=revision)
    except OSError:
        return None
    return Path(path) if path else None


@contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if Path(source).is_dir() or not isinstance(error, OSError):
            reason = str(error).strip().partition("\n")[0]
        else:
            reason = "no such folder, and the Hugging Face Hub did not supply a model of that name"
        raise OSError(f"cannot load the model {source}: {reason}") from error
