"""Where rank 0 tells how a run is going: its files, the terminal, TensorBoard and W&B."""

import logging
import os
import statistics
import sys
import uuid
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sparrowrl import Batch, SparrowError, Trainer
from sparrowrl._commands.train import options, world
from sparrowrl._commands.train.learning import rewards_of
from sparrowrl._commands.train.step_log import open_log, read_rewards

_NOT_PLOTTED = ("step", "time", "version")

logger = logging.getLogger("sparrowrl.train")


class Reports(ExitStack):
    """Entering it locks the run's folder. On other ranks than 0 it does nothing."""

    def __init__(self, flags: Namespace) -> None:
        super().__init__()
        self._flags = flags
        self._files: dict[str, Callable[[Mapping[str, object]], None]] = {}
        self._charts: list[Callable[[int, dict[str, float]], None]] = []
        self._bar: Any = None
        self._shown: dict[str, str] = {}

    def open(self) -> None:
        if world.rank() == 0:
            self._files["log.jsonl"] = self.enter_context(open_log(self._flags.dir))
            if self._flags.wandb:
                self._open_wandb()

    def begin(self, run: Trainer, done: int, last: int) -> None:
        flags = self._flags
        if world.rank() > 0:
            return
        saved = flags.dir / options.SAVED_AS
        if not (flags.config and saved.exists() and saved.samefile(flags.config)):
            draft = saved.with_name(f".{saved.name}")
            draft.write_text(options.as_toml(flags), encoding="utf-8", errors="replace")
            draft.rename(saved)
        for curve, name in (("reward", "log.jsonl"), ("evaluation", "eval.jsonl")):
            for step, reward in read_rewards(flags.dir / name, done).items():
                run.plot(step, **{curve: reward})
        if flags.tensorboard:
            self._open_tensorboard(done)
        if sys.stderr.isatty() and flags.log != "json" and done < last:
            self.enter_context(logging_redirect_tqdm())
            bar = tqdm(total=last, initial=done, unit="step", dynamic_ncols=True, smoothing=0.1)
            self._bar = self.enter_context(bar)

    def show_step(self, line: Mapping[str, Any]) -> None:
        """Called at once, where write_step() waits for the version's size."""
        waits = (
            f", rewards took {line['reward_seconds']:.1f} s"
            if line["reward_seconds"] >= 0.05
            else ""
        )
        logger.info(
            "step %d: reward %.3f, %d tokens, trained in %.1f s%s",
            *(line["step"], line["reward"], line["tokens"], line["train_seconds"], waits),
        )
        self._show(reward=line["reward"])
        if self._bar is not None:
            self._bar.update()

    def write_step(self, line: Mapping[str, Any]) -> None:
        self._write("log.jsonl", line)
        self._chart("train", line)

    def write_evaluation(self, line: Mapping[str, Any]) -> None:
        self._write("eval.jsonl", line)
        self._chart("eval", line)
        if line["reward"] is not None:
            self._show(eval=line["reward"])

    def write_samples(self, step: int, batch: Batch, *, held_out: bool = False) -> None:
        for group in batch.groups[: self._flags.samples]:
            completions = [
                {"text": each.text, "reward": each.reward, "finish_reason": each.finish_reason}
                | {"rewards": {name: values[n] for name, values in group.scores.items()}}
                for n, each in enumerate(group.rollouts)
            ]
            about = {
                "step": step,
                "held_out": held_out,
                "version": group.version,
                "actor": group.actor,
            }
            self._write(
                "samples.jsonl", about | {"prompt": group.prompt, "completions": completions}
            )

    def _write(self, name: str, line: Mapping[str, object]) -> None:
        if world.rank() == 0:
            if name not in self._files:
                self._files[name] = self.enter_context(open_log(self._flags.dir, name))
            self._files[name](line)

    def _show(self, **values: float) -> None:
        self._shown |= {name: f"{value:.3f}" for name, value in values.items()}
        if self._bar is not None:
            self._bar.set_postfix(self._shown, refresh=False)

    def _chart(self, prefix: str, line: Mapping[str, Any]) -> None:
        values = {f"{prefix}/{n}": v for n, v in line.items() if n not in _NOT_PLOTTED}
        values |= {f"{prefix}/rewards/{name}": value for name, value in line["rewards"].items()}
        # Actors come and go, and each would leave a chart behind.
        if gaps := line.get("logprob_gaps"):
            values[f"{prefix}/logprob_gap"] = max(gaps.values())
        for chart in self._charts:
            chart(line["step"], {n: v for n, v in values.items() if isinstance(v, int | float)})

    def _open_tensorboard(self, done: int) -> None:
        from torch.utils import tensorboard

        # Purging hides the steps that a resumed run repeats.
        writer: Any = tensorboard.SummaryWriter(
            self._flags.dir / "tensorboard", purge_step=done + 1
        )
        self.enter_context(writer)

        def chart(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        self._charts.append(chart)

    def _open_wandb(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        known = self._flags.dir / "wandb-id"
        if not known.exists() or not known.read_text().strip():
            known.write_text(uuid.uuid4().hex + "\n")
        try:
            run = wandb.init(
                project=self._flags.wandb,
                id=known.read_text().strip(),
                resume="allow",
                dir=self._flags.dir,
                config=options.as_table(self._flags),
                # It would upload the command line, which may hold the hub's token.
                settings=wandb.Settings(console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise SparrowError(f"cannot log to Weights & Biases: {error}") from error
        self.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))
        # Its own step only grows, while an evaluation comes late and a resume goes back.
        run.define_metric("*", step_metric="step")
        self._charts.append(lambda step, values: run.log({"step": step, **values}))


def describe_batch(batch: Batch) -> dict[str, Any]:
    # Rejected groups count, or --skip-uniform would hide how well the model does.
    judged = (*batch, *batch.rejected)
    lengths = [sum(each.loss_mask) for group in batch for each in group.rollouts]
    scores: dict[str, list[float]] = {}
    for name, values in (each for group in judged for each in group.scores.items()):
        scores.setdefault(name, []).extend(value for value in values if value is not None)
    return {
        "reward": _mean([each for group in judged for each in rewards_of(group)]),
        "rewards": {name: _mean(values) for name, values in scores.items()},
        "reward_seconds": batch.reward_seconds,
        "reward_failures": batch.reward_failures,
        "groups": len(batch),
        "rejected": len(batch.rejected),
        "dropped": len(batch.dropped),
        "tokens": sum(lengths),
        "mean_length": _mean(lengths),
        "max_length": max(lengths, default=None),
        "share_truncated": _mean(
            [each.finish_reason == "length" for g in batch for each in g.rollouts]
        ),
    }


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
