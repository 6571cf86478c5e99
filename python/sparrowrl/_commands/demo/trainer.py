"""The demo's trainer: GRPO on the counting task. Arguments: HUB STEPS WEIGHTS_FILE [MODEL]."""

import itertools
import statistics
import sys

from sparrowrl import Batch, SparrowError, Trainer
from sparrowrl._commands.demo import settings, task
from sparrowrl._commands.demo.child import Parent, running_as_child, save_weights
from sparrowrl._commands.train import losses
from sparrowrl._commands.train.policy import Policy
from sparrowrl._weights import serving_tensors


def train(parent: Parent, hub: str, steps: int, weights_file: str, model: str | None) -> None:
    policy = Policy(model) if model is not None else _default_policy(parent)
    parameters = sum(master.numel() for master in policy.masters)
    parent.tell(
        note=f"{parameters:,} parameters, fp32 masters, AdamW at {policy.learning_rate:g}; "
        f"{settings.PROMPTS_PER_STEP} prompts x {settings.SAMPLES_PER_PROMPT} samples a step"
    )
    jobs = task.jobs(samples=settings.SAMPLES_PER_PROMPT)
    prompts = (job.prompt for job in itertools.islice(jobs, steps * settings.PROMPTS_PER_STEP))

    with Trainer(
        hub, policy.model, tokenizer=policy.tokenizer, lease=settings.LEASE_SECONDS
    ) as run:
        parent.tell(version=0)
        for batch in run.batches(
            prompts,
            size=settings.PROMPTS_PER_STEP,
            group=settings.SAMPLES_PER_PROMPT,
            max_lag=1,
            max_new_tokens=task.MAX_NEW_TOKENS,
        ):
            for dropped in batch.dropped:
                parent.tell(note=f"dropped prompt {dropped.index}: {dropped.reason}")
            reward = _learn(policy, batch)
            # The hub's status shows only the newest version, so wait until its row is printed.
            parent.await_cue()
            parent.tell(
                version=run.publish(),
                reward=reward,
                sampled_on=min(group.version for group in batch),
                actors=[group.actor for group in batch],
            )
        parent.await_cue()

    save_weights(((each.name, each.cast()) for each in serving_tensors(policy.model)), weights_file)
    parent.tell(saved=True)
    parent.await_cue()


def _learn(policy: Policy, batch: Batch) -> float:
    if not batch:
        raise SparrowError(f"every job of a step was dropped: {batch.dropped[0].reason}")
    rewards = [[task.reward(group.prompt, each.text) for each in group.rollouts] for group in batch]
    losses.accumulate_gradients(policy.model, [group.rollouts for group in batch], rewards)
    policy.step()
    return statistics.mean(itertools.chain(*rewards))


def _default_policy(parent: Parent) -> Policy:
    try:
        return Policy(settings.DEFAULT_MODEL)
    except OSError:
        parent.tell(
            note=f"{settings.DEFAULT_MODEL} cannot be had; using {settings.FALLBACK_MODEL} instead"
        )
        return Policy(settings.FALLBACK_MODEL)


if __name__ == "__main__":
    with running_as_child() as demo:
        url, step_count, path, *named = sys.argv[1:]
        train(demo, url, int(step_count), path, named[0] if named else None)
