"""Runs the codec's benchmark, and prints Markdown tables for docs/benchmarks/codec.md."""

import argparse
import os
import platform
import re
import signal
import sys
from pathlib import Path

import tables
from commands import note, output_of
from files import measure_files
from quantized import quantized_table
from steps import Step, Trip, measure_patch_from, measure_step
from synthetic import MODELS
from targets import targets_table

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PARTS = ("ram", "zstd", "files", "quantized")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--parts",
        nargs="+",
        choices=PARTS,
        help="ram: Sparrow, the peers and memcmp; zstd: adds zstd --patch-from to ram's tables; "
        "files: sparrow diff and apply; quantized: the same steps in 8 bits (default: all)",
    )
    add("--quick", action="store_true", help="only Sparrow and memcmp, in RAM, for tuning")
    add("--cases", nargs="+", metavar="CASE", help="as record.py names them (default: all)")
    add("--no-record", action="store_true", help="use only the cases that are already recorded")
    add("--rounds", type=int, default=9, help="in RAM; the best counts (default: %(default)s)")
    add(
        "--shapes",
        nargs="*",
        choices=list(MODELS),
        default=list(MODELS),
        help="the synthetic pairs of the files part (default: all)",
    )
    add("--steps", type=Path, default=ROOT / ".cache/steps", help="the recorded cases' folder")
    add("--scratch", type=Path, default=ROOT / "build", help="a folder for temporary files")
    add("--sparrow", type=Path, default=ROOT / "build/sparrow", help="the command to measure")
    add("--program", type=Path, default=ROOT / "build/bench/bench/codec/bench_codec")
    arguments = parser.parse_args()
    arguments.parts = arguments.parts or (["ram"] if arguments.quick else PARTS)
    if "zstd" in arguments.parts and "ram" not in arguments.parts:
        parser.error("the zstd part needs the ram part")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def recorded_cases(folder: Path, names: list[str] | None, *, record: bool) -> list[Path]:
    def missing() -> list[str]:
        return [name for name in names or [] if not (folder / name / "case.json").exists()]

    if record and (missing() or not names):
        selection = ["--cases", *missing()] if names else []
        output_of(sys.executable, HERE / "record.py", "--out", folder, *selection)
    cases = [folder / name for name in names or []] or sorted(
        description.parent for description in folder.glob("[!.]*/case.json")
    )
    if missing() or not cases:
        raise SystemExit(f"bench-codec: {folder} lacks {', '.join(missing()) or 'recorded cases'}")
    return cases


def case_for_files(cases: list[Path]) -> Path:
    """The first at about 1% changed, like the synthetic pairs, if there is one."""
    return next((case for case in cases if case.name.endswith("-1")), cases[0])


def describe_machine(steps: list[Step]) -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    kernel = f", with the {steps[0].kernel} kernel" if steps else ""
    return (
        f"Measured on {name[1] if name else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, {ram / 2**30:.0f} GiB of RAM{kernel}."
    )


def main() -> None:
    arguments = parse_arguments()
    # Unwinding deletes the synthetic pairs, which take many GB.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cases = recorded_cases(arguments.steps, arguments.cases, record=not arguments.no_record)
    arguments.scratch.mkdir(parents=True, exist_ok=True)

    steps: list[Step] = []
    patch_from: dict[str, Trip] = {}
    for case in cases:
        if "ram" in arguments.parts:
            note(f"{case.name}: in RAM")
            rounds, quick = arguments.rounds, arguments.quick
            steps.append(measure_step(arguments.program, case, rounds=rounds, quick=quick))
        if "zstd" in arguments.parts:
            note(f"{case.name}: zstd --patch-from")
            patch_from[case.name] = measure_patch_from(case, arguments.scratch)

    report = [describe_machine(steps)]
    if steps:
        report += [tables.cases_table(steps), tables.sizes_table(steps, patch_from)]
        report += tables.speed_tables(steps, patch_from) + tables.extras_tables(steps)
    runs = None
    if "files" in arguments.parts:
        case = case_for_files(cases)
        runs = measure_files(arguments.sparrow, case, arguments.shapes, arguments.scratch)
        report.append(tables.files_table(runs))
    if "quantized" in arguments.parts:
        # GPT-2's layers are not named as projections.
        suitable = [case for case in cases if not case.name.startswith("gpt2")]
        report.append(quantized_table(arguments.sparrow, suitable, arguments.scratch))
    print(*report, targets_table(steps, runs), sep="\n\n")


if __name__ == "__main__":
    main()
