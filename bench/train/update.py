"""Tokens a second of one update, on one long-tailed batch: today's, the first release's and TRL's.

Each runs in a process of its own, and they take turns. All compute in fp32 on the CPU.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, SAMPLES = 4, 8
MEDIAN_TOKENS, SIGMA, MOST_TOKENS = 110, 0.8, 410
PASS_TOKENS = 2048
# Case: the groups whose rewards are all equal.
CASES = {"Every group has a signal": 0, "One group in four has equal rewards": 1}
TRL_ROWS = (1, 4)

Groups = list[list[Any]]
Update = Callable[[Groups, list[list[float]]], None]


def make_groups(seed: int) -> Groups:
    from sparrowrl import Rollout

    draw = random.Random(seed)

    def tokens(count: float) -> list[int]:
        return [draw.randrange(100, 49_000) for _ in range(round(min(max(count, 1), MOST_TOKENS)))]

    def sample(prompt: list[int]) -> Rollout:
        made = tokens(MEDIAN_TOKENS * draw.lognormvariate(0, SIGMA))
        return Rollout(
            prompt_tokens=prompt,
            completion_tokens=made,
            logprobs=[-12.0] * len(made),
            text="",
            finish_reason="stop",
        )

    prompts = [tokens(draw.uniform(15, 45)) for _ in range(GROUPS)]
    return [[sample(prompt) for _ in range(SAMPLES)] for prompt in prompts]


def sparrows_update(package: str) -> Update:
    import importlib

    losses = importlib.import_module(f"{package}.losses")
    policy = importlib.import_module(f"{package}.policy").Policy(
        MODEL, learning_rate=1e-6, device="cpu"
    )

    def update(groups: Groups, rewards: list[list[float]]) -> None:
        losses.accumulate_gradients(policy.model, groups, rewards, micro_batch_tokens=PASS_TOKENS)
        policy.step()

    return update


def trls_update(rows: int) -> Update:
    import torch
    import transformers

    import trl_grpo
    from sparrowrl._commands.train.losses import advantages

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl_grpo.make_trainer(
            MODEL, tokenizer, folder, model_init_kwargs={"dtype": torch.float32}
        )
    optimizer = trainer.create_optimizer()

    def update(groups: Groups, rewards: list[list[float]]) -> None:
        rollouts = [each for group in groups for each in group]
        found = [a for earned in rewards for a in advantages("grpo", earned, [1] * len(earned))]
        tokens = sum(len(each.logprobs) for each in rollouts)
        # TRL pads to the whole batch's width. Padding each pass to its own favours TRL.
        for at in range(0, len(rollouts), rows):
            inputs = trl_grpo.inputs_of(rollouts[at : at + rows], found[at : at + rows], tokens)
            trainer.compute_loss(trainer.model, inputs).backward()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def measure(who: str, seed: int) -> dict[str, float]:
    packages = {"today": "sparrowrl._commands.train", "release": "sparrowrl._train"}
    update = sparrows_update(packages[who]) if who in packages else trls_update(int(who))
    groups, rates = make_groups(seed), {}
    update([(groups[0][:1] * 2)], [[0, 1]])
    # Only today's update depends on the rewards.
    for case, uniform in list(CASES.items())[: None if who == "today" else 1]:
        rewards = [[float(g >= uniform and n % 2) for n in range(SAMPLES)] for g in range(GROUPS)]
        began = time.perf_counter()
        update(groups, rewards)
        rates[case] = sum(len(r.logprobs) for g in groups for r in g) / (
            time.perf_counter() - began
        )
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the first release")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.one:
        print(json.dumps(measure(flags.one[0], int(flags.one[1]))))
        return

    def run(who: str, seed: int) -> dict[str, float]:
        path = {"PYTHONPATH": str(flags.release / "python")} if who == "release" else {}
        line = [sys.executable, __file__, flags.release, "--one", who, str(seed)]
        output = subprocess.run(
            line, env=os.environ | path, stdout=subprocess.PIPE, check=True
        ).stdout
        return dict(json.loads(output.splitlines()[-1]))

    peers = {"release": "The first release"} | {str(n): f"TRL, {n} a pass" for n in TRL_ROWS}
    runs = [{who: run(who, seed) for who in ("today", *peers)} for seed in range(flags.batches)]
    print("| Update | Tokens a second | Against the first release | Its range |\n|---|---|---|---|")
    first = next(iter(CASES))
    rows = [(name, who, first) for who, name in peers.items()]
    for name, who, case in [*rows, *((f"Today: {case.lower()}", "today", case) for case in CASES)]:
        rate = statistics.median(each[who][case] for each in runs)
        ratios = [each[who][case] / each["release"][first] for each in runs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {rate:.0f} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
