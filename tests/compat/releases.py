"""Two builds of Sparrow, each with its command, its library and its Python package."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import command
from cluster import Follow, Hub, Process


@dataclass(frozen=True)
class Release:
    name: str
    root: Path

    @property
    def sparrow(self):
        return self.root / "build" / "sparrow"

    @property
    def environment(self):
        """A program that starts with this loads the library and the package of this release."""
        return os.environ | {
            "LD_LIBRARY_PATH": str(self.root / "build"),
            "PYTHONPATH": str(self.root / "python"),
            "SPARROW_PYTHON": sys.executable,
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def run(self, *arguments, **options):
        return command.run(*arguments, program=self.sparrow, env=self.environment, **options)

    def hub(self, lab, **options):
        return lab.enter_context(Hub(lab.folder / "run", program=self.sparrow, **options))

    def follow(self, lab, name, url, *flags):
        return lab.enter_context(Follow(lab.folder / name, url, *flags, program=self.sparrow))

    def start(self, lab, name, program, *arguments):
        log = lab.folder / f"{name}.log"
        return lab.enter_context(Process(log, *arguments, program=program, env=self.environment))


OLD = Release("old", Path(os.environ["SPARROW_OLD_RELEASE"]).resolve())
NEW = Release("new", command.ROOT)


def other_than(release):
    return NEW if release is OLD else OLD


def loaded_library(process):
    maps = Path(f"/proc/{process.process.pid}/maps").read_text().split()
    [path] = {Path(word) for word in maps if "libsparrow" in word}
    return path
