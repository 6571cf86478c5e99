"""A trainer's checkpoints. They are saved atomically, and any number of ranks can load them.

Each rank writes its rows of every tensor, flattened. A tensor is those pieces in rank order.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sparrowrl import FileError, FormatError, MismatchError, SparrowError, digest
from sparrowrl._commands.train import world
from sparrowrl._commands.train.policy import Policy

_FORMAT = 1
# A checkpoint has this name while it is written or deleted, so a partial one is never seen.
UNFINISHED = ".checkpoint.unfinished"


class Progress(NamedTuple):
    step: int
    prompts: str  # a hash of the prompts and their order
    trainer: dict[str, Any]


def save(run: Path, policy: Policy, progress: Progress, *, keep: int) -> Path:
    unfinished, final = run / UNFINISHED, run / f"checkpoint-{progress.step:06}"
    try:
        if world.rank() == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
        world.barrier()
        _write_own_files(unfinished, policy)
        world.barrier()
        if world.rank() == 0:
            about = {"format": _FORMAT, "ranks": world.size(), "shapes": _shapes(policy)}
            _write_json(unfinished / "state.json", about | progress._asdict())
            _flush(unfinished)
            unfinished.rename(final)
            _flush(run)
            for old in existing(run)[:-keep]:
                old.rename(unfinished)
                shutil.rmtree(unfinished)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise FileError(f"cannot save {final}: {error}") from error
    return final


def load(run: Path, policy: Policy, *, prompts: str) -> Progress | None:
    """Puts the newest checkpoint into the policy, if there is one."""
    found = existing(run)
    if world.add_up(torch.tensor(len(found))) != len(found) * world.size():
        raise FileError(f"the ranks see different checkpoints: {run} must be shared by all")
    if not found:
        return None
    folder = found[-1]
    with _reporting_damage(folder):
        about = json.loads((folder / "state.json").read_bytes())
        if about["format"] != _FORMAT:
            raise MismatchError(f"{folder} has format {about['format']}; this release reads 1")
        if about["shapes"] != _shapes(policy):
            raise MismatchError(f"{folder} is of another model: give a new --dir")
        if about["prompts"] != prompts:
            raise MismatchError(
                f"{folder} was trained on other prompts, or with another --seed: give a new --dir"
            )
        progress = Progress(*(about[name] for name in Progress._fields))
        ranks = range(about["ranks"])
        for rank in ranks[world.rank() :: world.size()]:
            _verify(folder, rank)
        world.barrier()
        policy.start_optimizer(steps=progress.step)
        for kind, tensors in policy.state().items():
            _read_into(tensors, [_tensor_file(folder, kind, rank) for rank in ranks])
    policy.write_model()
    return progress


def existing(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = [each for each in run.iterdir() if re.fullmatch(r"checkpoint-[0-9]+", each.name)]
    return sorted(found, key=lambda each: int(each.name.partition("-")[2]))


def tensor_bytes(policy: Policy) -> int:
    """The size of one checkpoint's tensors over all ranks. Headers and JSON add little."""
    own = sum(each.nbytes for kind in policy.state().values() for each in kind.values())
    return int(world.add_up(torch.tensor(own)))


def _shapes(policy: Policy) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in policy.model.named_parameters()}


def _tensor_file(folder: Path, kind: str, rank: int) -> Path:
    return folder / f"{kind}-{rank}.safetensors"


def _write_own_files(folder: Path, policy: Policy) -> None:
    digests = {}
    for kind, tensors in policy.state().items():
        path = _tensor_file(folder, kind, world.rank())
        save_file(tensors, path)
        _flush(path)
        digests[kind] = digest(path)
    _write_json(folder / f"digests-{world.rank()}.json", digests)


def _verify(folder: Path, rank: int) -> None:
    for kind, expected in json.loads((folder / f"digests-{rank}.json").read_bytes()).items():
        if digest(path := _tensor_file(folder, kind, rank)) != expected:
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
    _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
