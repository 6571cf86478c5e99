"""log.jsonl, which has a line for each step. Holding it open locks the run's folder."""

import fcntl
import json
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sparrowrl import FileError

_FORMAT = 1


@contextmanager
def open_log(run: Path) -> Iterator[Callable[[Mapping[str, object]], None]]:
    with (run / "log.jsonl").open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another trainer is using {run}") from None
        _drop_torn_line(file)

        def write(line: Mapping[str, object]) -> None:
            file.write(json.dumps({"format": _FORMAT, **line}).encode() + b"\n")
            file.flush()

        yield write


def _drop_torn_line(file: BinaryIO) -> None:
    if file.tell():
        with mmap.mmap(file.fileno(), 0) as text:
            end = text.rfind(b"\n") + 1
        file.truncate(end)
