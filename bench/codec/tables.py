"""The measurements as Markdown."""

import textwrap
from collections.abc import Callable, Sequence

from files import FileRuns
from steps import SPARROW, TWO_THREADS, Extras, Step, Trip

MIB = 2**20


def section(title: str, method: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"### {title}", "", textwrap.fill(method, 100), "", *lines])


def by_case(title: str, method: str, steps: list[Step], cells: list[dict[str, str]]) -> str:
    """A column for each case, and a row for each key of its cells."""
    rows = [[label, *(column[label] for column in cells)] for label in cells[0]]
    return section(title, method, ["", *(step.name for step in steps)], rows)


def cases_table(steps: list[Step]) -> str:
    rows = [
        [step.name, step.model, f"{step.raw_size / 1e6:.0f} MB", f"{step.share:.2%}"]
        for step in steps
    ]
    method = "Each case is two consecutive BF16 checkpoints of a GRPO run."
    return section("Cases", method, ["Case", "Model", "Weights", "Changed"], rows)


def sizes_table(steps: list[Step], patch_from: dict[str, Trip]) -> str:
    def column(step: Step) -> dict[str, str]:
        sizes: dict[str, float] = {name: trip.size for name, trip in step.trips.items()}
        del sizes[TWO_THREADS]
        if patch_from:
            sizes["`zstd --patch-from`"] = patch_from[step.name].size
        sizes["Entropy given the exponent"] = step.entropy_bits / 8
        cells = {name: f"{step.bits_a_change(size):.2f}" for name, size in sizes.items()}
        size = step.trips[SPARROW].size
        return cells | {"Sparrow's delta": f"{size / 1e6:.2f} MB (1/{step.raw_size / size:.0f})"}

    method = (
        "Bits a changed element, with all headers and digests. Each peer carries Sparrow's header "
        "and trailer. The entropy is the empirical entropy of the difference of the two bit "
        "patterns, zero included, given the base's exponent, pooled over the model."
    )
    return by_case("Size", method, steps, [column(step) for step in steps])


def speed_table(
    title: str,
    method: str,
    steps: list[Step],
    patch_from: dict[str, Trip],
    seconds_of: Callable[[Trip], float],
) -> str:
    def column(step: Step) -> dict[str, str]:
        times = {"`memcmp`": step.memcmp_seconds}
        times["`memcmp`, two threads"] = step.two_thread_memcmp_seconds
        times |= {name: seconds_of(trip) for name, trip in step.trips.items()}
        if patch_from:
            times["`zstd --patch-from`, on files"] = seconds_of(patch_from[step.name])
        return {
            name: f"{step.gb_per_second(seconds):.2f} ({step.memcmp_seconds / seconds:.2f})"
            for name, seconds in times.items()
        }

    return by_case(title, method, steps, [column(step) for step in steps])


def speed_tables(steps: list[Step], patch_from: dict[str, Trip]) -> list[str]:
    encode = (
        "GB of model a second and, in brackets, the ratio to `memcmp` of two equal copies. From "
        f"RAM, on one thread unless said, digest included; the best of {steps[0].rounds} "
        "interleaved rounds."
    )
    apply = (
        "As above, in place. Sparrow also checks its input and keeps an undo journal; "
        "the peers do neither."
    )
    return [
        speed_table("Encode", encode, steps, patch_from, lambda trip: trip.encode_seconds),
        speed_table("Decode and apply", apply, steps, patch_from, lambda trip: trip.apply_seconds),
    ]


def patch_cells(extras: Extras) -> dict[str, str]:
    return {
        "Build the staged patch": f"{extras.patch_build_seconds * 1e3:.2f}",
        "The same from drafts": f"{extras.patch_finish_seconds * 1e3:.2f}",
        "Write it into weights": f"{extras.patch_write_seconds * 1e3:.2f}",
        "int32 + value scatter": f"{extras.scatter_seconds * 1e3:.2f}",
    }


def dense_cells(step: Step, extras: Extras) -> dict[str, str]:
    return {
        "Anchor": f"{extras.anchor.size / step.raw_size:.2%}",
        "Anchor, encode": f"{step.gb_per_second(extras.anchor.encode_seconds):.2f} GB/s",
        "Anchor, decode": f"{step.gb_per_second(extras.anchor.apply_seconds):.2f} GB/s",
        "Delta to random bits": f"{extras.random_bits_size / step.raw_size:.2%}",
        "Delta to a freshly initialised model": f"{extras.fresh_model_size / step.raw_size:.2%}",
    }


def extras_tables(steps: list[Step]) -> list[str]:
    patches = [patch_cells(step.extras) for step in steps if step.extras]
    dense = [dense_cells(step, step.extras) for step in steps if step.extras]
    if not patches:
        return []
    patch_method = (
        "Milliseconds on one thread. An engine waits only for the write, which is a scatter of "
        "int32 indices and values too, or a copy where a tensor goes whole."
    )
    dense_method = (
        "Sizes as a share of the raw weights, and speeds on one thread. An anchor is decoded into "
        "new memory. The fresh model's weights are about normal, with a deviation of 0.02."
    )
    return [
        by_case("Staged patch", patch_method, steps, patches),
        by_case("Anchors and unrelated weights", dense_method, steps, dense),
    ]


def files_table(runs: FileRuns) -> str:
    rows = [
        [
            run.name,
            f"{run.raw_size / 1e9:.2f} GB",
            f"{run.share:.2%}",
            f"{run.delta_size / 1e6:.1f} MB",
            f"`{command}`",
            f"{cost.seconds:.2f}",
            f"{run.per_gb(cost.seconds):.2f}",
            f"{run.per_gb(cost.cpu_seconds):.2f}",
            f"{cost.peak_bytes / MIB:.0f} MiB",
        ]
        for command in ("diff", "apply")
        for run in runs.measured
        for cost in [run.diff if command == "diff" else run.apply]
    ]
    method = (
        "One run each, with the default threads, after the inputs were read once. `apply` syncs "
        "its output, so its time includes the disk's. Files are read and not mapped, so peak RSS "
        "bounds the heap in use. The Qwen3-shaped pairs are rounded from tiled fp32 masters."
    )
    header = ["Pair", "Weights", "Changed", "Delta", "Command", "s", "s/GB", "CPU s/GB", "Peak RSS"]
    return section("Files", " ".join([method, *runs.skipped]), header, rows)
