"""A fleet is upgraded one machine at a time, during a run with jobs. The trainer and the actors are
the old release's own C programs, on one library and then the other."""

import pytest

from cluster import wait_for
from releases import NEW, OLD, loaded_library

JOBS_A_STEP = 12


class Fleet:
    def __init__(self, lab, programs):
        self.lab, self.programs = lab, programs
        self.hub = OLD.hub(lab)
        self.actors = {name: self.start_actor(OLD, name) for name in ("a", "b")}
        self.trainer = self.start_trainer(OLD, 0)

    def start_actor(self, release, name):
        return release.start(self.lab, name, self.programs / "actor", self.hub.actor_url, name)

    def start_trainer(self, release, step):
        line = [self.programs / "trainer", self.hub.trainer_url, "t", step, 1]
        return release.start(self.lab, "trainer", *line)

    def printed(self, kind):
        lines = [line.split("\t") for line in self.trainer.log.split("\n")[:-1]]
        return [line[1:] for line in lines if line[0] == kind]

    def await_work(self):
        """Returns once the trainer has taken another batch, and both actors have contributed."""
        steps = len(self.printed("trained"))

        def accepted():
            return {name: each["accepted"] for name, each in self.hub.followers().items()}

        before = accepted()
        wait_for(
            lambda: all(accepted().get(name, 0) > before.get(name, 0) for name in self.actors),
            "results from both actors",
        )
        wait_for(lambda: len(self.printed("trained")) > steps, "another step")

    def upgrade(self, machine):
        if machine == "hub":
            self.hub.kill()
            self.hub.line[0] = NEW.sparrow
            self.hub.start()
        elif machine == "trainer":
            self.trainer.kill()
            self.trainer = self.start_trainer(NEW, len(self.printed("trained")))
        else:
            self.actors[machine].stop()
            self.actors[machine] = self.start_actor(NEW, machine)


@pytest.mark.parametrize("order", ["hub a trainer b", "a trainer b hub"])
def test_a_run_goes_on_while_its_machines_are_upgraded(lab, programs, order):
    fleet = Fleet(lab, programs)
    fleet.await_work()
    assert loaded_library(fleet.trainer).is_relative_to(OLD.root)
    for machine in order.split():
        fleet.upgrade(machine)
        fleet.await_work()
    for process in (fleet.trainer, *fleet.actors.values()):
        assert loaded_library(process).parent == NEW.root / "build"
    status = fleet.hub.status()
    assert status["publisher_release"] == status["release"]
    fleet.trainer.kill()

    steps = [int(step) for [step] in fleet.printed("trained")]
    assert steps == list(range(len(steps)))
    # The actor answers with the sum of its weights' bytes and the prompt in capitals.
    step_of = {(number, digest): int(step) for step, number, digest in fleet.printed("version")}
    answered = set()
    for step, answer, *version in fleet.printed("result"):
        total, prompt = answer.split()
        assert int(total) == step_of[tuple(version)] % 251 * 100_000
        assert prompt.startswith(f"T/{step}/")
        answered.add((int(step), int(prompt.rstrip(".").split("/")[2])))
    # The trainer makes one prompt of every fifth batch too long for the actor.
    sound = {(s, i) for s in steps for i in range(JOBS_A_STEP) if s % 5 != 4 or i != s % 12}
    assert {job for job in answered if job[0] in steps} == sound
