"""The files that make a model's tensors a model folder."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparrowrl._errors import InvalidError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from sparrowrl._binding.library import StrPath


def side_files(
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> dict[str, bytes]:
    """The config, generation config and tokenizer files of a transformers model, by path.

    The config names `dtype`, by default bf16, as the one to serve in.
    """
    from sparrowrl._weights.wrappers import strip_wrappers

    bare: Any = strip_wrappers(model).model
    if not hasattr(bare, "save_pretrained"):
        raise InvalidError(f"{type(bare).__name__} is not a transformers model")
    config = copy.deepcopy(bare.config)
    if _has_own_head(bare):
        for part in _parts_of(config):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False
    config.architectures = [type(bare).__name__]
    generation = bare.generation_config if bare.can_generate() else None
    return files_of(config, generation, tokenizer, dtype)


def files_of(
    config: Any,  # noqa: ANN401
    generation: Any,  # noqa: ANN401
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: torch.dtype | None,
) -> dict[str, bytes]:
    import torch

    config = copy.deepcopy(config)
    for part in _parts_of(config):
        part.dtype = dtype or torch.bfloat16
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        if generation is not None:
            # Avoid its save_pretrained(), which refuses valid settings of published models.
            generation.to_json_file(Path(folder, "generation_config.json"))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        return read_files(Path(folder))


def read_files(folder: Path) -> dict[str, bytes]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    # The library has refused any name that leads out of a folder.
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)


def load_tokenizer(folder: StrPath) -> Any:  # noqa: ANN401
    """From a folder of side files. It runs none of their code, and asks no model hub."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _parts_of(config: Any) -> list[Any]:  # noqa: ANN401
    parts = (getattr(config, name) for name in config.sub_configs)
    return [config, *(part for part in parts if part is not None)]


def _has_own_head(model: Any) -> bool:  # noqa: ANN401
    """Whether the head is a separate tensor, as it can be even if the config ties it."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    return head is not None and head is not getattr(model.get_input_embeddings(), "weight", None)
