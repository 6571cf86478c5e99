"""`sparrow train` up to its loop: all that can be found wrong before the model loads."""

from __future__ import annotations

import argparse
import logging
import os
import signal

from sparrowrl._binding.library import DEFAULT_TIMEOUT, call, to_text
from sparrowrl._commands.console import UsageError
from sparrowrl._commands.train import options
from sparrowrl._commands.train.task import Task
from sparrowrl._errors import FileError, UnreachableError, WaitTimeoutError
from sparrowrl._loading import require_packages

_NEEDED = ("torch", "transformers", "safetensors")
_URL_CHECK_MS = 3000
_EXAMPLE = """example:
  sparrow train --hub @run/trainer.url --dir train/ --model Qwen/Qwen3-0.6B \\
      --prompts sums.jsonl --reward math

On several GPUs, put `torchrun --nproc-per-node 8 -m sparrowrl` in the place of `sparrow`."""

logger = logging.getLogger("sparrowrl.train")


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
    options.add_flags(parser)


def _run(given: argparse.Namespace) -> None:
    # Checkpoints are saved atomically, so stopping at any moment needs no clean-up.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    require_packages("training", *_NEEDED, extra="train")
    flags = options.resolve(given)
    _check_together(flags)
    for package, flag, is_used in (
        ("peft", "--lora-rank", flags.lora_rank),
        ("tensorboard", "--tensorboard", flags.tensorboard),
        ("wandb", "--wandb", flags.wandb),
    ):
        if is_used:
            require_packages(flag, package, extra="train" if package == "peft" else package)
    task = Task(flags)
    _check_url(flags.hub)

    from transformers.utils.logging import disable_progress_bar

    from sparrowrl._commands.train import loop, world

    disable_progress_bar()  # type: ignore[no-untyped-call]
    with world.joined(flags.timeout or DEFAULT_TIMEOUT):
        loop.train(flags, task)


def _check_together(flags: argparse.Namespace) -> None:
    has_template_options = flags.tools or flags.chat_template_kwargs
    is_evaluated = flags.eval_prompts or flags.eval_split
    for is_wrong, complaint in (
        (
            not (flags.hub or os.environ.get("SPARROW_HUB")),
            "name the hub with --hub @RUN/trainer.url, or in $SPARROW_HUB",
        ),
        (
            flags.raw and flags.system is not None,
            "--system needs the chat template, which --raw leaves out",
        ),
        (
            flags.raw and has_template_options,
            "--tools and --chat-template-kwargs need the chat template, which --raw leaves out",
        ),
        (flags.top_k == 1, "--top-k 1 makes a group's samples all alike, so nothing is learned"),
        ((flags.mean_lag or 0) > flags.max_lag, "--mean-lag is more than --max-lag"),
        (flags.mini_batches > flags.batch_size, "--mini-batches is more than --batch-size"),
        (
            (flags.length_penalty_tokens or 0) > flags.max_new_tokens,
            "--length-penalty-tokens is more than --max-new-tokens",
        ),
        (
            flags.length_penalty != 1 and not flags.length_penalty_tokens,
            "--length-penalty needs --length-penalty-tokens",
        ),
        (
            (flags.lora_alpha or flags.lora_targets) and not flags.lora_rank,
            "--lora-alpha and --lora-targets need --lora-rank",
        ),
        (
            flags.eval_every and not is_evaluated,
            "--eval-every needs --eval-prompts or --eval-split",
        ),
        (
            flags.eval_group > 1 and not flags.eval_temperature,
            "--eval-group needs an --eval-temperature above 0, as greedy samples are all alike",
        ),
    ):
        if is_wrong:
            raise UsageError(complaint)


def _check_url(hub: str | None) -> None:
    try:
        call("spw_check_trainer_url", to_text(hub), _URL_CHECK_MS)
    except (FileError, UnreachableError, WaitTimeoutError) as error:
        # The hub may be starting, and has until the model is loaded.
        logger.warning("%s; trying again once the model has loaded", error)
