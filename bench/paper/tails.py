"""Three runs with long tails in miniature, under the default scheduler and under a baseline."""

import json
import statistics
import sys
from dataclasses import replace

from campaign import Campaign
from lab import BUILD, LabError
from page import table
from setups import Case, Engine, System, read_setup
from simulated_runs import Planner

STEPS = 60
NEAR = read_setup("8b")
WORK = replace(NEAR.work, median_tokens=1100, sigma=0.8, max_tokens=4096)
ALIKE = (Engine(2048, 32, 80),) * 8
MIXED = (Engine(2800, 32, 100),) * 4 + (Engine(1300, 32, 60),) * 4


def case_of(engines: tuple[Engine, ...], max_lag: int, *, in_flight: bool) -> Case:
    work = replace(WORK, max_lag=max_lag, in_flight=in_flight)
    return Case(work, (replace(NEAR.regions[0], engines=engines),), steps=STEPS)


# Each with the baseline that does best in simulation.
CASES = {
    "Lag 2, draining": (case_of(ALIKE, 2, in_flight=False), "paper"),
    "Lag 2, in flight": (case_of(ALIKE, 2, in_flight=True), "even"),
    "Lag 3, in flight, mixed GPUs": (case_of(MIXED, 3, in_flight=True), "paper"),
}


def shares(campaign: Campaign, case: Case) -> str:
    events = json.loads(campaign.path(case).read_text())["events"]
    taken_at = [each["at"] for each in events if each["event"] == "batch"]
    cycle = case.work.max_lag + 1
    # The last batches have no versions after them to wait for.
    first, last = 2 * cycle, (len(taken_at) // cycle - 1) * cycle
    jobs = [e["tokens"] for e in events if e["event"] == "job" and first <= e["batch"] < last]
    tokens = statistics.mean(jobs) * case.work.prompts * (last - first)
    speed = sum(engine.tokens_per_second for engine in case.regions[0].engines)
    emulated = tokens / (taken_at[last - 1] - taken_at[first - 1]) / speed
    scenario = case.scenario(campaign.outcome(case).delta_bytes) | {"steps": last - first}
    simulated = Planner(BUILD / "sparrow").run(scenario, case=scenario["systems"][0])["case"]
    return f"{emulated:.1%} ({simulated['capacity_share']:.1%})"


def main() -> None:
    pairs = {
        name: (case, case.using(System(scheduler=baseline)))
        for name, (case, baseline) in CASES.items()
    }
    campaign = Campaign(BUILD / "paper-events")
    campaign.run([case for pair in pairs.values() for case in pair], at_once=2 * len(pairs))
    rows = [
        [name, shares(campaign, ours), f"`{theirs.system.scheduler}`: {shares(campaign, theirs)}"]
        for name, (ours, theirs) in pairs.items()
    ]
    print(table(["Capacity in use, emulated (simulated)", "default", "Baseline"], rows))


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
