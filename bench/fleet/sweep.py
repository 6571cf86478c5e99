"""Compares the schedulers in simulation. See docs/benchmarks/tails.md."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from scenarios import MOST_LAG, Scenario, at_random, long_tails, with_batch

BASELINES = ("paper", "paper-code", "even")
# The default was tuned on seeds below 1,300.
FIRST_SEED = 2000
REPEATS = 4
TIE = 0.01


class Standing(NamedTuple):
    scenario: Scenario
    is_gradual: bool
    against_best: float
    with_more_lag: float | None


def shares(
    program: str, scenario: Scenario, schedulers: Sequence[str], *, is_gradual: bool = False
) -> list[float]:
    systems = [{"name": each, "scheduler": each} for each in schedulers]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(scenario | {"systems": systems}, file)
        file.flush()
        line = [program, file.name, *["gradual"] * is_gradual]
        return [float(each) for each in subprocess.check_output(line).split()]


def show_long_tails(program: str) -> None:
    print("| Lag | default | paper | paper-code | even |\n|---|---|---|---|---|")
    ways = {"draining": False, "in flight": True}
    cases = {
        f"{lag}, {way}": long_tails(max_lag=lag, in_flight=in_flight)
        for lag in (1, 2, 4, 8)
        for way, in_flight in ways.items()
    }
    cases["2, draining, equal lengths"] = long_tails(max_lag=2, sigma=0, median_tokens=1440)
    for way, in_flight in ways.items():
        name = f"2 on average and 3 at most, {way}"
        cases[name] = long_tails(max_lag=3, mean_lag=2, in_flight=in_flight)
    for name, scenario in cases.items():
        found = shares(program, scenario, ("default", *BASELINES))
        print(f"| {name} |", " | ".join(f"{each:.1%}" for each in found), "|", flush=True)


def judge(program: str, seed: int) -> Standing:
    scenario, is_gradual = at_random(seed), seed % 4 == 0

    def means(changed: Scenario, schedulers: Sequence[str], runs: int) -> list[float]:
        reseeded = (changed | {"seed": seed + 10**6 * run} for run in range(runs))
        found = [shares(program, each, schedulers, is_gradual=is_gradual) for each in reseeded]
        return [statistics.mean(column) for column in zip(*found, strict=True)]

    def against_best(runs: int) -> float:
        ours, *theirs = means(scenario, ("default", *BASELINES), runs)
        return ours / max(theirs)

    def with_more_lag(runs: int) -> float:
        later = with_batch(scenario, max_lag=scenario["batch"]["max_lag"] + 1)
        return means(later, ["default"], runs)[0] / means(scenario, ["default"], runs)[0]

    def confirmed(ratio: Callable[[int], float]) -> float:
        """One run can lose by chance, so a loss is measured again over several."""
        once = ratio(1)
        return once if once >= 1 - TIE else ratio(REPEATS)

    has_more = scenario["batch"]["max_lag"] < MOST_LAG
    return Standing(
        scenario,
        is_gradual,
        confirmed(against_best),
        confirmed(with_more_lag) if has_more else None,
    )


def row(name: str, ratios: Sequence[float]) -> str:
    ahead, behind = sum(r > 1 + TIE for r in ratios), sum(r < 1 - TIE for r in ratios)
    counts = [
        len(ratios),
        ahead,
        len(ratios) - ahead - behind,
        behind,
        sum(r < 0.95 for r in ratios),
    ]
    changes = [statistics.mean(ratios), min(ratios), max(ratios)]
    return f"| {name} | {' | '.join([*map(str, counts), *(f'{r - 1:+.1%}' for r in changes)])} |"


def show_sweep(program: str, count: int) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        seeds = range(FIRST_SEED, FIRST_SEED + count)
        found = list(pool.map(lambda seed: judge(program, seed), seeds))
    kinds: dict[str, Callable[[Standing], bool]] = {
        "All": lambda _: True,
        "Draining": lambda each: not each.scenario["batch"]["in_flight"],
        "In flight": lambda each: each.scenario["batch"]["in_flight"],
        "Mixed fleets": lambda each: len(each.scenario["regions"]) > 1,
        "Preemption": lambda each: each.scenario["regions"][0]["actors"][0]["preemptions_per_hour"],
        "Engines that fill gradually": lambda each: each.is_gradual,
    }
    print("\n| Scenarios | Count | Ahead | Within 1% | Behind | By over 5% | Mean | Worst | Best |")
    print("|---" * 9 + "|")
    for name, belongs in kinds.items():
        if ratios := [each.against_best for each in found if belongs(each)]:
            print(row(name, ratios))
    more_lag = [each.with_more_lag for each in found if each.with_more_lag is not None]
    print(row("One more version of lag, against the default itself", more_lag))
    worst = sorted(found, key=lambda each: each.against_best)[:8]
    print(
        "\nThe worst seeds:", *(f"{e.scenario['seed']} ({e.against_best - 1:+.1%})" for e in worst)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench_shares")
    parser.add_argument("--scenarios", type=int, default=300)
    arguments = parser.parse_args()
    show_long_tails(arguments.program)
    show_sweep(arguments.program, arguments.scenarios)


if __name__ == "__main__":
    main()
