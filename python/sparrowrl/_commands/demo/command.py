"""The demo's arguments, its folder, and how it stops."""

from __future__ import annotations

import argparse
import itertools
import signal
import sys
import tempfile
from pathlib import Path

from sparrowrl._commands.console import whole_number
from sparrowrl._commands.demo.conductor import Conductor
from sparrowrl._commands.demo.processes import Children
from sparrowrl._commands.demo.settings import DEFAULT_MODEL, DEFAULT_STEPS, FALLBACK_MODEL
from sparrowrl._errors import SparrowError
from sparrowrl._loading import require_packages
from sparrowrl._signals import Signalled, raising_on


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "demo",
        help="train a small model with a hub and two actors on this machine",
        description="Trains a small model with GRPO. A hub, a trainer and two actors run as\n"
        "separate processes and talk over TLS. Midway, one actor is killed and replaced.\n"
        "At the end, each engine's weights are compared with the trainer's, bit for bit.",
        epilog=f"example:\n  sparrow demo --model {FALLBACK_MODEL} --steps 6",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help=f"a Hugging Face name or a model folder (default: {DEFAULT_MODEL})",
    )
    parser.add_argument(
        "--steps",
        metavar="N",
        type=whole_number(1),
        default=DEFAULT_STEPS,
        help="optimizer steps (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path("sparrow-demo"),
        help="each run makes a new folder in this one (default: %(default)s)",
    )
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default="127.0.0.1:0",
        help="the hub's address (default: a free port on loopback)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    require_packages("the demo", "torch", "transformers", "safetensors", extra="train")
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with raising_on(signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        try:
            _conduct(arguments)
        except Signalled as stopped:
            print("sparrow: the demo was interrupted", file=sys.stderr)
            # Dying from the signal, rather than exiting, makes a calling shell stop its loop too.
            signal.signal(stopped.number, signal.SIG_DFL)
            signal.raise_signal(stopped.number)


def _conduct(arguments: argparse.Namespace) -> None:
    folder = _make_run_folder(arguments.out)
    with (
        tempfile.TemporaryDirectory(prefix="scratch-", dir=folder) as scratch,
        Children(logs=folder / "logs", scratch=Path(scratch)) as children,
    ):
        Conductor(children, folder, Path(scratch), arguments.steps).run(
            arguments.model, arguments.listen
        )


def _make_run_folder(out: Path) -> Path:
    """A new folder each time, so that nothing which was there is ever replaced."""
    folders = (out / f"run-{number}" for number in itertools.count(1))
    try:
        out.mkdir(parents=True, exist_ok=True)
        return next(folder for folder in folders if _make_if_absent(folder))
    except OSError as error:
        raise SparrowError(f"cannot make a folder in {out}: {error.strerror}") from None


def _make_if_absent(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
