"""Waits for some of a submission's groups, and rewards and judges each as it arrives."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sparrowrl._binding.library import SLICE_MS, logger
from sparrowrl._trainer.groups import Batch, Dropped, Group
from sparrowrl._trainer.scoring import Scorer
from sparrowrl._trainer.submissions import Submission, Submissions, Wait

_REWARD_POLL_SECONDS = 0.01
_MEANWHILE_EVERY_SECONDS = 0.1


@dataclass(kw_only=True)
class Gathering:
    """One batch in the making."""

    submissions: Submissions
    scorer: Scorer
    keep: Callable[[Group], bool] | None = None
    meanwhile: Callable[[], None]
    groups: list[Group] = field(default_factory=list)
    rejected: list[Group] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    _reward_seconds: float = 0.0
    _meanwhile_due: float = 0.0

    def gather(
        self,
        submission: Submission,
        indices: Sequence[int],
        *,
        room: int,
        is_usable: Callable[[Group], bool] = lambda _: True,
    ) -> tuple[list[int], list[int]]:
        """Takes `indices` in order, until `room` are kept. Returns the unusable and the surplus.

        Surplus groups are not judged, so that the choice of groups stays unbiased.
        """
        wait, most = Wait(), len(self.groups) + room
        left, unusable = list(indices), list[int]()
        self.submissions.set_scoring(True)
        try:
            self.submissions.wait_briefly(submission, wait, milliseconds=1)
            # Whatever becomes of the others, these are needed.
            while needed := left[: most - len(self.groups) - len(unusable)]:
                arrived = self.submissions.arrivals(submission)
                ready = [arrived[index] for index in needed if index in arrived]
                stale = {g.index for g in ready if isinstance(g, Group) and not is_usable(g)}
                taken = self.take([each for each in ready if each.index not in stale]) | stale
                unusable += sorted(stale)
                left = [index for index in left if index not in taken]
                if len(ready) < len(needed):
                    self.submissions.wait_briefly(
                        submission, wait, milliseconds=1 if taken else SLICE_MS
                    )
                elif not taken:
                    self.await_rewards(wait, f"{len(ready)} groups lack rewards")
                if not taken:
                    self.now_and_then()
        finally:
            self.submissions.set_scoring(False)
        return unusable, left

    def take(self, outcomes: Sequence[Group | Dropped]) -> set[int]:
        """Sorts those whose rewards are known, and returns their indices."""
        began = time.monotonic()
        for each in outcomes:
            self.scorer.start(each)
        taken = set()
        for each in outcomes:
            if (outcome := self.scorer.finish(each, self.now_and_then)) is None:
                continue
            taken.add(outcome.index)
            if isinstance(outcome, Dropped):
                logger.warning("dropped prompt %d: %s", outcome.index, outcome.reason)
                self.dropped.append(outcome)
            else:
                is_kept = self.keep is None or self.keep(outcome)
                (self.groups if is_kept else self.rejected).append(outcome)
        self._reward_seconds += time.monotonic() - began
        return taken

    def await_rewards(self, wait: Wait, what: str) -> None:
        self.submissions.require_time_left(wait, what)
        began = time.monotonic()
        time.sleep(_REWARD_POLL_SECONDS)
        self._reward_seconds += time.monotonic() - began

    def count(self) -> int:
        return len(self.groups) + len(self.rejected) + len(self.dropped)

    def batch(self) -> Batch:
        return Batch(
            groups=tuple(sorted(self.groups, key=lambda each: each.index)),
            rejected=tuple(sorted(self.rejected, key=lambda each: each.index)),
            dropped=tuple(sorted(self.dropped, key=lambda each: each.index)),
            reward_seconds=self._reward_seconds,
            reward_failures=self.scorer.take_failures(),
        )

    def now_and_then(self) -> None:
        if not self._meanwhile_due:
            self._meanwhile_due = time.monotonic() + _MEANWHILE_EVERY_SECONDS
        elif time.monotonic() >= self._meanwhile_due:
            self.meanwhile()
            self._meanwhile_due = time.monotonic() + _MEANWHILE_EVERY_SECONDS
