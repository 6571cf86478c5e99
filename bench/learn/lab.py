"""Runs `sparrow train` with a real hub and real actors, on loopback."""

import json
import os
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import counting

ROOT = Path(__file__).resolve().parents[2]
SPARROW = ROOT / "build" / "sparrow"
PROMPTS, SAMPLES = 4, 8
# Without these instructions, bf16 is slower than fp32.
PRECISION = "bf16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"

_HUB_PATIENCE = 60
_JOIN_PATIENCE = 600


class Lab:
    """A hub with a folder of its own. `running` ends every process that is started here."""

    def __init__(self, folder: Path, running: ExitStack) -> None:
        self.folder, self._running = folder, running
        self.trainer_url = f"@{folder}/hub/trainer.url"
        self.actor_url = f"@{folder}/hub/actor.url"
        self._start("hub", "hub", "--dir", folder / "hub", "--listen", "127.0.0.1:0")
        deadline = time.monotonic() + _HUB_PATIENCE
        while not all(Path(url[1:]).exists() for url in (self.trainer_url, self.actor_url)):
            if time.monotonic() > deadline:
                raise SystemExit(f"the hub did not start: {(folder / 'hub.log').read_text()}")
            time.sleep(0.1)

    def train(
        self, *, actors: int, engine: str = "transformers", **flags: object
    ) -> list[dict[str, Any]]:
        """Returns the lines of the trainer's log."""
        for name in string.ascii_uppercase[:actors]:
            self._start(name, "actor", "--hub", self.actor_url, "--name", name, "--engine", engine)
        flags = {
            "hub": self.trainer_url,
            "dir": self.folder / "train",
            "prompts": counting.write_prompts(self.folder / "prompts.jsonl"),
            "reward": f"{counting.__file__}:reward",
            "batch_size": PROMPTS,
            "group": SAMPLES,
            "max_new_tokens": counting.MAX_NEW_TOKENS,
            "precision": PRECISION,
            "save_every": flags["steps"],
        } | flags
        words = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in flags.items()
        ]
        self.sparrow("train", "--raw", *words)
        lines = (self.folder / "train" / "log.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def status(self) -> dict[str, Any]:
        line = [str(SPARROW), "status", "--json", "--hub", self.trainer_url]
        return dict(json.loads(subprocess.check_output(line)))

    def join(self, name: str, *flags: str) -> dict[str, Any]:
        """Starts an actor with an empty cache, and returns its status once it has the model."""
        cache = {"HF_HOME": str(self.folder / f"{name}-cache")}
        self._start(name, "actor", "--hub", self.actor_url, "--name", name, *flags, **cache)
        deadline = time.monotonic() + _JOIN_PATIENCE
        while time.monotonic() < deadline:
            for follower in self.status()["followers"]:
                if follower["name"] == name and follower["active"] is not None:
                    return dict(follower)
            time.sleep(0.5)
        raise SystemExit(f"{name} did not join: {(self.folder / f'{name}.log').read_text()}")

    def sparrow(self, *arguments: object) -> None:
        line = [SPARROW, *map(str, arguments)]
        if subprocess.run(line, env=_environment(), stdout=sys.stderr).returncode:
            raise SystemExit(f"sparrow {arguments[0]} failed")

    def _start(self, name: str, *arguments: object, **variables: str) -> None:
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [SPARROW, *map(str, arguments)],
                env=_environment() | variables,
                stdout=log,
                stderr=log,
            )
        self._running.callback(process.wait)
        self._running.callback(process.terminate)


@contextmanager
def open_lab(parent: Path) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="lab-", dir=parent) as folder, ExitStack() as running:
        yield Lab(Path(folder), running)


def _environment() -> dict[str, str]:
    # The trainer and its actors would otherwise each start a thread for every core.
    threads = max(1, len(os.sched_getaffinity(0)) // 3)
    # With small pages, faulting in new gradients is a good part of a step.
    defaults = {"OMP_NUM_THREADS": str(threads), "THP_MEM_ALLOC_ENABLE": "1"}
    return {
        **defaults,
        **os.environ,
        "SPARROW_PYTHON": sys.executable,
        "PYTHONPATH": str(Path(__file__).parent),
    }
