"""The paper's evaluation at full size, simulated by `sparrow plan`. Prints Markdown tables."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from page import IMAGES, table, verdict, write_page
from simulated_rows import Figures, Row, all_rows
from simulated_runs import ROOT, Json, Planner, at_rate, load, papers_system

LARGE_DIFFERENCE = 0.2
THEIRS = "The paper's configuration"
Cells = Sequence[str]

# Lengths with the same mean, and an engine that is slower for each of a few sequences.
SPREAD = {
    "batch": {"median_tokens": 1100, "sigma": 0.8, "max_tokens": 4096},
    "actors": {"sequence_tokens_per_second": 80},
}
VARIATIONS: dict[str, Json] = {
    "As above": {},
    "Round trip of 150 ms": {"round_trip_ms": 150},
    "Cubic, with 0.1% loss": {"tcp": "cubic", "loss": 0.001},
    "A pause of 0.1 s": {"actors": {"pause_seconds": 0.1}},
    "A pause of 4 s": {"actors": {"pause_seconds": 4}},
    "No lag": {"batch": {"max_lag": 0}},
    "Uneven lengths": SPREAD,
    "Each actor preempted every 2 hours": {"actors": {"preemptions_per_hour": 0.5}},
}


class Check(NamedTuple):
    """The page gets only the figures. The terminal also gets the target and the verdict."""

    what: str
    ours: str
    theirs: str
    target: str
    is_met: bool

    @property
    def figures(self) -> Cells:
        return self.what, self.ours, self.theirs


def show(style: str, figures: Figures) -> str:
    ends = (min(figures), max(figures)) if figures else ()
    texts = [re.sub(r"^-(?=0\.0+%)", "+" if "+" in style else "", style.format(e)) for e in ends]
    return " to ".join(dict.fromkeys(texts))


def is_far(row: Row) -> bool:
    return bool(row.published) and abs(row.difference) > LARGE_DIFFERENCE


def result_cells(row: Row) -> Cells:
    difference = f"{row.difference:+.0%}" if row.published else ""
    if row.published and row.difference == 0:
        difference = "within"
    elif is_far(row):
        difference += f" ({row.note or '**unexplained**'})"
    published, simulated = show(row.style, row.published), show(row.style, row.simulated)
    return row.what, published, simulated, difference, show(row.style, row.sparrow)


def percent(share: float) -> str:
    return show("{:.2%}", (share,))


def least(system: Json) -> str:
    rate = system["least_mbit_per_second"]
    return f"{rate:,.0f} Mbit/s" if rate else "none"


def bandwidth_checks(planner: Planner) -> Iterator[Check]:
    for rate, most in ((1000, 0.01), (500, 0.01), (100, 0.02)):
        run = planner.compare(at_rate(rate))
        ours, theirs = run["sparrow"]["gap"], run["paper"]["gap"]
        what = f"Gap to ideal, 8B, {rate:,} Mbit/s"
        yield Check(what, percent(ours), percent(theirs), f"under {most:.0%}", ours < most)

    scenario = load("8b")
    run = planner.compare(scenario, small=papers_system(scenario, delta_bytes=202e6))
    ours = run["sparrow"]
    for what, theirs in (
        ("Bandwidth for a 2% gap", run["paper"]),
        ("The same, if the paper's delta is its published 202 MB", run["small"]),
    ):
        share = ours["least_mbit_per_second"] / theirs["least_mbit_per_second"]
        yield Check(what, f"{least(ours)} ({share:.2f}x)", least(theirs), "a third", share <= 1 / 3)


def regions_check(planner: Planner) -> Check:
    one, four = (planner.compare(load(name)) for name in ("4b", "four-regions"))
    ours, theirs = (
        1 - four[n]["tokens_per_second"] / one[n]["tokens_per_second"] for n in ("sparrow", "paper")
    )
    what = "Lost from one region to four, 4B"
    return Check(what, percent(ours), percent(theirs), "under 3%", ours < 0.03)


def targets_table(checks: list[Check]) -> str:
    rows = [(*check.figures, check.target, verdict(check.is_met)) for check in checks]
    return table(("", "Sparrow", THEIRS, "Target", ""), rows)


def variation_cells(planner: Planner) -> Iterator[Cells]:
    for what, changes in VARIATIONS.items():
        fast, slow = (planner.compare(at_rate(rate, **changes)) for rate in (750, 100))
        gaps = [
            " / ".join(show("{:.1%}", (run[name]["gap"],)) for name in ("sparrow", "paper"))
            for run in (fast, slow)
        ]
        rates = f"{least(fast['sparrow'])} / {least(fast['paper'])}"
        yield what, f"{fast['ideal']['step_seconds']:.1f} s", *gaps, rates


def make_tables(planner: Planner, bandwidth: list[Check], rows: list[Row]) -> dict[str, str]:
    return {
        "bandwidth": table(("", "Sparrow", THEIRS), (check.figures for check in bandwidth)),
        "variations": table(
            ("", "Ideal step", "Gap, 750 Mbit/s", "Gap, 100 Mbit/s", "Link for a 2% gap"),
            variation_cells(planner),
        ),
        "results": table(
            ("", "The paper's figure", "Simulated", "Difference", "Sparrow, simulated"),
            map(result_cells, rows),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparrow", type=Path, default=ROOT / "build" / "sparrow")
    parser.add_argument("--write", action="store_true", help="update the docs' tables and plots")
    arguments = parser.parse_args()
    planner = Planner(arguments.sparrow.resolve())
    rows = all_rows(planner)
    bandwidth = list(bandwidth_checks(planner))
    tables = make_tables(planner, bandwidth, rows)
    targets = targets_table([*bandwidth, regions_check(planner)])
    for name, text in (tables | {"targets": targets}).items():
        print(f"Simulated {name}\n\n{text}\n")
    if arguments.write:
        from simulated_plots import draw_bandwidth, draw_timeline

        draw_bandwidth(planner, IMAGES / "paper-bandwidth.png")
        draw_timeline(planner, IMAGES / "paper-timeline.png")
        write_page("simulated", tables)
    if unexplained := [row.what for row in rows if is_far(row) and not row.note]:
        sys.exit(f"Over {LARGE_DIFFERENCE:.0%} from the paper, with no explanation: {unexplained}")


if __name__ == "__main__":
    main()
