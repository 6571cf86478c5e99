"""The 8B run in miniature on eight hosts that share no LAN, with and without a bucket.

home --100 Mbit/s-- the store's site --500 Mbit/s each-- actors
"""

import argparse
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from emulation import MEMORY_FOLDER, PATIENCE, Scale, Weights, write_weights
from lab import Host, Lab, LabError, Process
from preemption import Preempted, Result
from programs import BUCKET_FLAGS, start_store
from setups import Case, Engine, Region, read_setup

UPLINK = Region((), mbit_per_second=100, round_trip_ms=15)
ACTOR_MBIT, ACTOR_ROUND_TRIP_MS = 500, 15
STEPS_A_KILL = 20
# This makes a cumulative delta about 11% of an anchor, as after 500 real steps.
DRIFT = 45
# The uplink is this much faster until version 0 is in the bucket.
HEAD_START = 100


class Lone(Preempted):
    def __init__(self, lab: Lab, case: Case, weights: Weights, scale: Scale, bucket: bool) -> None:
        super().__init__(lab, case, weights, scale)
        self._site, self._uplink_shape = lab.host("site"), scale.shape(UPLINK)
        self._uplink = lab.link(self._home, self._site, self._uplink_shape)
        self._uplink.set_rate(scale.shape(replace(UPLINK, mbit_per_second=HEAD_START * 100)))
        if bucket:
            self._hub_flags += BUCKET_FLAGS
            self._hub_environment = start_store(self._site)

    def _routing(self, host: Host, place: int) -> dict[str, str]:
        return {}

    def _link_region(self, region: Region, host: Host) -> None:
        self._uplink.lead_on(self._lab.link(self._site, host, self._scale.shape(region)))

    def _start(self) -> tuple[Process, Process]:
        started = super()._start()
        self._uplink.set_rate(self._uplink_shape)
        return started

    def _replace(self, number: int, engine: Engine) -> None:
        self._start_actor(self._regions[number % len(self._regions)], engine)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-lone ARGS=", description=__doc__)
    parser.add_argument("--kills", type=int, default=0, help="each takes under three minutes")
    kills = parser.parse_args().kills
    setup = read_setup("8b")
    hosts = tuple(
        Region((each,), ACTOR_MBIT, ACTOR_ROUND_TRIP_MS) for each in setup.regions[0].engines
    )
    case = replace(setup, regions=hosts, steps=STEPS_A_KILL * max(kills, 1))
    # With no bucket, a replacement would not have joined by the next kill.
    systems = ["ideal", "bucket"] + ["hub only"] * (kills == 0)
    scale, all_started = Scale.fitting(case), threading.Barrier(len(systems), timeout=PATIENCE)

    def emulate(system: str, weights: Weights) -> Result:
        with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder, Lab(Path(folder)) as lab:
            try:
                if system == "ideal":
                    run = Preempted(lab, case.ideal(), weights, scale)
                else:
                    run = Lone(lab, case, weights, scale, system == "bucket")
                result = run.run_with_kills(all_started, kills)
            except BaseException:
                all_started.abort()
                raise
            for line in (lab.folder / "hub.log").read_text().splitlines():
                if system == "bucket" and ("cumulative" in line or "for now" in line):
                    print(line, file=sys.stderr)
            return result

    with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder, ThreadPoolExecutor(3) as pool:
        weights = write_weights(Path(folder, "weights"), case.work, scale, DRIFT * (kills > 0))
        runs = [pool.submit(emulate, system, weights) for system in systems]
        for run in runs:
            if isinstance(error := run.exception(), LabError):
                raise error
    ideal = runs[0].result()
    print(f"Emulated, over {case.steps} steps with {ideal.kills} kills\n")
    print("| System | Step | Gap to ideal |\n|---|---|---|")
    for system, run in zip(systems, runs, strict=True):
        seconds = run.result().step_seconds
        print(f"| {system} | {seconds:.1f} s | {1 - ideal.step_seconds / seconds:.1%} |")


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
