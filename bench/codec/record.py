"""Records pairs of consecutive bf16 checkpoints from real GRPO runs, for the codec's benchmark.

Each case is a folder with base.safetensors, next.safetensors and case.json. A folder appears only
once it is complete, and a case whose folder exists is skipped.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sparrowrl import side_files
from sparrowrl._commands.demo import task
from sparrowrl._commands.train import losses
from sparrowrl._commands.train.learning_rate import learning_rate_for
from sparrowrl._commands.train.policy import Policy
from sparrowrl._weights import serving_tensors
from sparrowrl.engines.transformers import TransformersEngine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, SAMPLES = 2, 4
# How far the recorded share may be from the case's, and how many more steps may go to get there.
TOLERANCE, EXTRA_STEPS = 0.1, 15

Checkpoint = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    share: float
    first_step: int
    drifted: bool = False


CASES = (
    Case("early-1", SMOLLM2, 0.01, 3),
    Case("late-1", SMOLLM2, 0.01, 12, drifted=True),
    Case("step40-1", SMOLLM2, 0.01, 40),
    Case("gpt2-1", "distilbert/distilgpt2", 0.01, 12),
    Case("early-0.2", SMOLLM2, 0.002, 3),
    Case("early-5", SMOLLM2, 0.05, 3),
    Case("step40-0.2", SMOLLM2, 0.002, 40),
    Case("step40-5", SMOLLM2, 0.05, 40),
)


class Run:
    """GRPO in one process, sampling from the bf16 weights as an actor would."""

    def __init__(self, case: Case) -> None:
        self.policy = Policy(case.model, learning_rate=0.0, dither=case.drifted)
        self.policy.learning_rate = learning_rate_for(
            self.policy.masters, share=case.share, steps=range(case.first_step, case.first_step + 1)
        )
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in side_files(self.policy.model, self.policy.tokenizer).items():
                Path(folder, name).write_bytes(contents)
            self.engine = TransformersEngine(folder)
        self.jobs = task.jobs(samples=SAMPLES)
        self.served = self._checkpoint()

    def step(self) -> float:
        """Trains on one batch and returns its mean reward."""
        for name, tensor in self.served.items():
            self.engine._write_tensor(name, tensor)
        jobs = list(islice(self.jobs, GROUPS))
        groups = [self.engine.generate(job) for job in jobs]
        rewards = [
            [task.reward(job.prompt, rollout.text) for rollout in group]
            for job, group in zip(jobs, groups, strict=True)
        ]
        losses.accumulate_gradients(self.policy.model, groups, rewards)
        self.policy.step()
        self.served = self._checkpoint()
        return statistics.mean(reward for group in rewards for reward in group)

    def _checkpoint(self) -> Checkpoint:
        return {
            name: tensor.to("cpu", dtype, copy=True)
            for name, tensor, dtype in serving_tensors(self.policy.model)
        }


def share_changed(base: Checkpoint, following: Checkpoint) -> float:
    changed = sum(
        int((tensor.view(torch.int16) != following[name].view(torch.int16)).count_nonzero())
        for name, tensor in base.items()
    )
    return changed / sum(tensor.numel() for tensor in base.values())


def record(case: Case, out: Path) -> None:
    run = Run(case)
    starting_rate = run.policy.learning_rate
    for step in range(1, case.first_step + EXTRA_STEPS + 1):
        started, base = time.monotonic(), run.served
        reward = run.step()
        share = share_changed(base, run.served)
        print(
            f"{case.name}: step {step}, lr {run.policy.learning_rate:.2g}, reward {reward:.2f}, "
            f"{share:.3%} changed, {time.monotonic() - started:.1f} s",
            file=sys.stderr,
        )
        if step < case.first_step:
            continue
        if abs(share / case.share - 1) <= TOLERANCE:
            description = {
                "model": case.model,
                "lr": run.policy.learning_rate,
                "step": step,
                "share_changed": share,
                "how": describe(case, starting_rate, corrected=step > case.first_step),
            }
            save(out / case.name, base, run.served, description)
            return
        run.policy.learning_rate *= case.share / max(share, case.share / 2)
    raise SystemExit(f"{case.name}: no step changed about {case.share:.1%} of the weights")


def describe(case: Case, starting_rate: float, *, corrected: bool) -> str:
    how = (
        f"GRPO on the counting task, {GROUPS} groups of {SAMPLES} a step, sampled from the bf16 "
        f"weights; fp32 masters, AdamW without weight decay at lr {starting_rate:.2g}"
    )
    if corrected:
        how += f", rescaled after step {case.first_step} to reach the share"
    if case.drifted:
        how += "; masters first drifted uniformly within their bf16 rounding intervals"
    return how


def save(folder: Path, base: Checkpoint, following: Checkpoint, description: object) -> None:
    partial = folder.with_name(f".{folder.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    save_file(base, partial / "base.safetensors", metadata={"format": "pt"})
    save_file(following, partial / "next.safetensors", metadata={"format": "pt"})
    (partial / "case.json").write_text(json.dumps(description, indent=2) + "\n")
    partial.rename(folder)


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--cases", nargs="+", choices=names, default=names, help="default: all")
    arguments = parser.parse_args()
    for case in CASES:
        if case.name not in arguments.cases:
            continue
        if (arguments.out / case.name).exists():
            print(f"{case.name}: already recorded", file=sys.stderr)
            continue
        try:
            record(case, arguments.out)
        except OSError as error:
            raise SystemExit(f"{case.name}: {error}") from error


if __name__ == "__main__":
    main()
