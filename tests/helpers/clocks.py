"""A model and an engine whose rollouts prove which version made them, and actors on threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparrowrl


def make_clock():
    """A model whose first weight is the version's number."""
    import torch

    class Clock(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.time = torch.nn.Parameter(torch.zeros(1000), requires_grad=False)

        def publish(self, run):
            self.time[0] += 1
            return run.publish()

    return Clock()


class ClockEngine(sparrowrl.Engine):
    def __init__(self, folder):
        self.weights = {}

    def activate(self, update):
        for name, tensor in update.tensors.items():
            self.weights[name] = tensor.clone()
        for name, patch in update.patches.items():
            self.weights[name].view(-1)[patch.indices] = patch.values

    def generate(self, job):
        return [self.sample(job)] * job.samples

    def sample(self, job):
        return sparrowrl.Rollout(
            prompt_tokens=[1],
            completion_tokens=[int(self.weights["time"][0])],
            logprobs=[-0.5],
            text=f"{job.prompt} {job.seed}",
            finish_reason="stop",
        )


def prompts(count):
    return [f"p{index}" for index in range(count)]


def true_versions(batch):
    """Checks each group's version against the weights that really made it."""
    assert all(group.rollouts[0].completion_tokens == (group.version,) for group in batch)
    return {group.version for group in batch}


@pytest.fixture
def add_actor(hub):
    stop, running = threading.Event(), []
    with ThreadPoolExecutor(4) as pool:

        def add(engine=ClockEngine, name="a", **options):
            options |= {"engine": engine, "name": name, "stop": stop}
            running.append(pool.submit(sparrowrl.run_actor, hub.actor_url, **options))

        yield add
        stop.set()
    for actor in running:
        actor.result()


@pytest.fixture
def clock():
    return make_clock()


@pytest.fixture
def run(hub, clock):
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, timeout=60) as opened:
        yield opened
