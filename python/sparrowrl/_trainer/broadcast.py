"""Rank 0 runs a distributed trainer's jobs, and gives each batch to the other ranks."""

import json
from collections.abc import Callable, Generator
from contextlib import closing, suppress

from sparrowrl._errors import SparrowError
from sparrowrl._trainer.groups import Batch, batch_from_json, batch_to_json
from sparrowrl._trainer.prompt_feed import Position
from sparrowrl._trainer.ranks import Ranks, failure_from_json, failure_to_json

Steps = Generator[tuple[Batch, Position], None, None]

_PUBLISH_AGAIN = b"publish"


def tell_to_keep_waiting(ranks: Ranks) -> None:
    """Keeps the other ranks from timing out, and lets them handle signals."""
    ranks.broadcast(b"")


def tell_to_publish_again(ranks: Ranks) -> None:
    ranks.broadcast(_PUBLISH_AGAIN)


def lead(steps: Steps, ranks: Ranks) -> Steps:
    with closing(steps):
        while True:
            try:
                batch, position = next(steps)
            except StopIteration:
                ranks.broadcast(b"{}")
                return
            except Exception as error:
                with suppress(SparrowError):
                    ranks.broadcast(json.dumps(failure_to_json(error)).encode())
                raise
            step = {"batch": batch_to_json(batch), "position": vars(position)}
            ranks.broadcast(json.dumps(step).encode())
            yield batch, position


def follow(ranks: Ranks, publish_again: Callable[[], None]) -> Steps:
    while True:
        if not (message := ranks.broadcast(b"")):
            continue
        if message == _PUBLISH_AGAIN:
            publish_again()
            continue
        told = json.loads(message)
        if "error" in told:
            raise failure_from_json(told, 0)
        if not told:
            return
        position = told["position"] | {"unconsumed": tuple(told["position"]["unconsumed"])}
        yield batch_from_json(told["batch"]), Position(**position)
