"""GRPO: advantages within a group, and a clipped loss against the actors' own logprobs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sparrowrl.rollouts import Rollout

# Keeps rewards that barely differ from being blown up into full-size advantages.
_MIN_DEVIATION = 1e-4


@dataclass(frozen=True)
class LossReport:
    """Means over completion tokens."""

    loss: float
    # How far the actors' logprobs are from the trainer's: lag, rounding, or a wrong engine.
    logprob_gap: float


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward of one group, in standard deviations from the group's mean."""
    if not all(math.isfinite(reward) for reward in rewards):
        raise ValueError(f"rewards must be finite, not {list(rewards)}")
    mean = statistics.mean(rewards)
    deviation = max(statistics.pstdev(rewards), _MIN_DEVIATION)
    return [(reward - mean) / deviation for reward in rewards]


def completion_logprobs(
    model: nn.Module, rollouts: Sequence[Rollout], *, temperature: float = 1.0
) -> Tensor:
    """The model's logprob of every completion token, flat, one rollout after another."""
    _require_known_tokens(model, rollouts)
    device = next(model.parameters()).device
    # Prompts are padded on the left, so that all completions start in one column
    # and the head, whose output is as wide as the vocabulary, runs on those columns alone.
    prompts = _pad([rollout.prompt_tokens for rollout in rollouts], "left").to(device)
    completions = _pad([rollout.completion_tokens for rollout in rollouts], "right").to(device)
    tokens = torch.cat([prompts, completions[:, :-1]], dim=1)
    mask = (tokens >= 0).long()
    logits: Tensor = model(
        input_ids=tokens.clamp(min=0),
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=completions.shape[1],
        use_cache=False,
    ).logits
    real = completions >= 0
    return -nn.functional.cross_entropy(
        logits[real].float() / temperature, completions[real], reduction="none"
    )


def clipped_loss(
    logprobs: Tensor, actor_logprobs: Tensor, advantages: Tensor, *, clip: float = 0.2
) -> Tensor:
    """The loss of each token. The ratio corrects for actors that sampled from older weights."""
    ratio = (logprobs - actor_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def accumulate_gradients(
    model: nn.Module,
    groups: Sequence[Sequence[Rollout]],
    rewards: Sequence[Sequence[float]],
    *,
    temperature: float = 1.0,
    clip: float = 0.2,
    micro_batch: int = 16,
) -> LossReport:
    """Adds the gradient of the mean loss per token, `micro_batch` rollouts at a time.

    `rewards` has the shape of `groups`, and `temperature` is the one that the jobs asked for.
    """
    scored = [
        pair
        for group, group_rewards in zip(groups, rewards, strict=True)
        for pair in zip(group, group_advantages(group_rewards), strict=True)
    ]
    # Neighbours of like length need less padding.
    scored.sort(key=lambda pair: (len(pair[0].prompt_tokens), len(pair[0].completion_tokens)))
    token_count = sum(len(rollout.logprobs) for rollout, _ in scored)
    total_loss = total_gap = 0.0
    for start in range(0, len(scored), micro_batch):
        batch = scored[start : start + micro_batch]
        rollouts = [rollout for rollout, _ in batch]
        logprobs = completion_logprobs(model, rollouts, temperature=temperature)
        actor_logprobs = logprobs.new_tensor([p for each in rollouts for p in each.logprobs])
        advantages = logprobs.new_tensor([a for rollout, a in batch for _ in rollout.logprobs])
        loss = clipped_loss(logprobs, actor_logprobs, advantages, clip=clip).sum() / token_count
        torch.autograd.backward(loss)
        total_loss += loss.item()
        total_gap += (logprobs.detach() - actor_logprobs).abs().sum().item() / token_count
    return LossReport(loss=total_loss, logprob_gap=total_gap)


def _require_known_tokens(model: nn.Module, rollouts: Sequence[Rollout]) -> None:
    """Tokens come from other machines, and on a GPU a bad index ends the process."""
    # Not get_input_embeddings, which a DDP wrapper hides.
    vocabulary = max(
        each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)
    )
    highest = max(max(*each.prompt_tokens, *each.completion_tokens) for each in rollouts)
    if highest >= vocabulary:
        raise ValueError(f"a rollout has token {highest}, but the model has only {vocabulary}")


def _pad(rows: Sequence[Sequence[int]], side: str) -> Tensor:
    """Pads with -1, which no token is."""
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
