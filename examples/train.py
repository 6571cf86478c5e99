"""A whole GRPO trainer. Start a hub first, and at least one examples/actor.py at any time.

python examples/train.py @run/trainer.url HuggingFaceTB/SmolLM2-135M-Instruct 12
"""

import argparse
import itertools
import statistics
import sys

import sparrowrl
from sparrowrl.reference import grpo, task
from sparrowrl.reference.policy import Policy

PROMPTS_PER_STEP = 4
SAMPLES_PER_PROMPT = 8


def train(hub: str, model: str, steps: int) -> None:
    policy = Policy(model)
    prompts = (job.prompt for job in task.jobs(samples=SAMPLES_PER_PROMPT))
    with sparrowrl.Trainer(hub, policy.model) as run:
        for batch in run.batches(
            itertools.islice(prompts, steps * PROMPTS_PER_STEP),
            size=PROMPTS_PER_STEP,
            group=SAMPLES_PER_PROMPT,
            max_lag=1,
            max_new_tokens=task.MAX_NEW_TOKENS,
        ):
            if not batch:  # every job was dropped, and the log says why
                continue
            rewards = [[task.reward(g.prompt, each.text) for each in g.rollouts] for g in batch]
            grpo.accumulate_gradients(policy.model, [g.rollouts for g in batch], rewards)
            policy.step()
            mean = statistics.mean(itertools.chain(*rewards))
            print(f"version {run.publish()}: reward {mean:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a model to count.")
    parser.add_argument("hub", help="the line in the hub's trainer.url, or @ and that file's path")
    parser.add_argument("model", help="a Hugging Face name or a model folder")
    parser.add_argument("steps", type=int)
    try:
        train(**vars(parser.parse_args()))
    except (sparrowrl.SparrowError, OSError) as error:
        sys.exit(f"train.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
