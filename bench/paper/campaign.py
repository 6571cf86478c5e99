"""Emulates many cases, several at a time, and keeps each one's events in a file."""

import hashlib
import json
import math
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emulation import MEMORY_FOLDER, WINDOW_BYTES, Scale, Weights, emulate, write_weights
from lab import PATIENCE, check_machine
from outcome import Outcome, summarise
from setups import Case

# A wave's cases start over about one step, so that their codecs do not all run at once.
SPREAD_SECONDS = 7.5
ROUGH_SHARE = {"adaptive": 0.004, "varint": 0.016, "dense": 0.67}

Failures = dict[Case, BaseException]


class Campaign:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def path(self, case: Case) -> Path:
        return self._folder / f"{hashlib.sha256(repr(case).encode()).hexdigest()[:16]}.json"

    def outcome(self, case: Case) -> Outcome:
        return summarise(json.loads(self.path(case).read_text()), case.work.prompts)

    def run(self, cases: list[Case], at_once: int) -> None:
        """A case that fails is tried once more, since a busy machine can be the cause."""
        if cases:
            check_machine()
        failures = self._run_all(cases, at_once)
        for case, failure in failures.items():
            print(f"to be tried again: {case}\n{failure!r}", file=sys.stderr)
        if again := self._run_all(list(failures), at_once).values():
            raise min(again, key=lambda failure: isinstance(failure, threading.BrokenBarrierError))

    def _run_all(self, cases: list[Case], at_once: int) -> Failures:
        dense = [case for case in cases if case.system.encoding == "dense"]
        sparse = [case for case in cases if case not in dense]
        # Dense cases are too busy to run beside the others.
        waves = _waves(sparse, at_once) + _waves(dense, at_once)
        failures: Failures = {}
        for number, wave in enumerate(waves, start=1):
            print(f"emulating {len(wave)} cases: wave {number} of {len(waves)}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder:
                failures |= self._run_wave(wave, Path(folder))
        return failures

    def _run_wave(self, wave: list[Case], folder: Path) -> Failures:
        weights: dict[object, Weights] = {}
        for case in wave:
            if (key := (case.work, Scale.fitting(case))) not in weights:
                weights[key] = write_weights(folder / str(len(weights)), *key)
        # Starting up takes far more CPU than running, so none runs until all have started.
        all_started = threading.Barrier(len(wave), timeout=PATIENCE)

        def run_case(place: int, case: Case) -> None:
            def when_ready() -> None:
                all_started.wait()
                time.sleep(SPREAD_SECONDS * place / len(wave))

            scale = Scale.fitting(case)
            record = emulate(case, weights[case.work, scale], scale, when_ready)
            self.path(case).write_text(json.dumps({"case": repr(case), **record}))

        with ThreadPoolExecutor(len(wave)) as pool:
            runs = {case: pool.submit(run_case, place, case) for place, case in enumerate(wave)}
        return {case: failure for case, run in runs.items() if (failure := run.exception())}


def _rough_seconds(case: Case) -> float:
    """How long it runs, so that a wave's cases end at about the same time."""
    work, system, region = case.work, case.system, case.regions[-1]
    speeds = [engine.tokens_per_second for each in case.regions for engine in each.engines]
    rollout = work.prompts * work.group * work.median_tokens / len(speeds) / min(speeds)
    if region.mbit_per_second is None:
        return case.batches * rollout
    size = work.model_bytes * ROUGH_SHARE[system.encoding]
    size *= 1 if system.relays else len(region.engines)
    windows = size / WINDOW_BYTES / system.streams
    transfer = max(size * 8e-6 / region.mbit_per_second, windows * region.round_trip_ms / 1000)
    return case.batches * max(rollout + transfer / 2, transfer)


def _waves(cases: list[Case], at_once: int) -> list[list[Case]]:
    cases, count = sorted(cases, key=_rough_seconds), math.ceil(len(cases) / at_once)
    return [cases[len(cases) * n // count : len(cases) * (n + 1) // count] for n in range(count)]
