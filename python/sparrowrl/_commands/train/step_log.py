"""Files with a line of JSON for each event. Holding log.jsonl open locks the run's folder."""

import fcntl
import json
import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sparrowrl import FileError

_FORMAT = 1


@contextmanager
def open_log(
    run: Path, name: str = "log.jsonl"
) -> Iterator[Callable[[Mapping[str, object]], None]]:
    with (run / name).open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another trainer is using {run}") from None
        _drop_torn_line(file)

        def write(line: Mapping[str, object]) -> None:
            file.write(json.dumps({"format": _FORMAT, **line}).encode() + b"\n")
            file.flush()

        yield write


def read_rewards(path: Path, last: int) -> dict[int, float]:
    """By step, up to `last`. A step that was repeated has its later reward."""
    rewards = {}
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            with suppress(ValueError, KeyError, TypeError):
                line = json.loads(text)
                if 0 <= line["step"] <= last and math.isfinite(line["reward"]):
                    rewards[int(line["step"])] = float(line["reward"])
    return dict(sorted(rewards.items()))


def _drop_torn_line(file: BinaryIO) -> None:
    if file.tell():
        with mmap.mmap(file.fileno(), 0) as text:
            end = text.rfind(b"\n") + 1
        file.truncate(end)
