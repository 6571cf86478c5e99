"""Turns a checkpoint into a Hugging Face folder, with the weights that the actors ran."""

import json
import logging
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparrowrl import FileError, FormatError, InvalidError, MismatchError, digest
from sparrowrl._commands.train import checkpoints, layout, models
from sparrowrl._weights import serving_dtypes, serving_tensors

_SHARD_BYTES = 4 << 30

Tensors = Iterable[tuple[str, Tensor]]

logger = logging.getLogger("sparrowrl.train")


def choose(run: Path, which: str) -> Path:
    if not run.is_dir() or not (found := checkpoints.existing(run)):
        raise InvalidError(
            f"{run} has no checkpoints: --dir is the folder that sparrow train was given"
        )
    by_step = {checkpoints.step_of(each): each for each in found}
    if which == "latest":
        return found[-1]
    if chosen := checkpoints.best(run) if which == "best" else by_step.get(int(which)):
        return chosen
    lack = "was evaluated, as with --eval-prompts" if which == "best" else f"is of step {which}"
    raise InvalidError(
        f"no checkpoint in {run} {lack}; it has steps {', '.join(map(str, by_step))}"
    )


def export(folder: Path, out: Path, model: str | None) -> tuple[int, str]:
    """Returns the step and the digest. `out` appears whole, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileError(f"{out} exists, and is not an empty folder")
    draft = out.resolve().with_name(f".sparrow-export-{uuid.uuid4().hex}")
    try:
        draft.mkdir()
    except OSError as error:
        raise FileError(f"cannot write {out}: {error.strerror}") from None
    try:
        with ExitStack() as files:
            about = checkpoints.read_state(folder)
            master = _open_masters(folder, about, files)
            if (folder / checkpoints.LAYOUT).exists():
                tensors, side_files = _from_layout(folder, master), None
            else:
                tensors, side_files = _from_model(folder, about, master, model)
            _write_shards(tensors, draft)
        for name, contents in (_read_files(folder) or side_files or {}).items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(contents)
        _compare(found := digest(draft), about, folder)
        for path in (*draft.rglob("*"), draft):
            checkpoints.flush(path)
        draft.rename(out.resolve())
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
        raise FormatError(f"cannot export {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return about["step"], found


def _open_masters(
    folder: Path, about: Mapping[str, Any], stack: ExitStack
) -> Callable[[str], Tensor]:
    files = []
    for rank in range(about["ranks"]):
        checkpoints.verify(folder, rank, only="masters")
        files.append(
            stack.enter_context(safe_open(checkpoints.tensor_file(folder, "masters", rank), "pt"))
        )
    return lambda name: torch.cat([each.get_tensor(name) for each in files]).view(
        about["shapes"][name]
    )


def _from_layout(folder: Path, master: Callable[[str], Tensor]) -> Tensors:
    for name, entry in json.loads((folder / checkpoints.LAYOUT).read_bytes()).items():
        yield from layout.saved_tensors(master(name), entry)
    if (folder / checkpoints.UNTRAINED).exists():
        yield from load_file(folder / checkpoints.UNTRAINED).items()


def _from_model(
    folder: Path, about: Mapping[str, Any], master: Callable[[str], Tensor], given: str | None
) -> tuple[Tensors, dict[str, bytes]]:
    """For adapters, and for the first release's checkpoints, which have only the masters."""
    if not (source := given or about.get("model")):
        raise InvalidError(
            f"{folder} is of the first release: name the model that it began from with --model"
        )
    revision = None
    if not given and about.get("base") and not Path(source).is_dir():
        source, _, revision = about["base"].partition("@")
    try:
        model = models.load_model(source, revision)
    except OSError as error:
        raise FileError(f"{error}. Name the model that the run began from with --model") from error
    files = (
        {}
        if "model" in about
        else models.folder_files(model, models.load_description(source)[0], source)
    )
    checkpoints.check_start(folder, about, models.checksum(model))
    dtypes = serving_dtypes(model)
    if about.get("lora"):
        # The trainer merges in fp32, onto the weights as they are served.
        for each in model.parameters():
            each.data = each.data.to(dtypes[each]).float()
        models.add_adapters(model, models.Lora(*about["lora"]), seed=0)
    if (stored := checkpoints.stored_names(model, about["shapes"])) is None:
        raise MismatchError(f"{folder} is of another model than {source}")
    for name, stored_as in stored.items():
        each = model.get_parameter(name)
        each.data = master(stored_as).to(dtypes.get(each, torch.float32))
    return ((each.name, each.cast().clone()) for each in serving_tensors(model)), files


def _read_files(folder: Path) -> dict[str, bytes]:
    root = folder / checkpoints.MODEL_FILES
    return {
        str(each.relative_to(root)): each.read_bytes() for each in root.rglob("*") if each.is_file()
    }


def _write_shards(tensors: Tensors, out: Path) -> None:
    """Holds one shard in memory at a time."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = held_bytes = 0

    def write() -> None:
        save_file(held, out / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > _SHARD_BYTES:
            write()
            held_bytes = 0
        held[name] = tensor
        total, held_bytes = total + tensor.nbytes, held_bytes + tensor.nbytes
    write()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = (
            f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
            if len(shards) > 1
            else "model.safetensors"
        )
        # safetensors writes a file that only its owner can read.
        (out / str(number)).rename(out / file).chmod(out.stat().st_mode & 0o666)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _compare(found: str, about: Mapping[str, Any], folder: Path) -> None:
    if about.get("digest") in (None, found):
        return
    if not about.get("lora"):
        raise FormatError(f"{folder} is damaged: its weights are not those that were published")
    logger.warning(
        "the merged weights are not bit for bit those that were published: another device may "
        "round differently"
    )
