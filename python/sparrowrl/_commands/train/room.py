"""Whether a run's checkpoints will fit in its folder."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from sparrowrl import FileError
from sparrowrl._commands.train import checkpoints, world
from sparrowrl._commands.train.policy import Policy


def require_room(
    run: Path,
    policy: Policy,
    *,
    done: int,
    last: int,
    save_every: int,
    keep: int,
    eval_every: int = 0,
) -> None:
    """Checks room for the saves after step `done`. Rank 0 measures, and all ranks raise."""
    if done >= last:
        return
    saves = (last - 1) // save_every - done // save_every + 1
    if eval_every:
        both = math.lcm(save_every, eval_every)
        saves += (last - 1) // eval_every - done // eval_every - ((last - 1) // both - done // both)
    size = checkpoints.size_of(policy)
    best = int(eval_every > 0)
    found = torch.zeros(3, dtype=torch.int64)
    if world.rank() == 0 and (free := _free_bytes(run)) is not None:
        # The first save begins by removing what an interrupted one has left.
        free += _bytes_held(run / checkpoints.UNFINISHED)
        held = [min(_bytes_held(each), size) for each in checkpoints.existing(run)]
        found = torch.tensor([free, *(_peak(held, size, saves, each + best) for each in (keep, 1))])
    free, needed, needed_for_one = world.add_up(found).tolist()
    if needed <= free:
        return
    remedies = ["give a --dir with more room"]
    if needed_for_one < needed:
        remedies.append(f"--keep-checkpoints 1, which needs {_in_words(needed_for_one)}")
    if size < needed and not eval_every:
        remedies.append(f"--save-every {last}, which saves only at the end")
    raise FileError(
        f"the checkpoints in {run} need another {_in_words(needed)}, at {_in_words(size)} each, "
        f"but {_in_words(free)} are free: {', or '.join(remedies)}"
    )


def _peak(held: Sequence[int], size: int, saves: int, keep: int) -> int:
    """The most that the folder grows by. A checkpoint is written before older ones are removed."""
    # After keep + 1 saves, each new checkpoint replaces one of the same size.
    written = min(saves, keep + 1)
    removed = max(len(held) + written - 1 - keep, 0)
    return max(size, written * size - sum(held[:removed]))


def _free_bytes(folder: Path) -> int | None:
    """None where the file system has no size to report, as with many mounts of a bucket."""
    disk = os.statvfs(folder)
    # Root may use the reserved blocks too.
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    return blocks * disk.f_frsize if disk.f_blocks else None


def _bytes_held(folder: Path) -> int:
    """The bytes that removing the folder frees. Files with another hard link do not count."""
    files = [each.lstat() for each in folder.rglob("*") if each.is_file()]
    return sum(each.st_size for each in files if each.st_nlink == 1)


def _in_words(count: int) -> str:
    return f"{count:,} bytes" + (f" ({count / 1e9:.1f} GB)" if count >= 1e8 else "")
