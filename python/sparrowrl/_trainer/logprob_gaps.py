"""Compares the actors' logprobs with the trainer's: right bytes do not prove a right engine."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sparrowrl._binding.library import logger
from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import Rollout
from sparrowrl._trainer.groups import Group
from sparrowrl._trainer.ranks import Ranks

if TYPE_CHECKING:
    import torch

    Scored = tuple[Group, Rollout, Sequence[float] | torch.Tensor]

# In nats per token. Healthy runs in bf16, with one step of lag, mostly give 0.02 to 0.06.
_HARMLESS_GAP = 0.1
_GAP_OF_ANOTHER_MODEL = 0.5
_TIMES_THE_OTHERS = 3
_LEAST_TOKENS = 32


class _Tally(NamedTuple):
    actor: str
    version: int
    total: float
    tokens: int


def logprob_gaps(scored: Iterable[Scored], ranks: Ranks) -> dict[str, float]:
    with ranks.together():
        own = json.dumps([_tally(*each) for each in scored]).encode()
    by_actor = defaultdict(list)
    for part in ranks.all_gather(own):
        for tally in map(_Tally._make, json.loads(part)):
            if tally.tokens:
                by_actor[tally.actor].append(tally)
    if ranks.rank == 0:
        for actor in by_actor:
            _warn_if_it_stands_out(actor, by_actor)
    return {actor: _mean(by_actor[actor]) for actor in sorted(by_actor)}


def _tally(group: Group, rollout: Rollout, logprobs: Sequence[float] | torch.Tensor) -> _Tally:
    ours = logprobs.tolist() if hasattr(logprobs, "tolist") else logprobs
    if len(ours) != len(rollout.logprobs):
        raise InvalidError(f"{len(ours)} logprobs for {len(rollout.logprobs)} completion tokens")
    triples = zip(ours, rollout.logprobs, rollout.loss_mask, strict=True)
    gaps = [abs(own - theirs) for own, theirs, made in triples if made]
    return _Tally(group.actor, group.version, sum(gaps), len(gaps))


def _mean(tallies: Sequence[_Tally]) -> float:
    return sum(each.total for each in tallies) / sum(each.tokens for each in tallies)


def _warn_if_it_stands_out(actor: str, by_actor: dict[str, list[_Tally]]) -> None:
    own = by_actor[actor]
    gap = _mean(own)
    if gap <= _HARMLESS_GAP or sum(each.tokens for each in own) < _LEAST_TOKENS:
        return
    # Lag widens the gap, so an actor is compared only with samples that are as old as its own.
    oldest = min(each.version for each in own)
    others = [
        _mean(as_old)
        for other, tallies in by_actor.items()
        if other != actor and (as_old := [each for each in tallies if each.version <= oldest])
    ]
    usual = statistics.median(others) if others else None
    if gap > _GAP_OF_ANOTHER_MODEL or (usual is not None and gap > _TIMES_THE_OTHERS * usual):
        logger.warning(
            "the logprobs of actor %r are %.3g a token from the trainer's%s: check its engine",
            actor,
            gap,
            "" if usual is None else f", against {usual:.3g} for the others",
        )
