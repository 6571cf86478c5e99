"""One step of learning: a batch's updates, at the rate that the schedule gives."""

import math
import statistics
import time
from argparse import Namespace
from typing import Any

from sparrowrl import Batch, Group, Trainer
from sparrowrl._commands.train import losses
from sparrowrl._commands.train.policy import Policy


def rate_at(step: int, last: int, *, peak: float, warmup: int, decay: str) -> float:
    """Steps count from 1. The first is above zero, and so is the last."""
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (last - warmup)
    return (
        peak
        * {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
            decay
        ]
    )


def rewards_of(group: Group) -> list[float]:
    return [each.reward for each in group.rollouts if each.reward is not None]


def learn(run: Trainer, policy: Policy, batch: Batch, flags: Namespace) -> dict[str, Any] | None:
    """None if groups were refused. The weights are then as they were, and the batch comes again."""
    if run.has_refused:
        return None
    began = time.monotonic()
    groups, penalties = (
        [group.rollouts for group in batch],
        [_penalties(group, flags) for group in batch],
    )
    rewards = [
        [reward - penalty for reward, penalty in zip(rewards_of(group), its, strict=True)]
        for group, its in zip(batch, penalties, strict=True)
    ]
    count = min(flags.mini_batches, len(batch))
    reports, norms = list[losses.LossReport](), []
    for update in range(flags.iterations * count):
        report = losses.accumulate_gradients(
            policy.model,
            groups,
            rewards,
            trained=range(update % count, len(batch), count),
            watches=not update,
            at_the_start=policy.at_the_start,
            micro_batch_tokens=flags.micro_batch_tokens,
            **{name: getattr(flags, name) for name in losses.Objective._fields},
        )
        # Actors are checked before the weights move.
        if not update:
            scored = report.logprobs.items()
            triples = ((batch.groups[g], groups[g][r], ours) for (g, r), ours in scored)
            gaps = run.logprob_gaps(triples, refuse=True)
            if run.has_refused:
                policy.discard_gradients()
                return None
        reports.append(report._replace(logprobs={}))
        norms.append(policy.step())
    backward = sum(each.backward_tokens for each in reports)
    line = {
        "loss": statistics.fmean(each.loss for each in reports),
        "gradient_norm": statistics.fmean(norms),
        "learning_rate": policy.learning_rate,
        "entropy": reports[0].entropy,
        "share_clipped": sum(r.share_clipped * r.backward_tokens for r in reports)
        / max(backward, 1),
        "backward_tokens": backward,
        "logprob_gaps": gaps,
        "train_seconds": time.monotonic() - began,
    }
    if flags.kl:
        line["kl"] = reports[0].kl
    if flags.length_penalty_tokens:
        line["length_penalty"] = statistics.fmean(each for its in penalties for each in its)
    return line


def _penalties(group: Group, flags: Namespace) -> list[float]:
    if not flags.length_penalty_tokens:
        return [0.0] * len(group.rollouts)
    limits = {"longest": flags.max_new_tokens, "last_tokens": flags.length_penalty_tokens}
    return [flags.length_penalty * losses.length_penalty(each, **limits) for each in group.rollouts]
