"""The training loop. Under torchrun, every rank runs all of it."""

import logging
import math
import shlex
import signal
import statistics
import threading
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from sparrowrl import Batch, Group, InvalidError, Rollout, SparrowError, Trainer, Version
from sparrowrl._commands.train import checkpoints, losses, world
from sparrowrl._commands.train.policy import Policy
from sparrowrl._commands.train.prompts import Prompts
from sparrowrl._commands.train.room import require_room
from sparrowrl._commands.train.step_log import open_log

Reward = Callable[[Group, Rollout], float]

_MAX_EMPTY_BATCHES_IN_A_ROW = 3
_LAST_LINE_SECONDS = 5.0

logger = logging.getLogger("sparrowrl.train")


def train(flags: Namespace, prompts: Prompts, reward: Reward | None) -> None:
    flags.dir.mkdir(parents=True, exist_ok=True)
    logger.disabled = world.rank() > 0
    with open_log(flags.dir) if world.rank() == 0 else nullcontext(lambda _: None) as log:
        logger.info("loading %s, for %d prompts", flags.model, len(prompts))
        policy = Policy(
            flags.model,
            learning_rate=flags.lr,
            bf16=flags.precision == "bf16" if flags.precision else _gpu_has_bf16(),
            recompute=flags.recompute,
        )
        rows = prompts.stream(has_chat_template=bool(policy.tokenizer.chat_template))
        saved = checkpoints.load(flags.dir, policy, prompts=prompts.fingerprint)
        step = saved.step if saved else 0
        last_step = flags.steps or math.ceil(len(prompts) / flags.batch_size)
        require_room(
            flags.dir,
            policy,
            done=step,
            last=last_step,
            save_every=flags.save_every,
            keep=flags.keep_checkpoints,
        )
        with Trainer(
            flags.hub,
            policy.model,
            tokenizer=policy.tokenizer,
            step=step,
            seed=flags.seed,
            in_flight=flags.in_flight,
            task=flags.task,
            encoding=flags.encoding,
            timeout=flags.timeout,
        ) as run:
            # A finished run is published too: its hub may be new, or have missed the last step.
            if step >= last_step:
                logger.info("%s is already at step %d: raise --steps to go on", flags.dir, step)
            elif saved:
                run.load_state_dict(saved.trainer)
                logger.info("resuming after step %d", step)
            else:
                logger.info("starting at step 1, as %s has no checkpoint", flags.dir)
            stop = threading.Event()
            batches = run.batches(
                rows,
                size=flags.batch_size,
                group=flags.group,
                max_lag=flags.max_lag,
                max_new_tokens=flags.max_new_tokens,
                temperature=flags.temperature,
                reward=reward and _naming_failures(reward),
                keep=_rewards_differ if flags.skip_uniform else None,
                stop=stop,
            )
            steps = _Steps(flags, prompts, policy, run, log, done=step, saved=step)
            with _stopping_on_sigterm(stop):
                steps.take(_trainable(batches), last_step, stop)
            # A hub that resumed from its bucket may have lost the last version.
            if world.add_up(torch.tensor(int(_newest(run).step != steps.done))):
                run.publish(step=steps.done)
            newest = _newest(run).number
        logger.info("done; to save the model: %s", _export_command(newest, flags.hub))


def _export_command(version: int, hub: str | None) -> str:
    command = f"sparrow export {version} -o FOLDER"
    if not hub:
        return command
    # A URL holds a token, which stays out of logs.
    return f"{command} --hub {shlex.quote(hub) if hub.startswith('@') else 'URL'}"


@dataclass
class _Steps:
    flags: Namespace
    prompts: Prompts
    policy: Policy
    run: Trainer
    log: Callable[[Mapping[str, object]], None]
    done: int
    saved: int
    # A step's log line needs its version's size, so it is kept while training goes on.
    unlogged: dict[str, Any] | None = None

    def take(
        self, batches: Iterator[tuple[Batch, float]], last: int, stop: threading.Event
    ) -> None:
        # The time spent on a batch before some of its groups were refused counts as waiting.
        first, lost = self.done, 0.0
        while self.done < last:
            began = time.monotonic()
            with self._saving_on_failure():
                batch, waited = next(batches)
                _refuse_unrewarded(self.run, batch, is_first=self.done == first and not lost)
            if (learned := _learn(self.run, self.policy, batch, self.flags)) is None:
                lost += time.monotonic() - began
                continue
            line = {"wait_seconds": lost + waited} | learned
            self.done, lost = self.done + 1, 0.0
            with self._saving_on_failure():
                self._write_line()
                began = time.monotonic()
                version = self.run.publish()
                line |= {"publish_seconds": time.monotonic() - began, "time": time.time()}
                self.unlogged = {"step": self.done} | line
                self.unlogged |= _describe_batch(batch, sampled_before=version)
                logger.info(_PROGRESS, self.unlogged)
                if due := self.done == last or self.done % self.flags.save_every == 0:
                    self._write_line()
            if due:
                self._save()
            # The signal may have reached only one rank.
            if world.add_up(torch.tensor(int(stop.is_set()))):
                stop.set()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves on an error. Only for code that keeps the weights valid and fails on all ranks."""
        try:
            yield
        except SparrowError:
            if self.done > self.saved:
                self._save()
            with suppress(SparrowError):
                self._write_line(timeout=_LAST_LINE_SECONDS)
            raise

    def _write_line(self, timeout: float | None = None) -> None:
        line, self.unlogged = self.unlogged, None
        if line:
            self.log(line | _describe_version(_newest(self.run, timeout), line["step"]))

    def _save(self) -> None:
        state = self.run.state_dict() | {"step": self.done}
        progress = checkpoints.Progress(self.done, self.prompts.fingerprint, state)
        keep = self.flags.keep_checkpoints
        logger.info("saved %s", checkpoints.save(self.flags.dir, self.policy, progress, keep=keep))
        self.saved = self.done
        world.barrier()  # torchrun ends every rank once one has exited


@contextmanager
def _stopping_on_sigterm(stop: threading.Event) -> Iterator[None]:
    """A second SIGTERM ends the process at once."""

    def ask_to_stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        stop.set()

    signal.signal(signal.SIGTERM, ask_to_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


_PROGRESS = (
    "step %(step)d: reward %(reward).3f, %(tokens)d tokens, trained in %(train_seconds).1f s"
)


def _learn(run: Trainer, policy: Policy, batch: Batch, flags: Namespace) -> dict[str, Any] | None:
    """None if groups were refused. The weights are then as they were, and the batch comes again."""
    if run.has_refused:
        return None
    began = time.monotonic()
    loss, logprobs = losses.accumulate_gradients(
        policy.model,
        [group.rollouts for group in batch],
        [_rewards(group) for group in batch],
        algorithm=flags.algorithm,
        temperature=flags.temperature,
        micro_batch_tokens=flags.micro_batch_tokens,
    )
    scored = ((batch.groups[g], batch.groups[g].rollouts[r], p) for (g, r), p in logprobs.items())
    gaps = run.logprob_gaps(scored, refuse=True)
    if run.has_refused:
        policy.discard_gradients()
        return None
    norm = policy.step()
    seconds = time.monotonic() - began
    return {"loss": loss, "gradient_norm": norm, "logprob_gaps": gaps, "train_seconds": seconds}


def _trainable(batches: Iterable[Batch]) -> Iterator[tuple[Batch, float]]:
    """The batches that have groups, each with the seconds spent waiting for it."""
    empty, began = 0, time.monotonic()
    for batch in batches:
        if batch:
            yield batch, time.monotonic() - began
            empty, began = 0, time.monotonic()
        elif (empty := empty + 1) == _MAX_EMPTY_BATCHES_IN_A_ROW:
            why = "every group's rewards were equal" if batch.rejected else batch.dropped[0].reason
            raise SparrowError(f"{empty} batches in a row had nothing to train on: {why}")


def _describe_batch(batch: Batch, *, sampled_before: int) -> dict[str, Any]:
    rollouts = [each for group in batch for each in group.rollouts]
    return {
        # Rejected groups count, or --skip-uniform would hide how well the model does.
        "reward": statistics.fmean(r for g in (*batch, *batch.rejected) for r in _rewards(g)),
        "groups": len(batch),
        "rejected": len(batch.rejected),
        "dropped": len(batch.dropped),
        "tokens": sum(sum(each.loss_mask) for each in rollouts),
        "share_truncated": statistics.fmean(each.finish_reason == "length" for each in rollouts),
        "lag": sampled_before - 1 - min(group.version for group in batch),
    }


def _newest(run: Trainer, timeout: float | None = None) -> Version:
    version = run.wait(timeout=timeout)
    assert version is not None
    return version


def _describe_version(version: Version, step: int) -> dict[str, Any]:
    """Each value is None if the step's own version was lost with its hub."""
    described = {
        "version": version.number,
        "digest": version.digest,
        "share_changed": version.changed / version.elements,
        "delta_bytes": version.delta_bytes,
    }
    return described if version.step == step else dict.fromkeys(described)


def _rewards(group: Group) -> list[float]:
    return [each.reward for each in group.rollouts if each.reward is not None]


def _is_rewarded(group: Group) -> bool:
    return len(_rewards(group)) == len(group.rollouts)


def _rewards_differ(group: Group) -> bool:
    # A group that lacks rewards is kept, so that it can be refused.
    return len(set(_rewards(group))) > 1 or not _is_rewarded(group)


def _naming_failures(reward: Reward) -> Reward:
    def checked(group: Group, rollout: Rollout) -> float:
        try:
            return reward(group, rollout)
        except SparrowError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise InvalidError(
                f"the reward raised {error!r} at {place.filename}:{place.lineno}, for the prompt "
                f"{group.prompt!r:.200} and the completion {rollout.text!r:.200}"
            ) from error

    return checked


def _refuse_unrewarded(run: Trainer, batch: Batch, *, is_first: bool) -> None:
    """Without --reward, a group with none is its actor's fault, unless no actor has sent any."""
    lacking = [group for group in batch if not _is_rewarded(group)]
    if is_first and len(lacking) == len(batch) and not batch.rejected:
        actor = lacking[0].actor
        raise InvalidError(f"actor {actor!r} sent a rollout with no reward: give --reward")
    for group in lacking:
        run.refuse(group, "a rollout with no reward")


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
