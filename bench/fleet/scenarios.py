"""Scenarios that compare schedulers: long tails on the 8B run, and random ones."""

import json
import math
import random
import re
from pathlib import Path
from typing import Any

Scenario = dict[str, Any]

LONG_TAILS = Path(__file__).resolve().parents[2] / "examples/scenarios/long-tails-8b.jsonc"
MOST_LAG = 8
MEASURED_JOBS = 10_000


def long_tails(**batch: object) -> Scenario:
    scenario: Scenario = json.loads(re.sub(r"//.*", "", LONG_TAILS.read_text()))
    return with_batch(scenario, **batch)


def with_batch(scenario: Scenario, **changes: object) -> Scenario:
    return scenario | {"batch": scenario["batch"] | changes}


def at_random(seed: int) -> Scenario:
    draw = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    group, median = draw.choice([4, 8, 8, 16]), round(between(300, 3000))
    sigma = draw.choice([0, 0.4, 0.8, 0.8, 1.2])
    preemptions = between(0.25, 2) if draw.random() < 0.3 else 0
    speed, sequence_speed = between(1000, 8000), between(40, 150)
    regions: list[Scenario] = []
    count, fleet_speed = 0, 0.0
    for kind in range(draw.choice([1, 1, 2, 3])):
        pace = between(0.3, 1) if kind else 1
        actors = {
            "count": draw.randint(1 if kind else 2, 8),
            "tokens_per_second": speed * pace,
            "sequence_tokens_per_second": sequence_speed * math.sqrt(pace),
            # vLLM runs 256 sequences on a small card, and 1,024 on a large one.
            "capacity": draw.choice([32, 128, 256, 256, 1024]) // group,
            "pause_seconds": between(0.2, 2),
            "preemptions_per_hour": preemptions,
        }
        link = {"mbit_per_second": between(100, 1000), "round_trip_ms": between(10, 200)}
        regions.append(link | {"cdn_mbit_per_second": 2000, "actors": [actors]})
        count += int(actors["count"])
        slots = actors["sequence_tokens_per_second"] * actors["capacity"] * group
        fleet_speed += actors["count"] * min(actors["tokens_per_second"], slots)
    prompts = min(256, round(count * between(2, 32)))
    seconds = prompts * group * median * math.exp(sigma**2 / 2) / fleet_speed
    return {
        "format": 1,
        "seed": seed,
        "steps": max(72, MEASURED_JOBS // prompts),
        "model": {"parameters": between(1e9, 8e9), "share_changed": 0.01},
        "trainer": {"train_seconds": max(2, seconds * between(0.1, 1.5))},
        "batch": {
            "prompts": prompts,
            "group": group,
            "median_tokens": median,
            "sigma": sigma,
            "max_tokens": round(median * between(2, 8)),
            "max_lag": draw.choice([0, 1, 1, 2, 2, 3, 4, 5, 6, 7, MOST_LAG]),
            "in_flight": draw.random() < 0.5,
        },
        "regions": regions,
    }
