"""GRPO, RLOO and OPO. They differ in their advantages, and share one clipped loss."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparrowrl import InvalidError, Rollout
from sparrowrl._attention import without_cudnn_attention
from sparrowrl._commands.train import head, passes, world
from sparrowrl._weights.wrappers import reshard

# Keeps rewards that barely differ from being blown up into full-size advantages.
_MIN_DEVIATION = 1e-4
# Beyond this, one token could make the gradient's norm overflow.
_MOST_LOG_RATIO = 20.0
# Of a group that is not trained on, this many tokens are still scored, to check its actor.
_WATCHED_TOKENS = 64


class Objective(NamedTuple):
    """The first three are those that the jobs asked for."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    algorithm: str = "grpo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl: float = 0.0
    average: str = "token"
    max_new_tokens: int = 1  # the length that the average "constant" divides by


class LossReport(NamedTuple):
    loss: float
    # For the rollouts that this rank ran, keyed by (group index, rollout index).
    logprobs: dict[tuple[int, int], Tensor]
    # Means over the tokens that were scored; the last two, over those of the backward pass.
    entropy: float
    kl: float
    share_clipped: float
    backward_tokens: int


class _Sample(NamedTuple):
    place: tuple[int, int]
    rollout: Rollout
    advantage: float = 0.0
    weight: float = 0.0  # of each of its tokens in the loss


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


def length_penalty(rollout: Rollout, *, longest: int, last_tokens: int) -> float:
    """DAPO's: from 0 at `last_tokens` before the limit, to 1 at it. The longest turn counts."""
    turns = (len(list(run)) for made, run in itertools.groupby(_mask(rollout)) if made)
    return min(max(max(turns, default=0) - (longest - last_tokens), 0) / last_tokens, 1.0)


def clipped_loss(
    logprobs: Tensor, actor_logprobs: Tensor, advantage: Tensor, low: float = 0.2, high: float = 0.2
) -> Tensor:
    """The loss of each token. The ratio corrects for actors that sampled from older weights."""
    ratio = _ratio(logprobs, actor_logprobs)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


# This covers the backward passes too, since they may recompute a layer.
@without_cudnn_attention()
def accumulate_gradients(
    model: nn.Module,
    groups: Sequence[Sequence[Rollout]],
    rewards: Sequence[Sequence[float]],
    *,
    micro_batch_tokens: int = 4096,
    trained: range | None = None,
    watches: bool = True,
    at_the_start: Callable[[], AbstractContextManager[nn.Module]] | None = None,
    **settings: Any,  # noqa: ANN401
) -> LossReport:
    """Adds the gradient of the loss over the `trained` groups. `settings` make an Objective.

    `rewards` has the shape of `groups`. With `watches`, some of each group is scored even if it
    adds nothing to the gradient. `at_the_start` gives the model for the KL. Every rank is given
    the whole batch, and runs its share.
    """
    objective = Objective(**settings)
    sampling = head.Sampling(*objective[:3])
    learned = _weigh(groups, rewards, range(len(groups)) if trained is None else trained, objective)
    watched = _watch(groups, learned) if watches else []
    sums = torch.zeros(6, dtype=torch.float64)
    scored: dict[tuple[int, int], Tensor] = {}
    for samples, goes_backward in ((watched, False), (learned, True)):
        for places in passes.plan(model, [each.rollout for each in samples], micro_batch_tokens):
            # FSDP2 needs as many passes on every rank, so one with no work runs a dummy sample.
            shortest = min(samples, key=lambda each: len(each.rollout.logprobs))
            running = [samples[n] for n in places] or [shortest._replace(weight=0.0)]
            rollouts, start = [each.rollout for each in running], None
            if goes_backward and objective.kl:
                assert at_the_start is not None
                with (
                    torch.no_grad(),
                    at_the_start() as first,
                    passes.scoring(first, rollouts, head.Sampling(objective.temperature)) as scores,
                ):
                    start = scores.whole
            with (
                torch.set_grad_enabled(goes_backward),
                passes.scoring(model, rollouts, sampling) as scores,
            ):
                loss, found = _loss_of(running, scores, start, objective)
                if goes_backward:
                    # FSDP2 takes the mean over the ranks, where the sum is wanted.
                    torch.autograd.backward(loss * world.size())
            sums += found * bool(places)
            ours = torch.split(
                scores.sampled.detach().cpu(), [len(each.logprobs) for each in rollouts]
            )
            scored.update(zip((samples[n].place for n in places), ours, strict=False))
    reshard(model)
    total, entropy, tokens, kl, clipped, backward = world.add_up(sums).tolist()
    means = entropy / max(tokens, 1), kl / max(backward, 1), clipped / max(backward, 1)
    return LossReport(total, scored, *means, round(backward))


def completion_logprobs(model: nn.Module, rollouts: Sequence[Rollout], **sampling: Any) -> Tensor:  # noqa: ANN401
    """The model's logprob of every completion token, flat, one rollout after another."""
    with passes.scoring(model, rollouts, head.Sampling(**sampling)) as scores:
        return scores.sampled


def _weigh(
    groups: Sequence[Sequence[Rollout]],
    rewards: Sequence[Sequence[float]],
    trained: range,
    objective: Objective,
) -> list[_Sample]:
    """The samples that add to the gradient. The others still count in the average."""
    counts = {g: [sum(_mask(each)) for each in groups[g]] for g in trained}
    sequences, tokens = sum(map(len, counts.values())), sum(map(sum, counts.values()))
    samples = []
    for g in trained:
        found = advantages(objective.algorithm, rewards[g], counts[g])
        for r, (rollout, advantage, count) in enumerate(
            zip(groups[g], found, counts[g], strict=True)
        ):
            if count and (advantage or objective.kl):
                divisor = {
                    "token": tokens,
                    "sequence": sequences * count,
                    "constant": sequences * objective.max_new_tokens,
                }
                samples.append(_Sample((g, r), rollout, advantage, 1 / divisor[objective.average]))
    return samples


def _watch(groups: Sequence[Sequence[Rollout]], learned: Sequence[_Sample]) -> list[_Sample]:
    watched = []
    for g in sorted(set(range(len(groups))) - {each.place[0] for each in learned}):
        tokens = 0
        for r, rollout in enumerate(groups[g]):
            if tokens < _WATCHED_TOKENS and (count := sum(_mask(rollout))):
                watched.append(_Sample((g, r), rollout))
                tokens += count
    return watched


def _loss_of(
    samples: Sequence[_Sample], scores: head.Scores, start: Tensor | None, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Also gives the sums that the report is made of."""
    new = scores.sampled.new_tensor
    made = new([m for each in samples for m in _mask(each.rollout)]).bool()
    counts = new([len(each.rollout.logprobs) for each in samples]).long()
    advantage, weight = new([each[2:] for each in samples]).repeat_interleave(counts, dim=0)[made].T
    ours, theirs = (
        scores.sampled[made],
        new([p for each in samples for p in each.rollout.logprobs])[made],
    )
    losses = clipped_loss(ours, theirs, advantage, objective.clip_low, objective.clip_high)
    ratio, kl = _ratio(ours, theirs), torch.zeros_like(ours)
    if start is not None:
        # Schulman's k3. Times the ratio, its gradient is the KL's, also for older samples.
        gap = (start - scores.whole)[made].clamp(max=_MOST_LOG_RATIO)
        kl = (gap.expm1() - gap) * ratio
        losses = losses + objective.kl * kl
    loss = (losses * weight).sum()
    is_high, is_low = ratio > 1 + objective.clip_high, ratio < 1 - objective.clip_low
    clipped = (is_high & (advantage > 0)) | (is_low & (advantage < 0))
    sums = loss, scores.entropy[made], made, kl, clipped, weight > 0
    return loss, torch.stack([each.detach().sum().double() for each in sums]).cpu()


def _ratio(logprobs: Tensor, actor_logprobs: Tensor) -> Tensor:
    return (logprobs - actor_logprobs).clamp(max=_MOST_LOG_RATIO).exp()


def _mask(rollout: Rollout) -> Sequence[int]:
    return rollout.loss_mask or [1] * len(rollout.logprobs)
