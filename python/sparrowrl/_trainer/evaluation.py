"""Samples held-out prompts on one version, beside the training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from sparrowrl._binding.version import Version
from sparrowrl._rollouts import Job
from sparrowrl._trainer.gathering import Gathering
from sparrowrl._trainer.groups import Batch, Dropped, Group
from sparrowrl._trainer.scoring import Scorer
from sparrowrl._trainer.submissions import Submissions, Wait

MOST_EVALUATED = 100_000

# Runs a function on rank 0, and gives every rank what it returned.
Together = Callable[[Callable[[], Batch | None]], Batch | None]


class Evaluation:
    """What Trainer.evaluate() returns. `version` is the one that all of its groups come from."""

    def __init__(self, version: Version, jobs: EvaluationJobs | None, together: Together) -> None:
        self.version = version
        self._jobs, self._together = jobs, together
        self._batch: Batch | None = None

    def done(self) -> bool:
        """Whether result() would return at once. It calls the rewards that need this thread."""
        if self._batch is None:
            self._batch = self._together(lambda: self._jobs.advance() if self._jobs else None)
        return self._batch is not None

    def result(self) -> Batch:
        """Waits for the groups and their rewards."""
        if self._batch is None:
            self._batch = self._together(lambda: self._jobs.finish() if self._jobs else None)
        assert self._batch is not None
        return self._batch


class EvaluationJobs:
    """Rank 0's side of an evaluation."""

    def __init__(
        self,
        submissions: Submissions,
        jobs: Mapping[int, Job],
        version: Version,
        scorer: Scorer,
        meanwhile: Callable[[], None],
    ) -> None:
        self._submissions, self._version, self._scorer = submissions, version, scorer
        self._meanwhile = meanwhile
        self._submission = submissions.submit(jobs, version.number)
        self._left = list(jobs)
        self._gathering = Gathering(submissions=submissions, scorer=scorer, meanwhile=meanwhile)
        scorer.look_ahead(self._untaken)

    def await_rollouts(self) -> None:
        wait = Wait()
        while len(self._submissions.arrivals(self._submission)) < len(self._submission.jobs):
            self._submissions.wait_briefly(self._submission, wait)
            self._meanwhile()
        # The outcomes stay here, so the hub can let go of them.
        self._submissions.release(self._submission)

    def advance(self) -> Batch | None:
        taken = self._gathering.take(self._untaken())
        self._left = [index for index in self._left if index not in taken]
        return None if self._left else self._end()

    def finish(self) -> Batch:
        self._gathering.gather(self._submission, self._left, room=len(self._left))
        self._left = []
        return self._end()

    def _untaken(self) -> list[Group | Dropped]:
        arrived = self._submissions.arrivals(self._submission)
        return [arrived[index] for index in self._left if index in arrived]

    def _end(self) -> Batch:
        self._scorer.close()
        self._submissions.release(self._submission)
        batch = self._gathering.batch()
        # A hub that was replaced may have lost the version, and been sent later weights.
        why = f"it ran on other weights than those of version {self._version.number}"
        others = [each for each in batch if each.digest != self._version.digest]
        lost = [Dropped(index=each.index, prompt=each.prompt, reason=why) for each in others]
        groups = tuple(each for each in batch if each.digest == self._version.digest)
        return replace(batch, groups=groups, dropped=(*batch.dropped, *lost))
