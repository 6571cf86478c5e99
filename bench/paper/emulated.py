"""The paper's evaluation in miniature, on real processes in the WAN lab. Prints Markdown tables."""

import argparse
import sys
from functools import cache

from agreement import agreement
from campaign import Campaign
from experiments import EXPERIMENTS, ablation_gaps, cases_of
from lab import BUILD, LabError
from page import IMAGES, write_page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--at-once", type=int, default=10, help="cases; each takes up to 1 GB")
    parser.add_argument("--reuse", action="store_true", help="keep the cases of an earlier run")
    parser.add_argument("--write", action="store_true", help="update the docs' tables and plot")
    arguments = parser.parse_args()
    if arguments.at_once < 1:
        parser.error("--at-once must be at least 1")

    parts = {name: EXPERIMENTS[name] for name in arguments.parts}
    cases = list(dict.fromkeys(case for part in parts.values() for case in cases_of(part)))
    campaign = Campaign(BUILD / "paper-events")
    due = [case for case in cases if not (arguments.reuse and campaign.path(case).exists())]
    campaign.run(due, arguments.at_once)

    run = cache(campaign.outcome)
    tables = {name: part(run) for name, part in parts.items()}
    tables["agreement"] = agreement(run, cases)
    for name, text in tables.items():
        print(f"Emulated {name}\n\n{text}\n")
    if not arguments.write:
        return
    tables.pop("targets", None)  # The page has figures, and no verdicts.
    if parts.keys() != EXPERIMENTS.keys():
        del tables["agreement"]
    write_page("emulated", tables)
    if "ablations" in parts:
        from emulated_plot import draw_ablations

        draw_ablations(ablation_gaps(run), IMAGES / "paper-ablations.png")


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
