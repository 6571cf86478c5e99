"""Compares the actors' logprobs with the trainer's: right bytes do not prove a right engine."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict, deque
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


class _Limits(NamedTuple):
    """In nats per token."""

    harmless: float
    of_another_model: float


# Healthy runs in bf16, with one step of lag, mostly give 0.02 to 0.06.
_PLAIN = _Limits(0.1, 0.5)
# In 8 bits they give about 0.1, and far less on a GPU that does not round the activations too.
_QUANTIZED = _Limits(0.3, 1.0)
_TIMES_THE_OTHERS = 3
_LEAST_TOKENS = 32

_LEAST_GROUPS_TO_COMPARE = 4
_REMEMBERED_GROUPS = 64
# The rest are for the logarithm of a group's gap, whose spread is about normal.
_STANDARD_ERRORS = 4
_LEAST_COUNTED_GAP = 0.01
_LEAST_SPREAD = 0.2
_SPREAD_OF_ONE_TOKEN = 3.0
_SPREAD_PER_MEDIAN_DEVIATION = 1.48


class _Tally(NamedTuple):
    prompt: int
    actor: str
    lag: int
    total: float
    tokens: int


class Gaps:
    """The gaps of one batch's groups. Every rank has the same."""

    def __init__(
        self, scored: Iterable[Scored], ranks: Ranks, newest: int, *, quantized: bool = False
    ) -> None:
        self.limits = _QUANTIZED if quantized else _PLAIN
        with ranks.together():
            own = json.dumps([_tally(*each, newest) for each in scored]).encode()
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
            _warn_if_it_stands_out(actor, self._by_actor, self.limits)

    def tallies(self) -> list[_Tally]:
        return [each for tallies in self._by_actor.values() for each in tallies]


class GapJudge:
    """Finds the actors whose gap shows other weights.

    Gaps depend on the model, the rate and the lag, so the only yardstick is other actors' groups.
    A fast actor can fill a whole batch, so earlier batches count where this one has too few.
    """

    def __init__(self) -> None:
        self._passed: deque[_Tally] = deque(maxlen=_REMEMBERED_GROUPS)
        # The gap for which each suspect was last refused.
        self._suspects: dict[str, float] = {}

    def judge(self, gaps: Gaps) -> dict[str, str]:
        """The actors to refuse, each with the evidence."""
        tallies, found = gaps.tallies(), {}
        for actor, lag in sorted({(each.actor, each.lag) for each in tallies}):
            own = [each for each in tallies if (each.actor, each.lag) == (actor, lag)]
            if evidence := self._find_evidence(own, tallies, gaps.limits):
                found[actor] = _mean(own), evidence
        for each in tallies:
            self._suspects.pop(each.actor, None)
        self._suspects |= {actor: gap for actor, (gap, _) in found.items()}
        # A batch with refused groups comes again, and is remembered then.
        if not found:
            self._passed.extend(tallies)
        return {actor: evidence for actor, (_, evidence) in found.items()}

    def _find_evidence(self, own: list[_Tally], batch: list[_Tally], limits: _Limits) -> str | None:
        actor, lag, gap = own[0].actor, own[0].lag, _mean(own)
        if gap <= limits.harmless:
            return None

        def comparable(tallies: Iterable[_Tally]) -> list[_Tally]:
            # Lag widens the gap, so only groups that are at least as old are compared.
            others = (each for each in tallies if each.actor not in {actor, *self._suspects})
            return [each for each in others if each.lag >= lag]

        peers = comparable(batch)
        if len(peers) < _LEAST_GROUPS_TO_COMPARE:
            peers += comparable(self._passed)
        evidence = f"logprobs that are {gap:.3g} a token from the trainer's"
        if not peers:
            is_as_before = gap > self._suspects.get(actor, math.inf) / 2
            return f"{evidence}, as before" if is_as_before else None
        if not _stands_out(own, peers, limits, is_suspect=actor in self._suspects):
            return None
        usual = statistics.median(_mean([each]) for each in peers)
        return f"{evidence}, against {usual:.3g} for the others"


def _stands_out(
    own: list[_Tally], peers: list[_Tally], limits: _Limits, *, is_suspect: bool
) -> bool:
    is_plain = is_suspect or _mean(own) > limits.of_another_model
    if len(peers) < _LEAST_GROUPS_TO_COMPARE and not is_plain:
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


def _tally(
    group: Group, rollout: Rollout, logprobs: Sequence[float] | torch.Tensor, newest: int
) -> _Tally:
    ours = logprobs.tolist() if hasattr(logprobs, "tolist") else logprobs
    if len(ours) != len(rollout.logprobs):
        raise InvalidError(f"{len(ours)} logprobs for {len(rollout.logprobs)} completion tokens")
    triples = zip(ours, rollout.logprobs, rollout.loss_mask, strict=True)
    gaps = [abs(own - theirs) for own, theirs, made in triples if made]
    return _Tally(group.index, group.actor, newest - group.version, sum(gaps), len(gaps))


def _mean(tallies: Sequence[_Tally]) -> float:
    return sum(each.total for each in tallies) / sum(each.tokens for each in tallies)


def _warn_if_it_stands_out(actor: str, by_actor: dict[str, list[_Tally]], limits: _Limits) -> None:
    own = by_actor[actor]
    gap = _mean(own)
    if gap <= limits.harmless or sum(each.tokens for each in own) < _LEAST_TOKENS:
        return
    # Lag widens the gap, so an actor is compared only with samples that are as old as its own.
    lag = max(each.lag for each in own)
    others = [
        _mean(as_old)
        for other, tallies in by_actor.items()
        if other != actor and (as_old := [each for each in tallies if each.lag >= lag])
    ]
    usual = statistics.median(others) if others else None
    if gap > limits.of_another_model or (usual is not None and gap > _TIMES_THE_OTHERS * usual):
        logger.warning(
            "the logprobs of actor %r are %.3g a token from the trainer's%s: check its engine",
            actor,
            gap,
            "" if usual is None else f", against {usual:.3g} for the others",
        )
