"""How long the transformers engine stops for a real step: patched, rewritten, or loaded anew."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lab import Lab
from transformers import AutoModelForCausalLM

from sparrowrl import Follower, MismatchError, Publisher
from sparrowrl.engines.transformers import TransformersEngine

_STEPS, _ROUNDS = 4, 5


def measure(lab: Lab, model: str, rate: float) -> dict[str, Any]:
    """Publishes a run's last two versions in turn. The first round is a warm-up."""
    log = lab.train(actors=1, model=model, lr=rate, steps=_STEPS)
    folders = [lab.folder / "before", lab.folder / "after"]
    for version, folder in enumerate(folders, _STEPS - 1):
        lab.sparrow("export", version, "-o", folder, "--hub", lab.actor_url)
    torch.set_num_threads(1)
    seconds = defaultdict(list)

    @contextmanager
    def timed(name: str, clock: Callable[[], float] = time.thread_time) -> Iterator[None]:
        # Processor time, so that other work on the machine counts for little.
        began = clock()
        yield
        seconds[name].append(clock() - began)

    engines = {way: TransformersEngine(folders[0], device="cpu") for way in ("patch", "whole")}
    with (
        Publisher(lab.trainer_url) as publisher,
        Follower(lab.actor_url, name="patch") as patched,
        Follower(lab.actor_url, name="whole", whole_tensors=True) as rewritten,
    ):
        for turn in range(_ROUNDS + 1):
            if turn:
                publisher.publish(folders[(turn + 1) % 2])
            for (way, engine), follower in zip(engines.items(), (patched, rewritten), strict=True):
                with follower.update() as update:
                    with timed(f"{way}_stage"):
                        engine.stage(update)
                    with timed(way):
                        engine.activate(update)
            # It loads on several threads, and by now the followers' are idle.
            with timed("reload", time.process_time):
                AutoModelForCausalLM.from_pretrained(folders[turn % 2], dtype=torch.float32)

    ours, theirs = (dict(engine._read_tensors()) for engine in engines.values())
    if not all(torch.equal(ours[name], theirs[name]) for name in theirs):
        raise MismatchError("the patched engine and the rewritten one hold different weights")
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    return {"model": model, "share_changed": log[-1]["share_changed"], "seconds": medians}
