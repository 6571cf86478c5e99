"""kill -9 of each process at many moments."""

import random
import time

import pytest

import command
from cluster import wait_for
from sync_lab import assert_same, save_steps

ROUNDS = 16


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    specs = {"a": ("BF16", (1024, 512)), "b": ("F32", (9,))}
    return save_steps(tmp_path_factory.mktemp("steps"), specs, ROUNDS + 1, share=0.5)


def head(hub):
    version = hub.status()["version"]
    return version["number"], version["digest"]


@pytest.mark.parametrize("victim", ["hub", "publisher", "follower"])
def test_no_version_is_lost_or_half_applied(lab, steps, victim):
    digests = [command.digest(step) for step in steps]
    hub = lab.hub("--max-disk", "2500K", steps=steps[:1])
    follower = lab.follow("f", hub.actor_url)
    began = time.monotonic()
    hub.publish(steps[0])
    # The kills are spread over what a version takes on this machine.
    span = 1.5 * (time.monotonic() - began)
    follower.wait_for_version(1)
    moments = random.Random(victim)
    for step in range(1, ROUNDS + 1):
        publisher = lab.start(f"p{step}", "publish", steps[step], "--hub", hub.trainer_url)
        time.sleep(span * (step - moments.random()) / ROUNDS)
        killed = {"hub": hub, "publisher": publisher, "follower": follower}[victim]
        killed.kill()
        if victim == "follower":
            assert command.digest(follower.current) in digests[: step + 1]
        if victim != "publisher":
            killed.start()
            assert publisher.wait() == 0, publisher.log
            assert head(hub) == (step + 1, digests[step])
        elif publisher.wait() != 0:
            assert head(hub)[1] in digests[step - 1 : step + 1]
            hub.publish(steps[step])
        assert head(hub)[1] == digests[step]
    lab.assert_reaches(follower, head(hub)[0], steps[-1])
    hub.kill()
    hub.start()
    lab.assert_exports(hub, head(hub)[0], steps[-1])
    wait_for(lambda: not list(follower.folder.glob(".sparrow-draft-*")), "drafts to be swept")


def start_half_a_publish(lab, hub, checkpoint):
    proxy = lab.proxy(hub.port)
    proxy.up_limit = 300_000
    flags = ["--encoding", "dense", "--timeout", 600]
    url = proxy.url(hub.folder / "trainer.url")
    publisher = lab.start("half", "publish", checkpoint, "--hub", url, *flags)
    proxy.wait_until_held()
    return publisher, proxy


def test_a_publish_that_dies_halfway_changes_nothing(lab, steps):
    hub = lab.hub(steps=steps[:1])
    follower = lab.follow("f", hub.actor_url)
    follower.wait_for_version(0)
    publisher, proxy = start_half_a_publish(lab, hub, steps[-1])
    wait_for((follower.folder / ".download").exists, "the follower to begin")
    publisher.kill()
    proxy.cut()
    hub.wait_for_log("version 1 was not published")
    assert_same(follower.current, steps[0])
    assert hub.publish(steps[1])["version"] == 1
    lab.assert_reaches(follower, 1, steps[1])


def test_a_replaced_publisher_stays_out_after_a_restart(lab, steps):
    hub = lab.hub(steps=steps[:1])
    replaced, proxy = start_half_a_publish(lab, hub, steps[-1])
    proxy.limit = 0
    for link in proxy.links:
        link.stalled = True
    hub.publish(steps[1])
    hub.kill()
    hub.start()
    proxy.cut()
    proxy.release()
    assert replaced.wait() == 1 and "another publisher has taken over" in replaced.log
    assert head(hub) == (1, command.digest(steps[1]))
