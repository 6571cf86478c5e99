"""The arguments of `sparrow train`. Nothing here imports PyTorch until the prompts are read."""

from __future__ import annotations

import argparse
import functools
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparrowrl._binding.abi import ENCODINGS
from sparrowrl._binding.library import DEFAULT_TIMEOUT
from sparrowrl._commands.console import UsageError, positive_number, whole_number
from sparrowrl._commands.train.prompts import PROMPT_COLUMNS, Prompts
from sparrowrl._loading import load_function, require_packages

_NEEDED = ("torch", "transformers", "safetensors")
_EXAMPLE = """example:
  sparrow train --hub @run/trainer.url --dir train/ --model Qwen/Qwen3-0.6B \\
      --prompts sums.jsonl --reward math

On several GPUs, put `torchrun --nproc-per-node 8 -m sparrowrl` in the place of `sparrow`."""


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "train",
        help="train a model on the rollouts of a hub's actors",
        usage="sparrow train --model NAME --prompts SOURCE --dir DIR [options]",
        description="Trains a model with GRPO, RLOO or OPO on the rollouts of a hub's actors.\n"
        "The same command resumes from the newest checkpoint in DIR.",
        epilog=_EXAMPLE,
    )
    parser.set_defaults(run=_run)

    def add(flag: str, metavar: str | None, text: str, **options: Any) -> None:  # noqa: ANN401
        if metavar is None:
            section.add_argument(flag, action="store_true", help=text)
        else:
            text += " (default: %(default)s)" if "default" in options else ""
            section.add_argument(flag, metavar=metavar, help=text, **options)

    section = parser.add_argument_group("the run")
    add("--model", "NAME", "a Hugging Face name or a model folder", required=True)
    add("--dir", "DIR", "the folder for checkpoints and log.jsonl", type=Path, required=True)
    add("--hub", "URL", "the hub's trainer URL, or @FILE (default: $SPARROW_HUB)")
    add(
        "--steps",
        "N",
        "the step to stop at (default: one pass over the prompts)",
        type=whole_number(1),
    )
    add("--save-every", "N", "steps between checkpoints", type=whole_number(1), default=20)
    add(
        "--keep-checkpoints", "N", "how many of the newest to keep", type=whole_number(1), default=2
    )
    add("--seed", "N", "for the prompts' order and the samples", type=whole_number(0), default=0)
    add("--encoding", "NAME", "adaptive, varint or dense", choices=ENCODINGS, default="adaptive")
    add(
        "--timeout",
        "SECONDS",
        "the longest wait (default: an hour, and four for a batch)",
        type=positive_number,
    )

    section = parser.add_argument_group("prompts and rewards")
    add("--prompts", "SOURCE", "JSON Lines, JSON, CSV, Parquet, or a data set", required=True)
    add("--subset", "NAME", "the data set's configuration")
    add("--split", "NAME", "the data set's split (default: train)")
    add(
        "--prompt-column",
        "NAME",
        f"the prompts (default: the first of {', '.join(PROMPT_COLUMNS)})",
    )
    add("--system", "TEXT", "a system message for the prompts that have none")
    add("--raw", None, "continue text prompts as they are, with no chat template")
    add("--reward", "NAME", "math, or module:function (default: the actors send rewards)")
    add("--task", "NAME", "use only the actors that run this --task or --rollout")
    add("--answer-column", "NAME", "the right answers, for --reward math", default="answer")

    section = parser.add_argument_group("sampling")
    add("--batch-size", "N", "prompts a step", type=whole_number(1), default=64)
    add("--group", "N", "samples a prompt", type=whole_number(2), default=8)
    add("--max-new-tokens", "N", "the longest completion", type=whole_number(1), default=1024)
    add("--temperature", "T", "for sampling", type=positive_number, default=1.0)
    add("--max-lag", "N", "how many versions old a sample may be", type=whole_number(0), default=1)
    add("--in-flight", None, "let actors take a version in the middle of a rollout")
    add("--skip-uniform", None, "replace the groups whose rewards are all equal")

    section = parser.add_argument_group("learning")
    add("--algorithm", "NAME", "grpo, rloo or opo", choices=("grpo", "rloo", "opo"), default="grpo")
    add("--lr", "RATE", "AdamW's learning rate", type=positive_number, default=1e-6)
    add(
        "--micro-batch-tokens",
        "N",
        "tokens a pass, on each rank",
        type=whole_number(1),
        default=4096,
    )
    add("--recompute", None, "save memory by computing each layer again in the backward pass")
    add("--precision", "NAME", "bf16 or fp32 (default: bf16 on a GPU)", choices=("bf16", "fp32"))


def _run(flags: argparse.Namespace) -> None:
    # Checkpoints are saved atomically, so stopping at any moment needs no clean-up.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    require_packages("training", *_NEEDED, extra="train")
    if not (flags.hub or os.environ.get("SPARROW_HUB")):
        raise UsageError("name the hub with --hub @RUN/trainer.url, or in $SPARROW_HUB")
    if flags.raw and flags.system is not None:
        raise UsageError("--system needs the chat template, which --raw leaves out")
    if flags.reward not in (None, "math") and ":" not in flags.reward:
        raise UsageError(f"--reward is math or module:function, not {flags.reward!r}")
    if flags.reward == "math":
        require_packages("--reward math", "math_verify", extra="train")

    prompts = Prompts(
        flags.prompts,
        subset=flags.subset,
        split=flags.split,
        column=flags.prompt_column,
        answer_column=flags.answer_column if flags.reward == "math" else None,
        system=flags.system,
        raw=flags.raw,
        seed=flags.seed,
    )
    reward: Callable[..., float] | None = None
    if prompts.answer_column:
        from sparrowrl._commands.train import maths

        reward = functools.partial(maths.reward, prompts.answer_column)
    elif flags.reward is not None:
        reward = load_function(flags.reward)

    from transformers.utils.logging import disable_progress_bar

    from sparrowrl._commands.train import loop, world

    disable_progress_bar()  # type: ignore[no-untyped-call]
    with world.joined(flags.timeout or DEFAULT_TIMEOUT):
        loop.train(flags, prompts, reward)
