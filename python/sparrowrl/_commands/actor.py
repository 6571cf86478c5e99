"""`sparrow actor`: its arguments, and how it stops."""

from __future__ import annotations

import argparse
import json
import os
import signal
import threading
from contextlib import suppress
from typing import Any

from sparrowrl._actor.by_name import run_named_actor
from sparrowrl._binding.library import logger
from sparrowrl._commands.console import number, positive_number, whole_number
from sparrowrl._signals import Signalled, raising_on

_FOLLOWER_FLAGS = (
    "task",
    "name",
    "seed",
    "fetch_base",
    "keep",
    "region",
    "relay",
    "advertise",
    "threads",
    "streams",
    "wait_for_hub",
    "health",
)
# These are not JSON, and the string "False" would count as true.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_EXIT_SECONDS = 10


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "actor",
        help="generate rollouts for a hub",
        description="Generates rollouts for a hub until it is stopped. The hub says which\n"
        "weights, config and tokenizer to use, and the actor runs no code that it is sent.",
        epilog="example:\n"
        "  sparrow actor --hub @actor.url --engine vllm --engine-option tensor_parallel_size=2",
    )
    add = parser.add_argument
    add(
        "--hub", metavar="URL", help="the hub's URL, or @FILE that holds it (default: $SPARROW_HUB)"
    )
    add(
        "--engine",
        metavar="NAME",
        default="transformers",
        help="transformers (the default), vllm, sglang, or your own module:factory",
    )
    add(
        "--engine-option",
        metavar="KEY=VALUE",
        type=_engine_option,
        action="append",
        default=[],
        help="a keyword argument for the engine, as JSON or plain text; may be repeated",
    )
    add(
        "--replicas",
        metavar="N",
        type=whole_number(1, 64),
        default=1,
        help="run this many engines, each on an equal share of the GPUs",
    )
    add("--rollout", metavar="MODULE:FUNCTION", help="your own code for multi-turn and tool tasks")
    add("--task", metavar="NAME", help="the task that it runs (default: the text of --rollout)")
    add(
        "--seed",
        metavar="CHECKPOINT",
        help="start from a local copy of some version, or of the base model",
    )
    add(
        "--no-base",
        dest="fetch_base",
        action="store_false",
        help="never download the base model from Hugging Face",
    )
    add(
        "--keep",
        metavar="FOLDER",
        help="keep the weights here, so that a restart fetches only what it missed",
    )
    add("--name", help="what the hub calls this actor (default: the host's name)")
    add(
        "--region",
        metavar="NAME",
        help="followers in one region share a relay; auto goes by address",
    )
    add("--relay", metavar="HOST:PORT", help="offer to serve the region, listening here")
    add(
        "--advertise",
        metavar="HOST:PORT",
        help="the address that others dial, if it is not the one listened on",
    )
    add(
        "--threads",
        metavar="N",
        type=whole_number(1, 256),
        help="threads for the codec (default: one a core, up to 8)",
    )
    add(
        "--streams", metavar="N", type=whole_number(1, 64), help="parallel connections (default: 8)"
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=positive_number,
        help="how long to wait for a hub that does not answer",
    )
    add(
        "--wait-for-hub",
        metavar="SECONDS",
        type=number(0),
        default=0,
        help="at the start, wait this long for the hub, and for the file with its URL",
    )
    add(
        "--health",
        metavar="[HOST:]PORT",
        help="answer GET /healthz and /readyz here (default host: loopback)",
    )
    parser.set_defaults(run=_run)


def _engine_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    key = key.replace("-", "_")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"must be of the form KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value)
    except (ValueError, RecursionError) as error:
        if value.startswith(("{", "[")):
            raise argparse.ArgumentTypeError(f"the value of {key} is not JSON: {error}") from None
        return key, _PYTHON_CONSTANTS.get(value, value)


def _run(arguments: argparse.Namespace) -> None:
    options = {flag: getattr(arguments, flag) for flag in _FOLLOWER_FLAGS}
    status = 1
    try:
        # Loading an engine's code takes seconds, and comes before run_actor() has its own handler.
        with suppress(KeyboardInterrupt, Signalled), raising_on(signal.SIGTERM):
            run_named_actor(
                arguments.hub,
                arguments.engine,
                dict(arguments.engine_option),
                arguments.rollout,
                options | {"connect_timeout": arguments.timeout},
                arguments.replicas,
            )
        status = 0
        logger.info("stopped")
    finally:
        _exit_soon(status)


def _exit_soon(status: int) -> None:
    """Forces an exit, as Python would wait for ever on a thread that a rollout left stuck."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()
