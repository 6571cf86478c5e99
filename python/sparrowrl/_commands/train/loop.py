"""The training loop. Under torchrun, every rank runs all of it."""

import logging
import math
import shlex
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from sparrowrl import (
    Batch,
    CancelledError,
    Group,
    InvalidError,
    RefusedError,
    SparrowError,
    Trainer,
    Version,
)
from sparrowrl._commands.train import checkpoints, evaluations, models, options, world
from sparrowrl._commands.train.learning import learn, rate_at, rewards_of
from sparrowrl._commands.train.policy import Policy
from sparrowrl._commands.train.reports import Reports, describe_batch
from sparrowrl._commands.train.room import require_room
from sparrowrl._commands.train.task import Task

_MAX_EMPTY_BATCHES_IN_A_ROW = 3
_LAST_LINE_SECONDS = 5.0

logger = logging.getLogger("sparrowrl.train")


def train(flags: Namespace, task: Task) -> None:
    logger.disabled = world.rank() > 0
    _check_without_weights(flags, task)
    flags.dir.mkdir(parents=True, exist_ok=True)
    with Reports(flags) as reports:
        reports.open()
        logger.info("loading %s, for %d prompts", flags.model, len(task.prompts))
        policy = _load_policy(flags)
        saved = checkpoints.load(flags.dir, policy, prompts=None)
        start = _starting_point(saved, task.prompts.fingerprint, flags.seed)
        last = flags.steps or start.prompts_since + math.ceil(len(task.prompts) / flags.batch_size)
        require_room(
            flags.dir,
            policy,
            done=start.step,
            last=last,
            save_every=flags.save_every,
            keep=flags.keep_checkpoints,
            eval_every=evaluations.every(flags, task),
        )
        with Trainer(
            flags.hub,
            policy.model,
            files=policy.files,
            quantize=flags.quantize,
            step=start.step,
            seed=flags.seed,
            max_attempts=flags.max_attempts,
            job_deadline=flags.job_deadline,
            in_flight=flags.in_flight,
            task=flags.task,
            encoding=flags.encoding,
            timeout=flags.timeout,
        ) as run:
            # A finished run is published too: its hub may be new, or have missed the last step.
            if start.step >= last:
                _say_it_is_over(flags, start.step, last)
            elif saved:
                run.load_state_dict(start.trainer)
                logger.info("resuming after step %d", start.step)
            else:
                logger.info("starting at step 1, as %s has no checkpoint", flags.dir)
            if flags.quantize:
                logger.info("the actors run the model in %s", flags.quantize)
            reports.begin(run, start.step, last)
            stop = threading.Event()
            batches = run.batches(
                task.prompts.stream(has_chat_template=task.has_chat_template),
                size=flags.batch_size,
                group=flags.group,
                max_lag=flags.max_lag,
                mean_lag=flags.mean_lag,
                temperature=flags.temperature,
                reward=task.rewards(task.prompts),
                keep=_rewards_differ if flags.skip_uniform else None,
                stop=stop,
                **task.sampling,
            )
            held_out = evaluations.Evaluations(flags, task, run, reports, last=last, stop=stop)
            steps = _Steps(flags, policy, run, reports, held_out, start, done=start.step)
            with _stopping_on_sigterm(stop):
                steps.take(_trainable(batches), last, stop)
            # A hub that resumed from its bucket may have lost the last version.
            if world.add_up(torch.tensor(int(_newest(run).step != steps.done))):
                run.publish(step=steps.done)
            newest = _newest(run).number
    if flags.quantize:
        saving = shlex.join(
            ["sparrow", "export", "latest", "-o", "FOLDER", "--dir", str(flags.dir)]
        )
        logger.info("to save the model unquantized: %s", saving)
    what = f"the model in {flags.quantize}" if flags.quantize else "the model"
    logger.info("done; to save %s: %s", what, _export_command(newest, flags.hub))
    held_out.tell_the_best()


def _check_without_weights(flags: Namespace, task: Task) -> None:
    if not flags.new_prompts:
        checkpoints.require_prompts(flags.dir, task.prompts.fingerprint)
    tokenizer, config = models.load_description(flags.model)
    task.fit_to(tokenizer, config)
    if lora := _lora_of(flags):
        models.try_adapters(config, lora)
    if switch := models.rope_switch(config):
        logger.warning(
            "this model's LongRoPE changes its frequencies beyond %d tokens, and engines differ in "
            "when: expect a logprob gap on longer rollouts, and with vLLM on all unless its "
            "max_model_len is %d",
            *(switch, switch),
        )


def _lora_of(flags: Namespace) -> models.Lora | None:
    if not flags.lora_rank:
        return None
    return models.Lora(
        flags.lora_rank, flags.lora_alpha or 2.0 * flags.lora_rank, flags.lora_targets or ()
    )


def _load_policy(flags: Namespace) -> Policy:
    return Policy(
        flags.model,
        learning_rate=flags.lr or (1e-5 if flags.lora_rank else 1e-6),
        weight_decay=flags.weight_decay,
        lora=_lora_of(flags),
        seed=flags.seed,
        keeps_start=flags.kl > 0,
        bf16=flags.precision == "bf16" if flags.precision else _gpu_has_bf16(),
        recompute=flags.recompute,
    )


def _starting_point(
    saved: checkpoints.Progress | None, prompts: str, seed: int
) -> checkpoints.Progress:
    if saved is None or saved.prompts == prompts:
        return saved or checkpoints.Progress(0, prompts, {})
    logger.info("the prompts have changed: beginning at their first, with the optimizer as it was")
    afresh = {
        "pass_number": saved.trainer["passes"],
        "read": 0,
        "unconsumed": [],
        "fingerprint": "",
        "seed": seed,
    }
    return saved._replace(prompts=prompts, trainer=saved.trainer | afresh, prompts_since=saved.step)


def _say_it_is_over(flags: Namespace, step: int, last: int) -> None:
    logger.info("%s is already at step %d: raise --steps to go on", flags.dir, step)
    if step > last:
        kept = ", ".join(str(checkpoints.step_of(each)) for each in checkpoints.existing(flags.dir))
        logger.warning(
            "the model that is published is that of step %d, not %d. For one of steps %s, run: "
            "sparrow export STEP --dir %s -o FOLDER. For any other, train with a new --dir",
            *(step, last, kept, shlex.quote(str(flags.dir))),
        )


def _export_command(version: int, hub: str | None) -> str:
    command = f"sparrow export {version} -o FOLDER"
    if not hub:
        return command
    # A URL holds a token, which stays out of logs.
    return f"{command} --hub {shlex.quote(hub) if hub.startswith('@') else 'URL'}"


@dataclass
class _Steps:
    flags: Namespace
    policy: Policy
    run: Trainer
    reports: Reports
    held_out: evaluations.Evaluations
    saved: checkpoints.Progress
    done: int
    # A step's log line needs its version's size, so it is kept while training goes on.
    unlogged: dict[str, Any] | None = None
    logged: dict[str, Any] | None = None

    def take(
        self, batches: Iterator[tuple[Batch, float]], last: int, stop: threading.Event
    ) -> None:
        flags, first, peak = self.flags, self.done, self.policy.learning_rate
        # The time spent on a batch before some of its groups were refused counts as waiting.
        lost, step_began = 0.0, time.monotonic()
        while self.done < last:
            began = time.monotonic()
            with self._saving_on_failure():
                self._evaluate_ahead()
                batch, waited = next(batches)
                _refuse_unrewarded(self.run, batch, is_first=self.done == first and not lost)
            # With no lag, actors idle while the trainer learns, so that is when they evaluate.
            self.held_out.begin(self.done)
            self.policy.learning_rate = rate_at(
                self.done + 1, last, peak=peak, warmup=flags.warmup_steps, decay=flags.lr_decay
            )
            if (learned := self._learn(batch)) is None:
                lost += time.monotonic() - began
                continue
            self.done += 1
            line = (
                {"step": self.done, "wait_seconds": lost + waited} | learned | describe_batch(batch)
            )
            due = (
                self.done == last
                or self.done % flags.save_every == 0
                or self.held_out.is_due(self.done)
            )
            with self._saving_on_failure():
                # A save, an evaluation or a batch with no lag would wait for the version anyway.
                self._publish(line, batch, step_began, behind=self._runs_ahead and not due)
                lost, step_began = 0.0, time.monotonic()
                # A save removes old checkpoints, so it must be known by then which is the best.
                self.held_out.conclude(wait=due)
                if due:
                    self._write_line()
                    self._evaluate_ahead()
            if due:
                self._save()
            # The signal may have reached only one rank.
            if world.add_up(torch.tensor(int(stop.is_set()))):
                stop.set()
        self.held_out.begin(self.done)
        self.held_out.conclude(wait=True)
        if world.rank() == 0 and self.done > first:
            checkpoints.prune(flags.dir, flags.keep_checkpoints)

    @property
    def _runs_ahead(self) -> bool:
        """Whether actors generate while the trainer learns."""
        return 0 not in (self.flags.max_lag, self.flags.mean_lag)

    def _evaluate_ahead(self) -> None:
        """Ahead of the batch that is submitted next, which keeps actors busy while it ends."""
        if self._runs_ahead:
            self.held_out.begin(self.done)

    def _learn(self, batch: Batch) -> dict[str, Any] | None:
        """The optimizer's wait for the last version to be read counts as publishing that one."""
        reads = self.run._behind  # noqa: SLF001
        before = reads.step_seconds
        learned = learn(self.run, self.policy, batch, self.flags)
        if learned and self.unlogged:
            learned["train_seconds"] -= reads.step_seconds - before
            self.unlogged["publish_seconds"] += reads.step_seconds - before
        return learned

    def _publish(
        self, line: dict[str, Any], batch: Batch, step_began: float, *, behind: bool
    ) -> None:
        began = time.monotonic()
        self._await_last_version()
        self._write_line()
        version = self.run.publish(behind=self.policy.optimizer if behind else False)
        self.unlogged = line | {
            "lag": version - 1 - min(group.version for group in batch),
            "publish_seconds": time.monotonic() - began,
            "tokens_per_second": line["tokens"] / (time.monotonic() - step_began),
            "train_tokens_per_second": line["tokens"] / line["train_seconds"],
            "time": time.time(),
        }
        self.reports.show_step(self.unlogged)
        self.reports.write_samples(self.done, batch)

    def _await_last_version(self) -> None:
        try:
            self.run.wait()
        except RefusedError:
            # A replaced hub may lack that version's parent. The next version makes up for both.
            if not self.run._hub_has_lost_versions(None):  # noqa: SLF001
                raise

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves on an error. Only for code that keeps the weights valid and fails on all ranks."""
        try:
            yield
        except SparrowError:
            if self.done > self.saved.step:
                self._save()
            with suppress(SparrowError):
                self._write_line(timeout=_LAST_LINE_SECONDS)
            raise

    def _write_line(self, timeout: float | None = None) -> None:
        line, self.unlogged = self.unlogged, None
        if line:
            self.logged = line | _describe_version(_newest(self.run, timeout), line["step"])
            self.reports.write_step(self.logged)

    def _save(self) -> None:
        digest = self.logged["digest"] if self.logged and self.logged["step"] == self.done else None
        # An export of the checkpoint has full precision, so it is not that version.
        digest = None if self.flags.quantize else digest
        state = self.run.state_dict() | {"step": self.done}
        progress = self.saved._replace(step=self.done, trainer=state, digest=digest)
        folder = checkpoints.save(
            self.flags.dir,
            self.policy,
            progress,
            keep=self.flags.keep_checkpoints,
            options=options.as_toml(self.flags),
        )
        logger.info("saved %s", folder)
        self.saved = progress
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
    except CancelledError:
        if stop.is_set():
            logger.info("ending on SIGTERM; the same command resumes the run")
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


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


def _is_rewarded(group: Group) -> bool:
    return len(rewards_of(group)) == len(group.rollouts)


def _rewards_differ(group: Group) -> bool:
    # A group that lacks rewards is kept, so that it can be refused.
    return len(set(rewards_of(group))) > 1 or not _is_rewarded(group)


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
