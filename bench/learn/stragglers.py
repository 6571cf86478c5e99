"""An engine whose jobs have the long tail that real ones have. The task's own are all short."""

import random
import threading
import time
from collections.abc import Sequence

import counting

from sparrowrl import Job, Rollout
from sparrowrl.engines.transformers import TransformersEngine

MEDIAN_SECONDS, SIGMA, MOST_SECONDS = 2.0, 1.0, 30.0


class Straggling(TransformersEngine):
    capacity = 16
    _one_at_a_time = threading.Lock()

    def generate(self, job: Job) -> Sequence[Rollout]:
        """Wrong answers take twice as long, so that finishing early is tied to the reward."""
        with self._one_at_a_time:
            made = super().generate(job)
        wrong = sum(not counting.is_right(job.fields["answer"], each.text) for each in made)
        seconds = MEDIAN_SECONDS * random.Random(job.seed).lognormvariate(0, SIGMA)
        time.sleep(min(seconds * (1 + wrong / len(made)), MOST_SECONDS))
        return made
