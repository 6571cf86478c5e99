"""Runs large jobs and results on eight actors behind thin, long links, and checks from outside."""

import argparse
import collections
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from lab import BUILD, Lab, Shape, wait_for

# Mbit/s to the actor and from it, and the round trip in seconds.
LINKS = [
    (2, 2, 2.5),
    (50, 2, 0.3),
    (2, 10, 0.05),
    (5, 5, 0.1),
    (10, 5, 1.0),
    (20, 10, 0.5),
    (50, 50, 2.5),
    (50, 20, 0.02),
]
HARSHEST = (1, 1, 3.0)
MOST_STARTED_TWICE = 0.02
BATCH_PATIENCE = 1800


def soak(lab, options):
    program, run = BUILD / "tests/c/sized_jobs", lab.folder / "run"
    home = lab.host("home")
    home.start("hub", BUILD / "sparrow", "hub", "--dir", run, "--listen", f"{home.address}:7400")
    wait_for((run / "actor.url").exists, "the hub")
    trainer = home.start(
        "trainer", program, "trainer", f"@{run}/trainer.url", options.seed, options.steps
    )
    count = trainer.report()["jobs"]
    actors = []
    for number, (down, up, round_trip) in enumerate(LINKS + [HARSHEST] * options.harshest):
        host = lab.host(f"host{number}")
        shape = Shape(down * 1e6, round_trip, options.loss, bits_per_second_back=up * 1e6)
        lab.link(home, host, shape)
        name = f"actor{number}"
        actors.append(host.start(name, program, "actor", f"@{run}/actor.url", name))

    def status():
        return json.loads(
            home.run(BUILD / "sparrow", "status", "--json", "--hub", f"@{run}/trainer.url")
        )

    def are_ready():
        for actor in actors:
            actor.check_alive()
        return sum(each["active"] == 0 for each in status()["followers"]) == len(actors)

    wait_for(are_ready, "the actors", every=0.5)
    began = time.monotonic()
    trainer.tell("\n")
    results = [trainer.report(BATCH_PATIENCE) for _ in range(count)]
    seconds, last = time.monotonic() - began, status()
    started = [[each["id"] for each in actor.reports()] for actor in actors]
    starts = collections.Counter(job for each in started for job in each)
    twice = sum(times > 1 for times in starts.values())
    print(f"{count} jobs in {seconds:.0f} s; {twice} started twice")
    print(f"Starts by actor: {[len(each) for each in started]}; leases lost: {last['lost_leases']}")
    assert [each["id"] for each in results] == list(range(count)), "a job was dropped"
    assert all(each["bytes"] == each["asked"] for each in results)
    assert twice < MOST_STARTED_TWICE * count
    assert all(started), "an actor ran nothing"
    assert "suspended" not in (lab.folder / "hub.log").read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(2**16))
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--loss", type=float, default=0, help="the share of packets lost")
    parser.add_argument("--harshest", action="store_true", help="add a link of 1 Mbit/s and 3 s")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="sparrow-soak-"))
    print(f"Seed {options.seed}. A failure leaves its logs in {folder}", flush=True)
    with Lab(folder, options.seed) as lab:
        soak(lab, options)
    shutil.rmtree(folder)
    print("Passed")


if __name__ == "__main__":
    main()
