"""Fills each batch with the first groups to finish, and carries the others over."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field

from sparrowrl._binding.library import logger
from sparrowrl._trainer.gathering import Gathering
from sparrowrl._trainer.groups import Batch, Dropped, Group
from sparrowrl._trainer.pipeline import MOST_PROMPTS_PER_PLACE, Pipeline
from sparrowrl._trainer.submissions import Submission, Wait

# The library waits for one of the hub's batches, and the groups may come from any.
_POLL_MS = 20


@dataclass(kw_only=True)
class CarryingPipeline(Pipeline):
    mean_lag: int
    # The prompts that are in no batch yet, oldest first.
    _open: dict[int, Submission] = field(default_factory=dict)
    _versions_per_batch: int = 1

    def run(self) -> Generator[Batch, None, None]:
        self.scorer.look_ahead(self._arrived)
        try:
            while True:
                self._check_stop()
                self._submit_ahead(kept=0)
                if not self._open:
                    return
                position = self.position_of(self.newest_version())
                yield from self._offer(self._fill_as_they_finish(position))
                for used in [each for each in self._held if not self._is_open(each)]:
                    self._held.remove(used)
                    self.submissions.release(used)
                self.scorer.forget_all_but(self._arrived)
                published = self.position_of(self.newest_version()) - position
                self._versions_per_batch = max(published, 1)
        finally:
            self.scorer.close()
            for submission in self._held:
                self.submissions.release(submission)

    def _is_open(self, submission: Submission) -> bool:
        return any(self._open.get(index) is submission for index in submission.jobs)

    def _arrived(self) -> list[Group | Dropped]:
        """It is also called from the background."""
        waiting = self._open.copy()
        makers = {each.number: each for each in waiting.values()}
        found = {number: self.submissions.arrivals(each) for number, each in makers.items()}
        return [found[s.number][index] for index, s in waiting.items() if index in found[s.number]]

    def _prompts_for(self, groups: float) -> int:
        return math.ceil(groups / max(self._share_kept, 1 / MOST_PROMPTS_PER_PLACE))

    def _submit_ahead(self, *, kept: int) -> None:
        """By Little's law, the mean lag is the number of batches that wait behind the next."""
        ahead = min(self.mean_lag, self.max_lag // self._versions_per_batch)
        lacking = self._prompts_for((1 + ahead) * self.size - kept) - len(self._open)
        if not (jobs := self.feed.take(max(lacking, 0))):
            return
        newest, last = self.newest_version(), self._held[-1] if self._held else None
        is_small = last and len(last.jobs) < self._prompts_for(self.size)
        if last and is_small and last.min_version == newest and not jobs.keys() & last.jobs.keys():
            self.submissions.add(last, jobs)
        else:
            self._held.append(self.submissions.submit(jobs, newest))
        self._open |= dict.fromkeys(jobs, self._held[-1])

    def _due(self, position: int) -> set[int]:
        """The oldest prompts, as many as later batches could not take before they expire."""
        count, a_batch = 0, self._prompts_for(self.size)
        for place, submission in enumerate(self._open.values(), 1):
            versions_left = self.position_of(submission.min_version) + self.max_lag - position
            count = max(count, place - max(versions_left, 0) // self._versions_per_batch * a_batch)
        return set(list(self._open)[:count])

    def _fill_as_they_finish(self, position: int) -> Batch:
        gathering, due, wait = self._begin(), self._due(position), Wait()
        most = MOST_PROMPTS_PER_PLACE * self.size
        self.submissions.set_scoring(True)
        try:
            while self._open and len(gathering.groups) < self.size and gathering.count() < most:
                ready = self._drop_expired(self._arrived())
                room = self.size - len(gathering.groups)
                due &= self._open.keys()
                # Places are kept for the prompts that are due, however long those take.
                kept_for = set([index for index in self._open if index in due][:room])
                others = [each for each in ready if each.index not in due]
                chosen = [each for each in ready if each.index in kept_for]
                chosen += others[: room - len(kept_for)]
                for index in (taken := gathering.take(chosen)):
                    del self._open[index]
                if len(gathering.groups) < self.size:
                    self._submit_ahead(kept=len(gathering.groups))
                if not taken:
                    self._wait(gathering, wait, is_short=len(chosen) < min(room, len(self._open)))
        finally:
            self.submissions.set_scoring(False)
        if self.keep is not None:
            self._share_kept = (self._share_kept + len(gathering.groups) / gathering.count()) / 2
        if len(gathering.groups) < self.size and self._open:
            kept, seen = len(gathering.groups), gathering.count()
            logger.warning("only %d of %d groups were kept: a short batch", kept, seen)
        return gathering.batch()

    def _drop_expired(self, arrived: list[Group | Dropped]) -> list[Group | Dropped]:
        """Their prompts run again. It takes several versions for one batch, or a keep() that
        accepts more than it used to, for a group to expire."""
        expired = {g.index for g in arrived if isinstance(g, Group) and not self._is_usable(g)}
        if expired:
            logger.warning("generating %d groups again, which are beyond max_lag", len(expired))
        self.feed.put_back({index: self._open.pop(index).jobs[index] for index in expired})
        return [each for each in arrived if each.index not in expired]

    def _wait(self, gathering: Gathering, wait: Wait, *, is_short: bool) -> None:
        running = (s for index, s in self._open.items() if index not in s.outcomes)
        if is_short and (oldest := next(running, None)):
            self.submissions.wait_briefly(oldest, wait, milliseconds=_POLL_MS)
        else:
            gathering.await_rewards(wait, "some groups lack rewards")
        gathering.now_and_then()
