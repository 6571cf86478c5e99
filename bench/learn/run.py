"""Shows that a real model learns through Sparrow, and how much of it changes on the way.

Each case's result is kept in the output folder, and a case that has one is not run again.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lab import PRECISION, ROOT, Lab, open_lab

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 3e-6
LEARNING_STEPS, SCORE_EVERY = 60, 10
SHARE_STEPS = 8
EXACT_STEPS = 4
HONEST_STEPS, HONEST_ACTORS = 10, 3
JOIN_STEPS = 200

Result = dict[str, Any]


def learn(lab: Lab, **flags: Any) -> Result:  # noqa: ANN401
    import held_out

    log = lab.train(actors=2, model=SMOLLM2, lr=RATE, steps=LEARNING_STEPS, batch_size=8, **flags)
    versions = range(0, LEARNING_STEPS + 1, SCORE_EVERY)
    return {"log": log, "held_out": [held_out.score(lab, version) for version in versions]}


def quantized(lab: Lab, **flags: Any) -> Result:  # noqa: ANN401
    import held_out

    log = lab.train(actors=1, model=SMOLLM2, lr=RATE, steps=LEARNING_STEPS, batch_size=8, **flags)
    return flags | {
        "log": log,
        "status": lab.status(),
        "served": [held_out.score(lab, version) for version in (0, LEARNING_STEPS)],
        "trained": held_out.score_checkpoint(lab, LEARNING_STEPS),
    }


def exact(encoding: str, lab: Lab) -> Result:
    """With no lag, which version samples a prompt does not depend on timing."""
    flags = {"model": SMOLLM2, "lr": RATE, "steps": EXACT_STEPS, "encoding": encoding}
    return flags | {"log": lab.train(actors=1, max_lag=0, **flags)}


def share(lab: Lab, **changes: object) -> Result:
    flags = {"model": SMOLLM2, "algorithm": "grpo", "lr": RATE, "steps": SHARE_STEPS} | changes
    return flags | {"log": lab.train(actors=1, **flags)}


def honest(lab: Lab, **changes: object) -> Result:
    flags = {"model": SMOLLM2, "lr": RATE, "steps": HONEST_STEPS, "batch_size": 8} | changes
    return flags | {"log": lab.train(actors=HONEST_ACTORS, **flags), "status": lab.status()}


def join(lab: Lab) -> Result:
    lab.train(actors=1, model=SMOLLM2, lr=RATE, steps=JOIN_STEPS)
    anchor = min((lab.folder / "hub/versions").glob("*.anchor"))
    result: Result = {"steps": JOIN_STEPS, "anchor_bytes": anchor.stat().st_size}
    for name, flags in {"base": [], "anchor": ["--no-base"]}.items():
        before = lab.status()["sent_bytes"]["joins"]
        received = lab.join(name, *flags)["received_bytes"]
        result[name] = received | {"hub": lab.status()["sent_bytes"]["joins"] - before}
    return result


def pause(lab: Lab) -> Result:
    import pauses

    return pauses.measure(lab, SMOLLM2, RATE)


OTHER_MODELS: dict[str, dict[str, object]] = {
    "gpt2": {"model": "distilbert/distilgpt2"},
    # Computed in bf16, this model's logprobs are far from its own in fp32, which the actors use.
    "pythia": {"model": "EleutherAI/pythia-70m", "precision": "fp32"},
}

TAILS = {"in-order": {"max_lag": 2}, "first-to-finish": {"mean_lag": 2, "max_lag": 4}}

CASES: dict[str, Callable[[Lab], Result]] = {
    "learn": learn,
    **{
        f"tails-{name}": partial(learn, engine="stragglers:Straggling", in_flight=True, **lags)
        for name, lags in TAILS.items()
    },
    **{f"quantized-none-{seed}": partial(quantized, seed=seed) for seed in range(3)},
    **{f"quantized-{name}": partial(quantized, seed=1, quantize=name) for name in ("fp8", "int8")},
    "exact-adaptive": partial(exact, "adaptive"),
    "exact-dense": partial(exact, "dense"),
    "share-grpo": share,
    "share-rloo": partial(share, algorithm="rloo"),
    "share-opo": partial(share, algorithm="opo"),
    "share-slow": partial(share, lr=1e-6),
    "share-fast": partial(share, lr=1e-5),
    **{f"share-{name}": partial(share, **flags) for name, flags in OTHER_MODELS.items()},
    **{
        f"honest-{name}-{lag}": partial(honest, max_lag=lag, **flags)
        for name, flags in ({"smollm2": {}} | OTHER_MODELS).items()
        for lag in (1, 4)
    },
    "join": join,
    "pause": pause,
}


def main() -> int:
    parts = list(dict.fromkeys([*(name.partition("-")[0] for name in CASES), *CASES]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="*", metavar="PART", choices=parts, default=parts, help=", ".join(parts)
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "learn", metavar="DIR")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    results = {}
    for name, run in CASES.items():
        kept = arguments.out / f"{name}.json"
        if not kept.exists() and {name, name.partition("-")[0]} & set(arguments.parts):
            print(f"Running {name}", file=sys.stderr)
            with open_lab(arguments.out) as lab:
                draft = lab.folder / kept.name
                draft.write_text(json.dumps({"precision": PRECISION} | run(lab)))
                draft.rename(kept)
        if kept.exists():
            results[name] = json.loads(kept.read_text())

    import report

    return 0 if report.show(results, arguments.out / "learning.png") else 1


if __name__ == "__main__":
    sys.exit(main())
