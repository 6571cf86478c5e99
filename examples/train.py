"""A training loop of your own. Start a hub first, and at least one actor at any time.

python examples/train.py @run/trainer.url HuggingFaceTB/SmolLM2-135M-Instruct 12
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM

import sparrowrl

PROMPTS_PER_STEP = 4


def reward(group: sparrowrl.Group, rollout: sparrowrl.Rollout) -> float:
    return float(rollout.text.strip().startswith(str(group.index + 4)))


def loss(model: torch.nn.Module, rollout: sparrowrl.Rollout, advantage: float) -> torch.Tensor:
    """The policy gradient, with a capped ratio because actors may be one version behind."""
    tokens = torch.tensor([*rollout.prompt_tokens, *rollout.completion_tokens])
    count = len(rollout.completion_tokens)
    logits = model(tokens[None, :-1]).logits[0, -count:]
    logprobs = -torch.nn.functional.cross_entropy(logits, tokens[-count:], reduction="none")
    ratios = (logprobs.detach() - torch.tensor(rollout.logprobs)).exp().clamp(max=2)
    return -advantage * (ratios * logprobs).sum()


def train(hub: str, name: str, steps: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    prompts = (f"{n + 1}, {n + 2}, {n + 3}," for n in range(steps * PROMPTS_PER_STEP))
    with sparrowrl.Trainer(hub, model) as run:
        for batch in run.batches(prompts, size=PROMPTS_PER_STEP, group=8, max_new_tokens=4):
            total = 0.0
            for group in batch:
                rewards = [reward(group, rollout) for rollout in group.rollouts]
                baseline = sum(rewards) / len(rewards)
                for rollout, earned in zip(group.rollouts, rewards, strict=True):
                    torch.autograd.backward(loss(model, rollout, earned - baseline))
                total += baseline
            optimizer.step()
            optimizer.zero_grad()
            print(f"version {run.publish()}: reward {total / PROMPTS_PER_STEP:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a model to count.")
    parser.add_argument("hub", help="the line in the hub's trainer.url, or @ and that file's path")
    parser.add_argument("name", metavar="model", help="a Hugging Face name or a model folder")
    parser.add_argument("steps", type=int)
    try:
        train(**vars(parser.parse_args()))
    except (sparrowrl.SparrowError, OSError) as error:
        sys.exit(f"train.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
