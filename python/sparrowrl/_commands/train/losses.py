"""GRPO, RLOO and OPO. They differ in their advantages, and share one clipped loss."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sparrowrl import InvalidError, Rollout
from sparrowrl._attention import without_cudnn_attention
from sparrowrl._commands.train import head, world

# Keeps rewards that barely differ from being blown up into full-size advantages.
_MIN_DEVIATION = 1e-4
_CLIP = 0.2
# Beyond this, one token could make the gradient's norm overflow.
_MOST_LOG_RATIO = 20.0


class LossReport(NamedTuple):
    loss: float
    # For the rollouts that this rank ran, keyed by (group index, rollout index).
    logprobs: dict[tuple[int, int], Tensor]


class _Sample(NamedTuple):
    place: tuple[int, int]
    rollout: Rollout
    advantage: float


def _grpo(rewards: Sequence[float], lengths: Sequence[int]) -> list[float]:
    """Each reward's distance from the group's mean, in standard deviations."""
    mean = statistics.mean(rewards)
    deviation = max(statistics.pstdev(rewards), _MIN_DEVIATION)
    return [(reward - mean) / deviation for reward in rewards]


def _rloo(rewards: Sequence[float], lengths: Sequence[int]) -> list[float]:
    """Each reward minus the mean of the other samples."""
    others = max(len(rewards) - 1, 1)
    return [sum(own - other for other in rewards) / others for own in rewards]


def _opo(rewards: Sequence[float], lengths: Sequence[int]) -> list[float]:
    """Each reward minus the group's mean, with samples weighted by their length."""
    pairs = list(zip(rewards, lengths, strict=True))
    total = max(sum(lengths), 1)
    return [sum(length * (own - other) for other, length in pairs) / total for own in rewards]


_ADVANTAGES: dict[str, Callable[[Sequence[float], Sequence[int]], list[float]]] = {
    "grpo": _grpo,
    "rloo": _rloo,
    "opo": _opo,
}


def advantages(algorithm: str, rewards: Sequence[float], lengths: Sequence[int]) -> list[float]:
    """One group's advantages. Equal rewards give exact zeros, as Adam would amplify any error."""
    if not all(math.isfinite(reward) for reward in rewards):
        raise InvalidError(f"rewards must be finite, not {list(rewards)}")
    return _ADVANTAGES[algorithm](rewards, lengths)


def clipped_loss(logprobs: Tensor, actor_logprobs: Tensor, advantage: Tensor) -> Tensor:
    """The loss of each token. The ratio corrects for actors that sampled from older weights."""
    ratio = (logprobs - actor_logprobs).clamp(max=_MOST_LOG_RATIO).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantage)


# This covers the backward passes too, since they may recompute a layer.
@without_cudnn_attention()
def accumulate_gradients(
    model: nn.Module,
    groups: Sequence[Sequence[Rollout]],
    rewards: Sequence[Sequence[float]],
    *,
    algorithm: str = "grpo",
    temperature: float = 1.0,
    micro_batch_tokens: int = 4096,
) -> LossReport:
    """Adds the gradient of the mean loss over the tokens that the model made.

    `rewards` has the shape of `groups`, and `temperature` is the one that the jobs asked for.
    Every rank is given the whole batch, and runs its share.
    """
    samples = []
    for g, (group, earned) in enumerate(zip(groups, rewards, strict=True)):
        found = advantages(algorithm, earned, [sum(_mask(each)) for each in group])
        samples += [_Sample((g, r), each, found[r]) for r, each in enumerate(group)]
    token_count = max(sum(sum(_mask(each.rollout)) for each in samples), 1)

    total = torch.zeros(1)
    scored: dict[tuple[int, int], Tensor] = {}
    for batch in _micro_batches(samples, micro_batch_tokens):
        # FSDP2 needs as many passes on every rank, so one with no work runs a dummy sample.
        running = batch or [samples[0]._replace(advantage=0.0)]
        rollouts = [each.rollout for each in running]
        logprobs = completion_logprobs(model, rollouts, temperature=temperature)
        made = logprobs.new_tensor([m for each in rollouts for m in _mask(each)]).bool()
        theirs = logprobs.new_tensor([p for each in rollouts for p in each.logprobs])
        advantage = logprobs.new_tensor([a for _, each, a in running for _ in each.logprobs])
        loss = clipped_loss(logprobs[made], theirs[made], advantage[made]).sum() / token_count
        # FSDP2 takes the mean over the ranks, where the sum is wanted.
        torch.autograd.backward(loss * world.size())
        total += loss.item()
        ours = torch.split(logprobs.detach().cpu(), [len(each.logprobs) for each in rollouts])
        scored.update(zip((each.place for each in batch), ours, strict=False))
    return LossReport(world.add_up(total).item(), scored)


def completion_logprobs(
    model: nn.Module, rollouts: Sequence[Rollout], *, temperature: float = 1.0
) -> Tensor:
    """The model's logprob of every completion token, flat, one rollout after another."""
    _require_known_tokens(model, rollouts)
    device = next(model.parameters()).device
    # Prompts are padded on the left, so that all completions start in one column.
    prompts = _pad([rollout.prompt_tokens for rollout in rollouts], "left").to(device)
    completions = _pad([rollout.completion_tokens for rollout in rollouts], "right").to(device)
    tokens = torch.cat([prompts, completions[:, :-1]], dim=1)
    mask = (tokens >= 0).long()
    inputs = {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }
    return head.logprobs_of(completions, model, inputs, temperature=temperature)


def _mask(rollout: Rollout) -> Sequence[int]:
    return rollout.loss_mask or [1] * len(rollout.logprobs)


def _micro_batches(samples: Sequence[_Sample], tokens: int) -> list[list[_Sample]]:
    """This rank's micro-batches, padded with empty ones so that all ranks have as many."""
    # Neighbours of like length need less padding.
    ordered = sorted(samples, key=_lengths)
    plans = [_pack(ordered[rank :: world.size()], tokens) for rank in range(world.size())]
    own = plans[world.rank()]
    return own + [[]] * (max(map(len, plans)) - len(own))


def _pack(samples: Sequence[_Sample], tokens: int) -> list[list[_Sample]]:
    """Packs batches of at most `tokens`, padding included. A longer sample goes alone."""
    batches: list[list[_Sample]] = []
    widths = (0, 0)
    for sample in samples:
        prompt, completion = _lengths(sample)
        widths = max(widths[0], prompt), max(widths[1], completion)
        if batches and (len(batches[-1]) + 1) * sum(widths) <= tokens:
            batches[-1].append(sample)
        else:
            batches.append([sample])
            widths = prompt, completion
    return batches


def _lengths(sample: _Sample) -> tuple[int, int]:
    return len(sample.rollout.prompt_tokens), len(sample.rollout.completion_tokens)


def _require_known_tokens(model: nn.Module, rollouts: Sequence[Rollout]) -> None:
    """Tokens come from other machines, and on a GPU a bad index ends the process."""
    vocabulary = max(
        each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)
    )
    highest = max(max(*each.prompt_tokens, *each.completion_tokens) for each in rollouts)
    if highest >= vocabulary:
        raise InvalidError(f"a rollout has token {highest}, but the model has only {vocabulary}")


def _pad(rows: Sequence[Sequence[int]], side: str) -> Tensor:
    """Pads with -1, which is never a token."""
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
