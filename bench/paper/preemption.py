"""The 8B run on 100 Mbit/s in miniature, with real kills, beside an ideal that has the same kills.

Each actor lives two hours. The oldest is always the next to go, so every kill takes the relay.
"""

import argparse
import json
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from emulation import MEMORY_FOLDER, PATIENCE, Emulation, Scale, Weights, write_weights
from lab import Host, Lab, LabError
from programs import SPARROW
from setups import WARM_UP_BATCHES, Case, Engine, read_setup

LIFE_SECONDS = 7200
REPLACE_SECONDS = 120
# To write a snapshot and to hash it, on two threads, as in `sparrow plan`.
JOIN_SECONDS_A_BYTE = (1.45 + 0.35) / 1e9


@dataclass(frozen=True)
class Result:
    step_seconds: float
    kills: int
    join_bytes: int


class Preempted(Emulation):
    def _routing(self, host: Host, place: int) -> dict[str, str]:
        return {"region": "auto"}

    def _replace(self, number: int, engine: Engine) -> None:
        seconds = 0 if self._case.is_ideal else JOIN_SECONDS_A_BYTE * self._case.work.model_bytes
        self._start_actor(self._regions[0], engine, seconds, region="auto")

    def run_with_kills(self, all_started: threading.Barrier, most: int) -> Result:
        """Kills and replacements come as the trainer takes a batch, so all runs have the same."""
        _, trainer = self._start()
        work = self._case.work
        engines = [engine for region in self._case.regions for engine in region.engines]
        speed = sum(engine.tokens_per_second for engine in engines)
        step_seconds = work.prompts * work.group * work.median_tokens / speed
        kill_every = round(LIFE_SECONDS / len(engines) / step_seconds)
        away_for = round(REPLACE_SECONDS / step_seconds)
        before, kills, taken_at = self._join_bytes(), 0, []
        all_started.wait()
        trainer.tell("start\n")
        while len(taken_at) < self._case.batches:
            event = trainer.report(PATIENCE / self._scale.speedup)
            if event["event"] != "batch":
                continue
            taken_at.append(event["at"])
            place = (len(taken_at) - WARM_UP_BATCHES) % kill_every
            if len(taken_at) > WARM_UP_BATCHES and place == 1 and kills < most:
                self._actors[kills].kill()
                kills += 1
            elif len(self._actors) < len(engines) + kills and place == 1 + away_for:
                self._replace(kills - 1, engines[0])
        for actor in self._actors[kills:]:
            actor.check_alive()
            if not any(event["event"] == "job" for event in actor.reports()):
                raise actor.failure("ran no job")
        seconds = taken_at[-1] - taken_at[WARM_UP_BATCHES - 1]
        return Result(seconds / self._case.steps, kills, self._join_bytes() - before)

    def _join_bytes(self) -> int:
        status = self._home.run(SPARROW, "status", "--json", "--hub", f"@{self._run}/actor.url")
        return int(json.loads(status)["sent_bytes"]["joins"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-preemption ARGS=", description=__doc__)
    parser.add_argument("--kills", type=int, default=4, help="each takes under three minutes")
    kills = parser.parse_args().kills
    case = replace(read_setup("8b").at(100), steps=20 * kills)
    scale, all_started = Scale.fitting(case), threading.Barrier(2, timeout=PATIENCE)

    def emulate(case: Case, weights: Weights) -> Result:
        with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder, Lab(Path(folder)) as lab:
            return Preempted(lab, case, weights, scale).run_with_kills(all_started, kills)

    with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder, ThreadPoolExecutor(2) as pool:
        weights = write_weights(Path(folder, "weights"), case.work, scale)
        ideal, real = pool.map(emulate, (case.ideal(), case), (weights, weights))
    print(
        f"Emulated, over {case.steps} steps with {real.kills} kills: a step takes "
        f"{real.step_seconds:.1f} s against the ideal's {ideal.step_seconds:.1f}, a gap of "
        f"{1 - ideal.step_seconds / real.step_seconds:.1%}.\n"
        f"The hub sent {real.join_bytes * scale.shrink / real.kills / 1e6:.0f} MB for each join."
    )


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
