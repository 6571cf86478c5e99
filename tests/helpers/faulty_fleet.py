"""Runs eight actors as processes, of which two have a fault: faulty_fleet.py HUB FAULT TASK."""

import multiprocessing
import signal
import sys
import threading
from dataclasses import replace

import sparrowrl
from sparrowrl._actor import job_runner
from sparrowrl.engines.transformers import TransformersEngine

HONEST = [f"honest-{number}" for number in range(6)]
FAULTY = ["faulty-0", "faulty-1"]


class ShortGroups(TransformersEngine):
    def generate(self, job):
        return super().generate(job)[1:]


class WildTokens(TransformersEngine):
    def generate(self, job):
        first, *rest = super().generate(job)
        return [replace(first, completion_tokens=[10**6, *first.completion_tokens[1:]]), *rest]


class StaleWeights(TransformersEngine):
    """It keeps its first weights, and claims each later version."""

    def activate(self, update):
        if self._version is None:
            super().activate(update)
        self._version = update.version.number


class Hoarding(TransformersEngine):
    capacity = 256

    def generate(self, job):
        threading.Event().wait()


ENGINES = {
    "short-groups": ShortGroups,
    "wild-tokens": WildTokens,
    "stale-weights": StaleWeights,
    "no-task": TransformersEngine,
    "hoarding": Hoarding,
}


def act(hub, name, fault, task):
    engine = TransformersEngine
    if name in FAULTY:
        # As with an actor of the first release, so that only the trainer can catch it.
        job_runner.check_result = lambda *_: None
        engine, task = ENGINES[fault], None if fault == "no-task" else task
    sparrowrl.run_actor(hub, engine=engine, name=name, task=task)


if __name__ == "__main__":
    hub, fault, task = sys.argv[1:]
    forking = multiprocessing.get_context("fork")
    actors = [forking.Process(target=act, args=(hub, n, fault, task)) for n in FAULTY + HONEST]
    for actor in actors:
        actor.start()
    signal.signal(signal.SIGTERM, lambda *_: [actor.kill() for actor in actors])
    for actor in actors:
        actor.join()
