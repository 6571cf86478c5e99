"""Links that let only a little through."""

import os
import threading
from dataclasses import replace

import pytest

import command
import sparrowrl
from clocks import ClockEngine
from cluster import wait_for


@pytest.mark.parametrize("verb", ["publish", "export"])
def test_a_command_with_no_stream_names_the_cause_and_ends(lab, small, verb):
    hub = lab.hub(steps=small[:1] * (verb == "export"))
    proxy = lab.proxy(hub.port)
    proxy.most_links = 1
    line = ["publish", small[0]] if verb == "publish" else ["export", 0, "-o", lab.folder / "out"]
    done = command.run(
        *line, "--hub", proxy.url(hub.folder / "trainer.url"), "--timeout", 1, status=1
    )
    assert "no further one has opened" in done.stderr
    assert not (lab.folder / "out").exists()


def test_leases_last_and_versions_pass_while_a_large_result_trickles(lab, clock):
    class Wordy(ClockEngine):
        def sample(self, job):
            return replace(super().sample(job), text=os.urandom(int(job.prompt)).hex())

    hub, stop = lab.hub(), threading.Event()
    proxy = lab.proxy(hub.port)
    options = {"engine": Wordy, "name": "far", "stop": stop}
    actor = threading.Thread(
        target=sparrowrl.run_actor, args=[proxy.url(hub.folder / "actor.url")], kwargs=options
    )
    actor.start()
    lab.callback(actor.join)
    lab.callback(stop.set)
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, lease=2, timeout=120) as run:
        # Short jobs bring the lease down to its least.
        list(run.batches(["1"] * 8, size=8, group=1))
        proxy.up_limit = proxy.up + 100_000
        batches = []
        waiting = threading.Thread(
            target=lambda: batches.extend(run.batches(["12000000"], size=1, group=1))
        )
        waiting.start()
        proxy.wait_until_held()
        clock.publish(run)
        rounds = 0

        def trickle():
            nonlocal rounds
            proxy.up_limit += 100_000
            rounds += not stop.wait(0.1)
            return rounds > 30 and hub.followers()["far"]["active"] == 1

        wait_for(trickle, "the actor's report to pass its result")
        assert not batches
        proxy.release()
        waiting.join()
    assert len(batches[0].groups[0].rollouts[0].text) == 24_000_000
    assert hub.status()["lost_leases"] == {}
