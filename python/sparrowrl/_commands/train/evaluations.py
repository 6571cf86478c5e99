"""A run's held-out evaluations. At most one is under way, and its step has a checkpoint."""

import hashlib
import logging
import shlex
import threading
import time
from argparse import Namespace

import torch

from sparrowrl import Evaluation, Trainer
from sparrowrl._commands.train import checkpoints, world
from sparrowrl._commands.train.reports import Reports, describe_batch
from sparrowrl._commands.train.task import Task

# With more prompts missing than this, a mean says too little to choose the best by.
_MOST_SHARE_DROPPED = 0.1

logger = logging.getLogger("sparrowrl.train")


class Evaluations:
    def __init__(
        self,
        flags: Namespace,
        task: Task,
        run: Trainer,
        reports: Reports,
        *,
        last: int,
        stop: threading.Event,
    ) -> None:
        self._flags, self._run, self._reports, self._last = flags, run, reports, last
        self._every = every(flags, task)
        self._begun: int | None = None
        self._running: Evaluation | None = None
        self._at_the_start: float | None = None
        if task.held_out:
            self._rows = task.held_out.in_order(has_chat_template=task.has_chat_template)
            self._how = task.sampling | {
                "group": flags.eval_group,
                "temperature": flags.eval_temperature,
            }
            described = repr((task.held_out.fingerprint, self._how, flags.reward, flags.system))
            self._kind = hashlib.sha256(described.encode()).hexdigest()
            self._how |= {"reward": task.rewards(task.held_out), "stop": stop}

    def is_due(self, step: int) -> bool:
        return bool(self._every) and (step % self._every == 0 or step == self._last)

    def begin(self, step: int) -> None:
        """Begins the newest version's, unless it is not due or has been begun."""
        if step == self._begun or not self.is_due(step):
            return
        self.conclude(wait=True)
        self._begun = step
        known = checkpoints.evaluation_of(checkpoints.path_of(self._flags.dir, step))
        if world.add_up(torch.tensor(int(known is None or known[0] != self._kind))):
            self._began_at = time.monotonic()
            self._running = self._run.evaluate(self._rows, **self._how)

    def conclude(self, *, wait: bool) -> None:
        """Records the one under way, if it has ended."""
        if self._running is None or not (wait or self._running.done()):
            return
        batch, version, step = self._running.result(), self._running.version, self._begun or 0
        self._running = None
        line = {"step": step, "version": version.number, "digest": version.digest} | describe_batch(
            batch
        )
        line |= {"seconds": time.monotonic() - self._began_at, "time": time.time()}
        reward: float | None = line["reward"]  # type: ignore[assignment]
        self._reports.write_evaluation(line)
        self._reports.write_samples(step, batch, held_out=True)
        self._run.plot(step, evaluation=reward)
        if reward is None or len(batch.dropped) > _MOST_SHARE_DROPPED * len(self._rows):
            logger.warning(
                "the evaluation of step %d does not count: %d of its %d prompts have rewards",
                *(step, 0 if reward is None else len(batch), len(self._rows)),
            )
            reward = None
        else:
            logger.info("evaluated step %d, version %d: reward %.3f", step, version.number, reward)
        if step == 0:
            self._at_the_start = reward
        if world.rank() == 0 and (folder := checkpoints.path_of(self._flags.dir, step)).is_dir():
            checkpoints.note_evaluation(folder, self._kind, reward)

    def tell_the_best(self) -> None:
        if not (best := checkpoints.best(self._flags.dir)):
            return
        command = f"sparrow export best --dir {shlex.quote(str(self._flags.dir))} -o FOLDER"
        logger.info("the best checkpoint is of step %d: %s", checkpoints.step_of(best), command)
        _, reward = checkpoints.evaluation_of(best) or ("", None)
        if reward is not None and self._at_the_start is not None and reward < self._at_the_start:
            logger.warning(
                "the starting model did better: %.3f to %.3f", self._at_the_start, reward
            )


def every(flags: Namespace, task: Task) -> int:
    """Zero if there are none."""
    return int(flags.eval_every or flags.save_every) if task.held_out else 0
