"""Compares the actors' logprobs with the trainer's: right bytes do not prove a right engine."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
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

_LEAST_GROUPS_TO_COMPARE = 4
# The rest are for the logarithm of a group's gap, whose spread is about normal.
_STANDARD_ERRORS = 4
_LEAST_COUNTED_GAP = 0.01
_LEAST_SPREAD = 0.2
_SPREAD_OF_ONE_TOKEN = 3.0
_SPREAD_PER_MEDIAN_DEVIATION = 1.48


class _Tally(NamedTuple):
    prompt: int
    actor: str
    version: int
    total: float
    tokens: int


class Gaps:
    """The gaps of one batch's groups. Every rank has the same."""

    def __init__(self, scored: Iterable[Scored], ranks: Ranks) -> None:
        with ranks.together():
            own = json.dumps([_tally(*each) for each in scored]).encode()
        groups: dict[tuple[int, str, int], list[_Tally]] = defaultdict(list)
        for part in ranks.all_gather(own):
            for tally in map(_Tally._make, json.loads(part)):
                if tally.tokens:
                    groups[tally[:3]].append(tally)
        self._by_actor: dict[str, list[_Tally]] = defaultdict(list)
        for key, parts in groups.items():
            total, tokens = sum(each.total for each in parts), sum(each.tokens for each in parts)
            self._by_actor[key[1]].append(_Tally(*key, total, tokens))

    def of_each_actor(self) -> dict[str, float]:
        return {actor: _mean(self._by_actor[actor]) for actor in sorted(self._by_actor)}

    def warn(self) -> None:
        for actor in self._by_actor:
            _warn_if_it_stands_out(actor, self._by_actor)

    def find_other_weights(self, suspects: Collection[str]) -> dict[str, str]:
        """The actors whose gap shows other weights, each with the evidence."""
        found = {}
        for actor, tallies in self._by_actor.items():
            for version in sorted({each.version for each in tallies}):
                own = [each for each in tallies if each.version == version]
                # Lag widens the gap, so only groups that are at least as old are compared.
                peers = [
                    each
                    for other, theirs in self._by_actor.items()
                    for each in theirs
                    if other != actor and each.version <= version
                ]
                if _shows_other_weights(own, peers, is_suspect=actor in suspects):
                    found[actor] = (
                        f"logprobs that are {_mean(own):.3g} a token from the trainer's, against "
                        f"{statistics.median(_mean([each]) for each in peers):.3g} for the others"
                    )
        return found


def _shows_other_weights(own: list[_Tally], peers: list[_Tally], *, is_suspect: bool) -> bool:
    """Gaps depend on the model, the rate and the lag, so only the batch itself is a yardstick."""
    if _mean(own) <= _HARMLESS_GAP or len(peers) < (1 if is_suspect else _LEAST_GROUPS_TO_COMPARE):
        return False
    theirs = [_log_gap(each) for each in peers]
    usual = statistics.median(theirs)
    excess = statistics.fmean(map(_log_gap, own)) - usual
    # A suspect has to prove itself, so it gets no allowance for chance.
    if is_suspect or excess <= math.log(_TIMES_THE_OTHERS):
        return excess > math.log(_TIMES_THE_OTHERS)
    spread = max(
        _SPREAD_PER_MEDIAN_DEVIATION * statistics.median(abs(each - usual) for each in theirs),
        _SPREAD_OF_ONE_TOKEN / math.sqrt(statistics.fmean(each.tokens for each in own)),
        _LEAST_SPREAD,
    )
    return excess > _STANDARD_ERRORS * spread * math.sqrt(1 / len(own) + 1 / len(peers))


def _log_gap(tally: _Tally) -> float:
    return math.log(max(tally.total / tally.tokens, _LEAST_COUNTED_GAP))


def _tally(group: Group, rollout: Rollout, logprobs: Sequence[float] | torch.Tensor) -> _Tally:
    ours = logprobs.tolist() if hasattr(logprobs, "tolist") else logprobs
    if len(ours) != len(rollout.logprobs):
        raise InvalidError(f"{len(ours)} logprobs for {len(rollout.logprobs)} completion tokens")
    triples = zip(ours, rollout.logprobs, rollout.loss_mask, strict=True)
    gaps = [abs(own - theirs) for own, theirs, made in triples if made]
    return _Tally(group.index, group.actor, group.version, sum(gaps), len(gaps))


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
