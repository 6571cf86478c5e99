"""Measures the time and peak memory of `sparrow diff` and `sparrow apply`."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import synthetic
from commands import Cost, cost_of, note, output_of
from steps import versions_in

SPARE_DISK_BYTES = 10**9


@dataclass(frozen=True)
class FileRun:
    name: str
    raw_size: int
    delta_size: int
    share: float
    diff: Cost
    apply: Cost

    def per_gb(self, seconds: float) -> float:
        return seconds / (self.raw_size / 1e9)


@dataclass(frozen=True)
class FileRuns:
    measured: list[FileRun]
    skipped: list[str]


def measure_files(sparrow: Path, case: Path, shapes: list[str], scratch: Path) -> FileRuns:
    """Runs on a recorded pair, then on a synthetic pair for each shape that the disk can hold."""
    runs = FileRuns([], [])
    note(f"{case.name}: diff and apply")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        base, following = versions_in(case)
        runs.measured.append(measure_pair(sparrow, case.name, base, following, Path(folder)))
    for shape in shapes:
        name, model = f"{shape}-shaped", synthetic.MODELS[shape]
        needed, free = 3 * model.size + SPARE_DISK_BYTES, shutil.disk_usage(scratch).free
        if free < needed:
            reason = f"it needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB are free"
            runs.skipped.append(f"The {name} pair was skipped: {reason}.")
            note(runs.skipped[-1])
            continue
        note(f"{name}: writing the pair, then diff and apply")
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            base, following = Path(folder, "base"), Path(folder, "next")
            synthetic.write_pair(model, base, following)
            runs.measured.append(measure_pair(sparrow, name, base, following, Path(folder)))
    return runs


def measure_pair(sparrow: Path, name: str, base: Path, following: Path, folder: Path) -> FileRun:
    delta, rebuilt = folder / "step.delta", folder / f"rebuilt{base.suffix}"
    # Reading both first leaves every pair as warm in the page cache as RAM allows.
    expected = output_of(sparrow, "digest", following)
    output_of(sparrow, "digest", base)
    diff = cost_of(sparrow, "diff", base, following, "-o", delta)
    apply = cost_of(sparrow, "apply", base, delta, "-o", rebuilt)
    if output_of(sparrow, "digest", rebuilt) != expected:
        raise SystemExit(f"bench-codec: sparrow did not rebuild {following}")
    stats = json.loads(output_of(sparrow, "inspect", delta, "--json"))
    return FileRun(
        name, stats["dense_bytes"], stats["delta_bytes"], stats["share_changed"], diff, apply
    )
