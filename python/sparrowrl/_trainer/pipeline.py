"""Submits batches ahead within the lag bound, rewards them, and replaces rejected groups."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from sparrowrl._binding.library import logger
from sparrowrl._errors import CancelledError
from sparrowrl._trainer.gathering import Gathering
from sparrowrl._trainer.groups import Batch, Dropped, Group
from sparrowrl._trainer.prompt_feed import Feed
from sparrowrl._trainer.scoring import Scorer
from sparrowrl._trainer.submissions import Submission, Submissions

# A batch stops replacing rejected groups once it has used this many times its size in prompts.
MOST_PROMPTS_PER_PLACE = 16


@dataclass(kw_only=True)
class Pipeline:
    submissions: Submissions
    feed: Feed
    size: int
    max_lag: int
    scorer: Scorer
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
        self.scorer.look_ahead(lambda: self._sure_to_be_judged(tuple(pending)))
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
                batch = self._fill(self._held[0])
                yield from self._offer(batch)
                while self._held:
                    self.submissions.release(self._held.pop())
                self.scorer.forget_all_but(lambda: self._sure_to_be_judged(tuple(pending)))
                versions_per_batch = max(self.position_of(self.newest_version()) - position, 1)
        finally:
            self.scorer.close()
            for submission in (*self._held, *pending):
                self.submissions.release(submission)

    def _offer(self, batch: Batch) -> Generator[Batch, None, None]:
        """Yields the batch, and again for as long as the caller refuses some of it."""
        self.feed.consume(each.index for each in (*batch, *batch.rejected))
        self.feed.consume(each.index for each in batch.dropped)
        yield batch
        while self.refusals:
            batch = self._replace_refused(batch)
            yield batch

    def _sure_to_be_judged(self, submissions: Sequence[Submission]) -> list[Group | Dropped]:
        found: list[Group | Dropped] = []
        for each in submissions:
            arrived = self.submissions.arrivals(each)
            found += [arrived[index] for index in list(each.jobs)[: self.size] if index in arrived]
        return found

    def _is_usable(self, group: Group) -> bool:
        newest = self.position_of(self.newest_version())
        return self.position_of(group.version) >= newest - self.max_lag

    def _check_stop(self) -> None:
        if self.stop.is_set():
            raise CancelledError("stopped before the next batch")

    def _meanwhile(self) -> None:
        self._check_stop()
        self.while_waiting()

    def _enough_for(self, places: int) -> int:
        """Prompts to submit to fill `places`, plus one standard deviation, as retries are slow."""
        spare = math.sqrt(places * (1 - self._share_kept))
        likely = (places + spare) / max(self._share_kept, 1 / MOST_PROMPTS_PER_PLACE)
        return min(math.ceil(likely), MOST_PROMPTS_PER_PLACE * self.size)

    def _fill(self, submission: Submission) -> Batch:
        gathering = self._begin()
        share_before, jobs = self._share_kept, dict(submission.jobs)
        while jobs:
            surplus = self._gather(gathering, submission, list(jobs))
            self.feed.put_back({index: jobs[index] for index in surplus})
            if self.keep is None:
                break
            kept, seen = len(gathering.groups), gathering.count()
            self._share_kept = (share_before + kept / seen) / 2
            allowed = MOST_PROMPTS_PER_PLACE * self.size - seen
            if kept < self.size and allowed <= 0:
                logger.warning("only %d of %d groups were kept: a short batch", kept, seen)
            if jobs := self.feed.take(min(self._enough_for(self.size - kept), allowed)):
                self.submissions.add(submission, jobs)
        return gathering.batch()

    def _replace_refused(self, batch: Batch) -> Batch:
        gathering = self._begin()
        gathering.groups += [each for each in batch if each.index not in self.refusals]
        gathering.rejected += batch.rejected
        gathering.dropped += batch.dropped
        makers = {index: each for each in self._held for index in each.jobs}
        refused = [each for each in batch if each.index in self.refusals]
        for group in refused:
            found = self.refusals.pop(group.index)
            self.submissions.refuse(makers[group.index], group.index, group.actor, found)
        for submission in list(self._held):
            if indices := [each.index for each in refused if makers[each.index] is submission]:
                self._gather(gathering, submission, indices)
        return gathering.batch()

    def _begin(self) -> Gathering:
        return Gathering(
            submissions=self.submissions,
            scorer=self.scorer,
            keep=self.keep,
            meanwhile=self._meanwhile,
        )

    def _gather(
        self, gathering: Gathering, submission: Submission, indices: list[int]
    ) -> list[int]:
        """Returns the surplus."""
        stale, surplus = gathering.gather(
            submission,
            indices,
            room=self.size - len(gathering.groups),
            is_usable=self._is_usable,
        )
        if stale:
            logger.warning(
                "generating %d groups again: several versions were published for one batch, "
                "which put them beyond max_lag",
                len(stale),
            )
            jobs = {index: submission.jobs[index] for index in stale}
            self._held.append(self.submissions.submit(jobs, self.newest_version()))
            gathering.gather(self._held[-1], stale, room=len(stale))
        return surplus
