"""Followers that give the same name are told apart."""

import re
import threading

import pytest

from clocks import ClockEngine, prompts
from cluster import wait_for


def named(hub, count):
    def found():
        followers = hub.followers()
        return followers if len(followers) == count else None

    return wait_for(found, f"{count} names")


def follow(lab, folder, url, *flags):
    return lab.start(folder, "follow", "--dir", lab.folder / folder, "--hub", url, *flags)


@pytest.mark.parametrize("flags", [[], ["--name", "é" * 32]], ids=["default", "longest"])
def test_each_has_its_own_name_in_the_status_and_the_log(lab, flags):
    hub = lab.hub()
    for folder in "abc":
        follow(lab, folder, hub.actor_url, *flags)
    first, *others = named(hub, 3).values()
    for other in others:
        stem, digits = other["name"].split("#")
        assert first["name"].startswith(stem) and len(other["name"].encode()) <= 64
        assert digits == other["id"][:4]
    assert re.findall(r"Z (.*) joined", hub.log) == [each["name"] for each in (first, *others)]


def test_a_name_outlasts_a_reconnection_and_is_free_once_its_owner_has_left(lab):
    hub = lab.hub()
    first = follow(lab, "a", hub.actor_url, "--name", "gpu")
    named(hub, 1)
    proxy = lab.proxy(hub.port)
    follow(lab, "b", proxy.url(hub.folder / "actor.url"), "--name", "gpu")
    [second] = named(hub, 2).keys() - {"gpu"}
    first.stop()
    named(hub, 1)
    proxy.cut()
    hub.wait_for_log(f"{second} joined", times=2)
    first.start()
    assert named(hub, 2).keys() == {"gpu", second}


def test_results_name_the_actor_that_made_them(hub, add_actor, run):
    both_at_work = threading.Barrier(2, timeout=60)

    class Paired(ClockEngine):
        def generate(self, job):
            both_at_work.wait()
            return super().generate(job)

    add_actor(Paired, name=None)
    add_actor(Paired, name=None)
    names = named(hub, 2).keys()
    wait_for(lambda: all(each["active"] == 0 for each in hub.followers().values()), "version 0")
    [batch] = run.batches(prompts(2), size=2, group=1)
    assert {group.actor for group in batch} == names
