"""Measures one recorded step: in RAM with bench_codec, and on files with zstd --patch-from."""

import filecmp
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from commands import cost_of, output_of

SPARROW, TWO_THREADS, PAPER = "Sparrow", "Sparrow, two threads", "paper"


@dataclass(frozen=True)
class Trip:
    size: int
    encode_seconds: float
    apply_seconds: float
    peer: bool = False
    compressing_peer: bool = False


@dataclass(frozen=True)
class Extras:
    anchor: Trip
    patch_build_seconds: float
    patch_finish_seconds: float
    patch_write_seconds: float
    scatter_seconds: float
    random_bits_size: int
    fresh_model_size: int


@dataclass(frozen=True)
class Step:
    name: str
    model: str
    kernel: str
    rounds: int
    raw_size: int
    elements: int
    changed: int
    entropy_bits: float
    memcmp_seconds: float
    two_thread_memcmp_seconds: float
    trips: dict[str, Trip]
    extras: Extras | None

    @property
    def share(self) -> float:
        return self.changed / self.elements

    @property
    def peers(self) -> dict[str, Trip]:
        return {name: trip for name, trip in self.trips.items() if trip.peer}

    def bits_a_change(self, size: float) -> float:
        return 8 * size / self.changed

    def gb_per_second(self, seconds: float) -> float:
        return self.raw_size / seconds / 1e9


def versions_in(case: Path) -> tuple[Path, Path]:
    return case / "base.safetensors", case / "next.safetensors"


def measure_step(program: Path, case: Path, *, rounds: int, quick: bool) -> Step:
    flags = ["--quick"] if quick else []
    fields = json.loads(output_of(program, "--rounds", str(rounds), *flags, case))
    trips = {name: Trip(**trip) for name, trip in fields.pop("trips").items()}
    extras = fields.pop("extras", None)
    return Step(
        name=case.name,
        model=json.loads((case / "case.json").read_text())["model"],
        trips=trips,
        extras=Extras(anchor=Trip(**extras.pop("anchor")), **extras) if extras else None,
        **fields,
    )


def measure_patch_from(case: Path, scratch: Path) -> Trip:
    """At zstd's default level, on one thread, with a window that covers the file."""
    base, following = versions_in(case)
    window_log = max(base.stat().st_size, following.stat().st_size, 1024).bit_length()
    zstd = ("zstd", "-qq", f"--long={window_log}", f"--patch-from={base}")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        patch, rebuilt = Path(folder, "patch"), Path(folder, "rebuilt")
        encode = cost_of(*zstd, "--single-thread", following, "-o", patch)
        apply = cost_of(*zstd, "--decompress", patch, "-o", rebuilt)
        if not filecmp.cmp(following, rebuilt, shallow=False):
            raise SystemExit(f"bench-codec: zstd did not rebuild {following}")
        return Trip(patch.stat().st_size, encode.seconds, apply.seconds)
