"""What each process uses, as the kernel tells it, and whether that grows."""

import contextlib
import statistics
from collections import defaultdict
from pathlib import Path

# How much each may rise between the second quarter of a process's life and the last.
# Three followers may move their 8 streams each between the relay and the hub.
SLACK = {"KiB of memory": 768, "descriptors": 3 * 8 + 2, "threads": 0, "KiB of disk": 1024}
LEAST_SAMPLES = 8


def size_or_zero(path):
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def is_deleted(descriptor):
    with contextlib.suppress(OSError):
        return descriptor.stat().st_nlink == 0
    return False


def folder_bytes(folder):
    # Its owner is at work in it, and may remove a subfolder under the walk.
    while True:
        with contextlib.suppress(FileNotFoundError):
            return sum(size_or_zero(path) for path in folder.rglob("*") if path.is_file())


def sample(pid, folder):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {key: value.split() for key, value in (line.split(":", 1) for line in lines)}
    descriptors = list(Path(f"/proc/{pid}/fd").iterdir())
    disk = folder_bytes(folder) + sum(map(size_or_zero, filter(is_deleted, descriptors)))
    figures = int(status["RssAnon"][0]), len(descriptors), int(status["Threads"][0]), disk // 1024
    return dict(zip(SLACK, figures, strict=True))


class Usage:
    """A kill would hide a leak, so each role is judged on its longest life."""

    def __init__(self):
        self.lives = defaultdict(lambda: defaultdict(list))

    def note(self, name, process, folder):
        self.lives[name][process].append(sample(process.pid, folder))

    def judge(self, name):
        """Returns the cells of a table's row, and the names of what grew."""
        life = max(self.lives[name].values(), key=len)
        if len(life) < LEAST_SAMPLES:
            return ["too short a life to tell"], [f"{name}: too few samples"]
        quarter = len(life) // 4
        cells, grown = [], []
        for what, slack in SLACK.items():
            # Transfers under way and reconnections add to it for a moment.
            early, late = (
                statistics.median_low(figures[what] for figures in part)
                for part in (life[quarter : 2 * quarter], life[-quarter:])
            )
            cells.append(f"{early} to {late}")
            if late > early + slack:
                grown.append(f"{name}: {what}")
        return cells, grown
