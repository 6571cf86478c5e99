"""`sparrow export --dir`: a model folder from a trainer's checkpoints. C exports all others."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from pathlib import Path

from sparrowrl._commands.console import UsageError
from sparrowrl._loading import require_packages
from sparrowrl._signals import Signalled, raising_on


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "export",
        help="save a trainer's checkpoint as a model folder",
        usage="sparrow export latest|best|STEP --dir TRAIN -o OUT",
        description="Saves a checkpoint of `sparrow train` as a Hugging Face folder, with no hub.",
        epilog="example:\n  sparrow export best --dir train/ -o model/",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("which", metavar="latest|best|STEP")
    parser.add_argument(
        "--dir", metavar="TRAIN", type=Path, required=True, help="the trainer's --dir"
    )
    parser.add_argument(
        "-o", dest="out", metavar="OUT", type=Path, required=True, help="a new or empty folder"
    )
    parser.add_argument(
        "--model", metavar="NAME", help="the model that the run began from, if it is needed"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _run(flags: argparse.Namespace) -> None:
    if flags.which not in ("latest", "best") and not flags.which.isdecimal():
        raise UsageError(f"a checkpoint is latest, best or a step's number, not {flags.which!r}")
    require_packages(
        "exporting a checkpoint", "torch", "transformers", "safetensors", extra="train"
    )

    from transformers.utils.logging import disable_progress_bar

    from sparrowrl._commands.train import exporting

    disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        # Unwinding removes the unfinished folder.
        with raising_on(signal.SIGINT, signal.SIGTERM):
            chosen = exporting.choose(flags.dir, flags.which)
            step, digest = exporting.export(chosen, flags.out, flags.model)
    except Signalled as stopped:
        sys.exit(128 + stopped.number)
    print(
        json.dumps({"step": step, "digest": digest})
        if flags.json
        else f"step {step}: digest {digest}"
    )
