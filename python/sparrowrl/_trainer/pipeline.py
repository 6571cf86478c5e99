"""Submits batches ahead within the lag bound, rewards them, and replaces rejected groups."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

from sparrowrl._binding.library import logger
from sparrowrl._errors import CancelledError, InvalidError
from sparrowrl._rollouts import Rollout, amended
from sparrowrl._trainer.groups import Batch, Dropped, Group
from sparrowrl._trainer.prompt_feed import Feed
from sparrowrl._trainer.submissions import Submission, Submissions

# A batch stops replacing rejected groups once it has used this many times its size in prompts.
_MOST_PROMPTS_PER_PLACE = 16


@dataclass(kw_only=True)
class Pipeline:
    submissions: Submissions
    feed: Feed
    size: int
    max_lag: int
    reward: Callable[[Group, Rollout], float] | None
    keep: Callable[[Group], bool] | None
    stop: threading.Event
    newest_version: Callable[[], int]
    # Differences between these count versions, which those between numbers may not.
    position_of: Callable[[int], int]
    while_waiting: Callable[[], None]
    # By the prompt's index, what the caller has found wrong in the batch that was yielded last.
    refusals: dict[int, str]
    _share_kept: float = 1.0
    # Those that made that batch. The hub keeps them until none of its groups can be refused.
    _held: list[Submission] = field(default_factory=list)

    def run(self) -> Generator[Batch, None, None]:
        pending: deque[Submission] = deque()
        versions_per_batch = 1
        try:
            while True:
                self._check_stop()
                newest = self.newest_version()
                # A batch asks only for a version that exists, so it never waits on the caller.
                while len(pending) <= self.max_lag // versions_per_batch and (
                    jobs := self.feed.take(self._enough_for(self.size))
                ):
                    pending.append(self.submissions.submit(jobs, newest))
                if not pending:
                    return
                self._held.append(pending.popleft())
                position = self.position_of(newest)
                batch = self._fill(self._held[0], oldest=position - self.max_lag)
                self.feed.consume(each.index for each in (*batch, *batch.rejected))
                self.feed.consume(each.index for each in batch.dropped)
                yield batch
                while self.refusals:
                    batch = self._replace_refused(batch, oldest=position - self.max_lag)
                    yield batch
                while self._held:
                    self.submissions.release(self._held.pop())
                versions_per_batch = max(self.position_of(self.newest_version()) - position, 1)
        finally:
            for submission in (*self._held, *pending):
                self.submissions.release(submission)

    def _check_stop(self) -> None:
        if self.stop.is_set():
            raise CancelledError("stopped before the next batch")

    def _meanwhile(self) -> None:
        self._check_stop()
        self.while_waiting()

    def _enough_for(self, places: int) -> int:
        """Prompts to submit to fill `places`, plus one standard deviation, as retries are slow."""
        spare = math.sqrt(places * (1 - self._share_kept))
        likely = (places + spare) / max(self._share_kept, 1 / _MOST_PROMPTS_PER_PLACE)
        return min(math.ceil(likely), _MOST_PROMPTS_PER_PLACE * self.size)

    def _fill(self, submission: Submission, *, oldest: int) -> Batch:
        groups: list[Group] = []
        rejected: list[Group] = []
        dropped: list[Dropped] = []
        share_before = self._share_kept
        while submission.awaited:
            jobs = submission.awaited
            for index, outcome in self._collect(submission, oldest).items():
                # Surplus prompts go back unjudged, so that the choice of groups stays unbiased.
                if len(groups) == self.size:
                    self.feed.put_back({index: jobs[index]})
                else:
                    self._sort(outcome, groups, rejected, dropped)
            if self.keep is None:
                break
            seen = len(groups) + len(rejected) + len(dropped)
            self._share_kept = (share_before + len(groups) / seen) / 2
            allowed = _MOST_PROMPTS_PER_PLACE * self.size - seen
            if len(groups) < self.size and allowed <= 0:
                logger.warning("only %d of %d groups were kept: a short batch", len(groups), seen)
            if more := self.feed.take(min(self._enough_for(self.size - len(groups)), allowed)):
                self.submissions.add(submission, more)
        return Batch(groups=tuple(groups), rejected=tuple(rejected), dropped=tuple(dropped))

    def _replace_refused(self, batch: Batch, *, oldest: int) -> Batch:
        groups = [each for each in batch if each.index not in self.refusals]
        rejected, dropped = list(batch.rejected), list(batch.dropped)
        for group in batch:
            if (found := self.refusals.pop(group.index, None)) is not None:
                maker = next(each for each in reversed(self._held) if group.index in each.jobs)
                self.submissions.refuse(maker, group.index, group.actor, found)
        for submission in [each for each in self._held if each.awaited]:
            for outcome in self._collect(submission, oldest).values():
                self._sort(outcome, groups, rejected, dropped)
        groups.sort(key=lambda each: each.index)
        return Batch(groups=tuple(groups), rejected=tuple(rejected), dropped=tuple(dropped))

    def _sort(
        self,
        outcome: Group | Dropped,
        groups: list[Group],
        rejected: list[Group],
        dropped: list[Dropped],
    ) -> None:
        if isinstance(outcome, Dropped):
            logger.warning("dropped prompt %d: %s", outcome.index, outcome.reason)
            dropped.append(outcome)
        else:
            group = self._rewarded(outcome)
            (groups if self.keep is None or self.keep(group) else rejected).append(group)

    def _collect(self, submission: Submission, oldest: int) -> dict[int, Group | Dropped]:
        jobs = submission.awaited
        outcomes = self.submissions.collect(submission, self._meanwhile)
        if stale := {
            index: jobs[index]
            for index, each in outcomes.items()
            if isinstance(each, Group) and self.position_of(each.version) < oldest
        }:
            logger.warning(
                "generating %d groups again: several versions were published for one batch, "
                "which put them beyond max_lag",
                len(stale),
            )
            self._held.append(self.submissions.submit(stale, self.newest_version()))
            outcomes |= self.submissions.collect(self._held[-1], self._meanwhile)
        return outcomes

    def _rewarded(self, group: Group) -> Group:
        def rewarded(rollout: Rollout) -> Rollout:
            if self.reward is None or rollout.reward is not None:
                return rollout
            value = self.reward(group, rollout)
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise InvalidError(
                    f"the reward for prompt {group.index} is {value!r}, not a finite number"
                )
            return amended(rollout, reward=float(value))

        return replace(group, rollouts=tuple(map(rewarded, group.rollouts)))
