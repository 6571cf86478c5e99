"""Checks the simulator against the emulation, case by case."""

import json
import statistics
import tempfile
from pathlib import Path

from experiments import Run
from lab import run as run_command
from page import table
from programs import SPARROW
from setups import Case

TOLERANCE = 0.05


def simulated_step(case: Case, delta_bytes: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        scenario = Path(folder, "case.json")
        scenario.write_text(json.dumps(case.scenario(delta_bytes)))
        plan = json.loads(run_command(SPARROW, "plan", scenario, "--json"))
    return float((plan["ideal"] if case.is_ideal else plan["systems"][0])["step_seconds"])


def describe(case: Case) -> str:
    system, region = case.system, case.regions[-1]
    link = (
        f"{region.mbit_per_second:,.0f} Mbit/s, {region.round_trip_ms} ms"
        if region.mbit_per_second
        else ""
    )
    words = [
        f"{case.work.parameters / 1e9:.1f}B",
        f"{len(case.regions)} regions" * (len(case.regions) > 1),
        "mixed GPUs" * (len(set(region.engines)) > 1),
        link or "ideal",
        "one actor" * (len(case.regions) == len(region.engines) == 1),
        f"`{system.encoding}` on {system.streams}",
        "no relay" * (not system.relays),
        f"`{system.scheduler}`",
    ]
    return ", ".join(filter(None, words))


def kind_of(case: Case) -> str:
    if case.work.sigma:
        return "Long-tailed lengths"
    return "Dense" if case.system.encoding == "dense" else "Deltas, equal lengths"


def agreement(run: Run, cases: list[Case]) -> str:
    steps = {
        case: (simulated_step(case, run(case).delta_bytes), run(case).step_seconds)
        for case in cases
    }
    errors = {case: simulated / emulated - 1 for case, (simulated, emulated) in steps.items()}
    rows = []
    for kind in sorted(set(map(kind_of, cases))):
        sizes = {case: abs(error) for case, error in errors.items() if kind_of(case) == kind}
        worst = max(sizes, key=sizes.__getitem__)
        within = sum(size <= TOLERANCE for size in sizes.values())
        rows.append(
            [
                kind,
                f"{within} of {len(sizes)}",
                f"{statistics.median(sizes.values()):.1%}",
                f"{errors[worst]:+.1%}",
                "{}: {:.1f} s against {:.1f} s".format(describe(worst), *steps[worst]),
            ]
        )
    head = ["Simulated step against emulated", "Within 5%", "Median error", "Worst", "In the case"]
    return table(head, rows)
