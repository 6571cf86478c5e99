"""Runs the programs that are measured."""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def output_of(*command: str | Path) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"bench-codec: {error}") from error


def cost_of(*command: str | Path) -> Cost:
    # A child's peak RSS starts from its parent's, so the parent is GNU time and not Python.
    with tempfile.NamedTemporaryFile("r") as usage:
        started = time.perf_counter()
        output_of("time", "--format=%U %S %M", f"--output={usage.name}", *command)
        seconds = time.perf_counter() - started
        user, system, peak_kib = usage.read().split()
    return Cost(seconds, float(user) + float(system), int(peak_kib) * 1024)
