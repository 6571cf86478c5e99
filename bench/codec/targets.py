"""Judges the measurements against the codec's targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from files import FileRuns
from steps import PAPER, SPARROW, TWO_THREADS, Step, Trip
from synthetic import MODELS
from tables import MIB, section

# Two timings this close count as the same speed.
SAME_SPEED = 0.95
# How much more a GB of a larger pair may cost than a GB of the smallest.
LINEAR_WITHIN = 1.5
DIRECTIONS: dict[str, Callable[[Trip], float]] = {
    "Encode": attrgetter("encode_seconds"),
    "Decode and apply": attrgetter("apply_seconds"),
}
OF_MEMCMP = {"Encode": 0.5, "Decode and apply": 0.65}


@dataclass(frozen=True)
class Finding:
    target: str
    case: str
    figure: str
    met: bool


def is_near_one_percent(step: Step) -> bool:
    return 0.005 <= step.share <= 0.02


def judge_size(step: Step) -> Iterator[Finding]:
    size = step.trips[SPARROW].size
    excess = 8 * size / step.entropy_bits - 1
    yield Finding("Size within 12% of the entropy", step.name, f"{excess:+.1%}", excess <= 0.12)
    if not step.peers or not is_near_one_percent(step):
        return
    late = step.name.startswith("late")
    when, over_paper, over_best = (", late in a run", 3.4, 1.85) if late else ("", 3.5, 1.9)
    for rival, rival_size, least in (
        ("the paper's", step.trips[PAPER].size, over_paper),
        ("the best peer's", min(trip.size for trip in step.peers.values()), over_best),
    ):
        ratio = rival_size / size
        target = f"Size {least}x smaller than {rival}{when}"
        yield Finding(target, step.name, f"{ratio:.2f}x", ratio >= least)


def judge_speed(step: Step) -> Iterator[Finding]:
    if not is_near_one_percent(step):
        return
    rivals = [trip for trip in step.peers.values() if trip.compressing_peer]
    if rivals:
        ratio = step.trips[PAPER].apply_seconds / step.trips["Sparrow, varint"].apply_seconds
        target = "Apply `varint` at 0.8 of the speed of the paper's encoding"
        yield Finding(target, step.name, f"{ratio:.2f}", ratio >= 0.8)
    for direction, seconds_of in DIRECTIONS.items():
        seconds = seconds_of(step.trips[SPARROW])
        ratio = step.memcmp_seconds / seconds
        target = f"{direction} at {OF_MEMCMP[direction]} of the speed of `memcmp`"
        yield Finding(target, step.name, f"{ratio:.2f}", ratio >= OF_MEMCMP[direction])
        if rivals:
            lead = min(map(seconds_of, rivals)) / seconds
            target = f"{direction} faster than every peer that compresses"
            yield Finding(target, step.name, f"{lead:.2f}x", lead > 1)
        threaded = seconds_of(step.trips[TWO_THREADS])
        gain, of_bandwidth = seconds / threaded, step.two_thread_memcmp_seconds / threaded
        yield Finding(
            f"{direction} on two threads at 1.7x one, or at the memory bandwidth",
            step.name,
            f"{gain:.2f}x ({of_bandwidth:.0%} of it)",
            gain >= 1.7 or of_bandwidth >= SAME_SPEED,
        )


def judge_extras(step: Step) -> Iterator[Finding]:
    if not step.extras:
        return
    if is_near_one_percent(step):
        ratio = step.extras.scatter_seconds / step.extras.patch_write_seconds
        target = "A staged patch written as fast as the scatter"
        yield Finding(target, step.name, f"{ratio:.2f}x", ratio >= SAME_SPEED)
    excess = max(step.extras.random_bits_size, step.extras.fresh_model_size) / step.raw_size - 1
    target = "Unrelated weights at most 1% above the raw size"
    yield Finding(target, step.name, f"{excess:+.3%}", excess <= 0.01)
    share = step.extras.anchor.size / step.raw_size
    yield Finding("An anchor at most 72% of the raw size", step.name, f"{share:.1%}", share <= 0.72)


def judge_files(runs: FileRuns) -> Iterator[Finding]:
    smallest, *larger = sorted(runs.measured, key=attrgetter("raw_size"))
    for run in runs.measured:
        peak = max(run.diff.peak_bytes, run.apply.peak_bytes) / MIB
        yield Finding("`diff` and `apply` under 256 MiB", run.name, f"{peak:.0f} MiB", peak < 256)
    for run in larger:
        for command, cost, first in (
            ("diff", run.diff, smallest.diff),
            ("apply", run.apply, smallest.apply),
        ):
            growth = run.per_gb(cost.seconds) / smallest.per_gb(first.seconds)
            target = f"`{command}` in linear time: s/GB against {smallest.name}'s"
            yield Finding(target, run.name, f"{growth:.2f}x", growth <= LINEAR_WITHIN)


def targets_table(steps: list[Step], runs: FileRuns | None) -> str:
    judges = (judge_size, judge_speed, judge_extras)
    findings = [finding for judge in judges for step in steps for finding in judge(step)]
    method = (
        "Speeds, and sizes against peers, are judged on the cases with 0.5% to 2% changed. The "
        "memory bandwidth is `memcmp` on two threads. Speeds within "
        f"{1 - SAME_SPEED:.0%} count as the same, and time counts as linear up to {LINEAR_WITHIN}x."
    )
    if runs:
        findings += judge_files(runs)
        largest = max(MODELS, key=lambda shape: MODELS[shape].size)
        if all(run.raw_size < MODELS[largest].size for run in runs.measured):
            method += f" This run did not reach the {largest}-shaped pair."
    rows = []
    for target in dict.fromkeys(finding.target for finding in findings):
        cases = [finding for finding in findings if finding.target == target]
        missed = ", ".join(finding.case for finding in cases if not finding.met)
        figures = "; ".join(f"{finding.case}: {finding.figure}" for finding in cases)
        rows.append([target, figures, f"**missed** on {missed}" if missed else "met"])
    return section("Targets", method, ["Target", "Measured", "Result"], rows)
