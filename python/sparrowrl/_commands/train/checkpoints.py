"""A trainer's checkpoints. They are saved atomically, and any number of ranks can load them.

Each rank writes its rows of every tensor, flattened. A tensor is those pieces in rank order.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from sparrowrl import FileError, FormatError, MismatchError, SparrowError, digest
from sparrowrl._commands.train import world
from sparrowrl._commands.train.options import SAVED_AS
from sparrowrl._commands.train.policy import Policy

_FORMAT = 1
# A checkpoint has this name while it is written or deleted, so a partial one is never seen.
UNFINISHED = ".checkpoint.unfinished"
MODEL_FILES, LAYOUT, UNTRAINED = "model", "layout.json", "untrained.safetensors"
_EVALUATION = "evaluation.json"

logger = logging.getLogger("sparrowrl.train")


class Progress(NamedTuple):
    step: int
    prompts: str  # a hash of the prompts and their order
    trainer: dict[str, Any]
    prompts_since: int = 0  # the step after which these prompts were taken up
    digest: str | None = None  # of the version that these weights were published as


def path_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step:06}"


def step_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def save(run: Path, policy: Policy, progress: Progress, *, keep: int, options: str = "") -> Path:
    unfinished, final = run / UNFINISHED, path_of(run, progress.step)
    try:
        if world.rank() == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
        world.barrier()
        _write_own_files(unfinished, policy)
        world.barrier()
        if world.rank() == 0:
            about = {"format": _FORMAT, "ranks": world.size(), "shapes": _shapes(policy)}
            about |= {"updates": policy.updates, "lora": policy.lora, "base": policy.base}
            about["began_from"] = policy.began_from
            about["model"] = (
                str(Path(policy.source).resolve())
                if Path(policy.source).is_dir()
                else policy.source
            )
            _write_model_files(unfinished, policy, options)
            _write_json(unfinished / "state.json", about | progress._asdict())
            flush(unfinished)
            unfinished.rename(final)
            flush(run)
            prune(run, keep)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise FileError(f"cannot save {final}: {error}") from error
    return final


def prune(run: Path, keep: int) -> None:
    """Keeps the newest, and the best by each set of held-out prompts."""
    best = {kind: each for each, kind in _evaluated(run)}.values()
    for old in existing(run)[:-keep]:
        if old not in best:
            old.rename(run / UNFINISHED)
            shutil.rmtree(run / UNFINISHED)


def note_evaluation(folder: Path, kind: str, reward: float | None) -> None:
    """Only evaluations of one `kind` are compared. With no reward, it cannot be the best."""
    _write_json(
        draft := folder / f".{_EVALUATION}", {"format": _FORMAT, "kind": kind, "reward": reward}
    )
    draft.rename(folder / _EVALUATION)


def evaluation_of(folder: Path) -> tuple[str, float | None] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        found = json.loads((folder / _EVALUATION).read_bytes())
        return str(found["kind"]), None if found["reward"] is None else float(found["reward"])
    return None


def best(run: Path) -> Path | None:
    """By the held-out prompts that were used last. Of equals, it is the newest."""
    ranked = _evaluated(run)
    newest_kind = max(ranked, key=lambda each: step_of(each[0]))[1] if ranked else None
    return next((each for each, kind in reversed(ranked) if kind == newest_kind), None)


def _evaluated(run: Path) -> list[tuple[Path, str]]:
    """Checkpoints with the kinds of their evaluations, the worst first."""
    found = [(each, *result) for each in existing(run) if (result := evaluation_of(each))]
    scored = [
        (reward, step_of(each), each, kind) for each, kind, reward in found if reward is not None
    ]
    return [(each, kind) for _, _, each, kind in sorted(scored)]


def read_state(folder: Path) -> dict[str, Any]:
    about: dict[str, Any] = json.loads((folder / "state.json").read_bytes())
    if about["format"] != _FORMAT:
        raise MismatchError(f"{folder} has format {about['format']}; this release reads 1")
    return about


def require_prompts(run: Path, prompts: str) -> None:
    for folder in existing(run)[-1:] if run.is_dir() else ():
        with _reporting_damage(folder):
            if read_state(folder)["prompts"] != prompts:
                raise MismatchError(
                    f"{folder} was trained on other prompts, or with another --seed: give a new "
                    "--dir, or --new-prompts to go on with these"
                )


def load(run: Path, policy: Policy, *, prompts: str | None) -> Progress | None:
    """Puts the newest checkpoint into the policy, if there is one. None takes any prompts."""
    found = existing(run)
    if world.add_up(torch.tensor(len(found))) != len(found) * world.size():
        raise FileError(f"the ranks see different checkpoints: {run} must be shared by all")
    if not found:
        return None
    folder = found[-1]
    with _reporting_damage(folder):
        about = read_state(folder)
        if about.get("lora") != json.loads(json.dumps(policy.lora)):
            raise MismatchError(
                f"{folder} has other --lora options: see its {SAVED_AS}, or give a new --dir"
            )
        if (stored := stored_names(policy.model, about["shapes"])) is None:
            raise MismatchError(f"{folder} is of another model: give a new --dir")
        check_start(folder, about, policy.began_from)
        if prompts is not None:
            require_prompts(run, prompts)
        progress = Progress(
            **{
                name: about[name]
                for name in Progress._fields
                if name in about or name not in Progress._field_defaults
            }
        )
        ranks = range(about["ranks"])
        for rank in ranks[world.rank() :: world.size()]:
            verify(folder, rank)
        world.barrier()
        policy.start_optimizer(steps=about.get("updates", progress.step))
        for kind, tensors in policy.state().items():
            renamed = {stored[name]: each for name, each in tensors.items()}
            _read_into(renamed, [tensor_file(folder, kind, rank) for rank in ranks])
    policy.write_model()
    return progress


def check_start(folder: Path, about: Mapping[str, Any], checksum: int) -> None:
    """Adapters mean nothing on another model. Without them, the checkpoint has the weights."""
    if about.get("began_from", checksum) == checksum:
        return
    base = f" (then {about['base']})" if about["base"] else ""
    began = f"{folder} began from {about['model']}{base}, and this model has other weights"
    if about["lora"]:
        raise MismatchError(f"{began}, which its adapters do not fit: give that one as --model")
    logger.warning("%s: the checkpoint's replace them, but --kl measures from them", began)


def stored_names(model: nn.Module, shapes: Mapping[str, list[int]]) -> dict[str, str] | None:
    """Each trained parameter's name in a checkpoint, or None if that is of another model.

    The first release trained either all of a model that sees images, or its language model alone.
    """
    parameters = dict(model.named_parameters())
    names = {
        name: name if name in shapes else re.sub(r"\blanguage_model\.", "", name)
        for name, each in parameters.items()
        if each.requires_grad
    }
    fits = all(shapes.get(stored) == list(parameters[name].shape) for name, stored in names.items())
    return names if fits and shapes.keys() <= {*names.values(), *parameters} else None


def existing(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = [each for each in run.iterdir() if re.fullmatch(r"checkpoint-[0-9]+", each.name)]
    return sorted(found, key=step_of)


def size_of(policy: Policy) -> int:
    """The size of one checkpoint over all ranks. Headers and JSON add little."""
    own = sum(each.nbytes for kind in policy.state().values() for each in kind.values())
    untrained = policy.layout.untrained.values() if policy.layout else ()
    once = sum(each.nbytes for each in untrained) + sum(map(len, policy.files.values()))
    return int(world.add_up(torch.tensor(own))) + once


def _shapes(policy: Policy) -> dict[str, list[int]]:
    parameters = policy.model.named_parameters()
    return {name: list(each.shape) for name, each in parameters if each.requires_grad}


def _write_model_files(folder: Path, policy: Policy, options: str) -> None:
    """With these, an export needs neither the hub nor the model that the run began from."""
    files = {f"{MODEL_FILES}/{name}": contents for name, contents in policy.files.items()}
    for name, contents in (files | {SAVED_AS: options.encode(errors="replace")}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    if policy.layout:
        _write_json(folder / LAYOUT, policy.layout.masters)
        if policy.layout.untrained:
            save_file(policy.layout.untrained, folder / UNTRAINED)
    for path in folder.rglob("*"):
        flush(path)


def tensor_file(folder: Path, kind: str, rank: int) -> Path:
    return folder / f"{kind}-{rank}.safetensors"


def _write_own_files(folder: Path, policy: Policy) -> None:
    digests = {}
    for kind, tensors in policy.state().items():
        path = tensor_file(folder, kind, world.rank())
        save_file(tensors, path)
        flush(path)
        digests[kind] = digest(path)
    _write_json(folder / f"digests-{world.rank()}.json", digests)


def verify(folder: Path, rank: int, only: str | None = None) -> None:
    for kind, expected in json.loads((folder / f"digests-{rank}.json").read_bytes()).items():
        if only in (None, kind) and digest(path := tensor_file(folder, kind, rank)) != expected:
            raise FormatError(f"{path.name} has changed since it was written")


def _read_into(tensors: Mapping[str, Tensor], paths: list[Path]) -> None:
    sizes = torch.zeros(world.size(), len(tensors), dtype=torch.int64)
    sizes[world.rank()] = torch.tensor([len(each) for each in tensors.values()])
    starts = world.add_up(sizes)[: world.rank()].sum(0).tolist()
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        for (name, rest), skip in zip(tensors.items(), starts, strict=True):
            for piece in (file.get_slice(name) for file in files):
                [length] = piece.get_shape()
                if (count := min(length - skip, len(rest))) > 0:
                    rest[:count] = piece[skip : skip + count]
                    rest = rest[count:]
                skip = max(skip - length, 0)
            if len(rest):
                raise FormatError(f"part of {name} is missing")


@contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except MismatchError:
        raise
    except (SparrowError, SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FormatError(
            f"cannot resume from {folder}: {reason}. Remove it to go on from the one before"
        ) from error


def _write_json(path: Path, data: object) -> None:
    path.write_text(json.dumps(data) + "\n")
    flush(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
