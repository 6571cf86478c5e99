"""`sparrow status` names what is slow, and why, as a run is walked through each of its states."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time

import pytest

import command
from cluster import wait_for
from sync_lab import wait_for_follower
from toy_run import TOKENS_A_JOB, ToyActor, ToyTrainer


def wait_for_status(hub, **fields):
    def found():
        status = hub.status()
        return status if fields.items() <= status.items() else None

    return wait_for(found, f"the status to have {fields}")


def wait_until_behind(hub, name, reason):
    def found():
        behind = hub.followers().get(name, {}).get("behind")
        return behind["why"] if behind and behind["reason"] == reason else None

    return wait_for(found, f"{name} to be behind as {reason}")


def text_of(hub):
    return command.run("status", "--hub", hub.actor_url).stdout


def test_it_follows_the_trainer_through_each_phase(lab, large):
    hub = lab.hub()
    assert "bottleneck  no-trainer: no trainer is connected\n" in text_of(hub)

    uplink = lab.proxy(hub.port)
    uplink.up_limit = 1_000_000
    trainer = lab.enter_context(ToyTrainer(uplink.url(hub.folder / "trainer.url")))
    trainer.publish(large[0])
    wait_for_status(hub, phase="upload")
    uplink.release()
    hub.wait_for_log("version 0: ")

    # An open batch is no wait until the trainer asks for it.
    trainer.submit(0, 0, 2)
    wait_for(lambda: hub.status()["batches"], "the batch")
    wait_for_status(hub, phase="training")
    assert not trainer.collect(0)
    assert wait_for_status(hub, phase="no-actors")["bottleneck"]["phase"] == "no-actors"

    downlink = lab.proxy(hub.port)
    downlink.limit = 1_000_000
    actor = lab.enter_context(ToyActor(downlink.url(hub.folder / "actor.url"), "a", region="eu"))
    wait_for_status(hub, phase="transfer")
    why = wait_until_behind(hub, "a", "fetching-model")
    assert re.fullmatch(r"fetching the whole model of version 0 for [\d.]+ s: .* [\d.]+ .?B.*", why)
    downlink.release()
    assert "yet to load it" in wait_until_behind(hub, "a", "activating")

    actor.update()
    job = actor.take()
    wait_for_follower(hub, "a", state="generating", behind=None)
    assert hub.status()["phase"] == "generation"
    trainer.publish(large[1], step=7)
    assert "behind 1 running job" in wait_until_behind(hub, "a", "finishing-jobs")
    text = text_of(hub)
    assert "\nbehind      a: version 1 has been staged for " in text
    assert "\nversion     1 (step 7): " in text and "\nbatch       0: 0 of 2 done, " in text
    assert re.search(
        r"\na +eu +hub +generating +0 +1 .* [12] +0 +[\d.]+ MB  finishing-jobs +- +\d[\d.]+\n", text
    )

    actor.finish(job)
    actor.update()
    actor.finish(actor.take())
    status = wait_for_status(hub, phase="training", accepted=2, accepted_tokens=2 * TOKENS_A_JOB)
    assert [name for name, seconds in status["total_seconds"].items() if not seconds] == ["rewards"]
    assert abs(sum(status["total_seconds"].values()) - status["uptime_seconds"]) < 5
    idle = wait_for_follower(hub, "a", state="idle", active=1, behind=None, accepted=2, leases=0)
    assert idle["tokens_per_second"] > 0 and idle["bytes_per_second"] > 0

    # Whatever lasts becomes the bottleneck.
    trainer.submit(1, 1, 1)
    assert not trainer.collect(1)
    actor.take()
    slow = wait_for(lambda: (b := hub.status()["bottleneck"])["phase"] == "generation" and b, "it")
    assert 0 < slow["share"] < 1 and re.search(r"its one actor makes \d+ tokens/s", slow["why"])


def test_it_tells_what_share_of_the_engines_works_and_that_more_lag_would_help(lab, small):
    hub = lab.hub()
    assert hub.status()["capacity"] is None
    trainer = lab.enter_context(ToyTrainer(hub.trainer_url))
    actor = lab.enter_context(ToyActor(hub.actor_url, "a"))
    actor.keep(lambda: actor.serve(0.1))
    for step in range(4):
        trainer.publish(small[step])
        trainer.submit(step, step, 1)
        assert trainer.collect(step, 60_000)
        time.sleep(0.1)
    capacity = hub.status()["capacity"]
    assert capacity["share"] > 0 == capacity["unused"]["draining"]
    assert capacity["share"] + sum(capacity["unused"].values()) == pytest.approx(1)
    assert re.search(r"\ncapacity    about \d+% in use; unused: \d+% no-jobs", text_of(hub))
    assert capacity["advice"].endswith("more lag would help")


def test_it_tells_of_relays_failures_and_silence(lab, small):
    hub = lab.hub(steps=small[:1])
    relay = lab.follow("relay", hub.actor_url, "--region", "eu", "--relay", "127.0.0.1:0")
    wait_for_follower(hub, "relay", state="following", source="hub", relay=None, active=0)
    actor = lab.enter_context(ToyActor(hub.actor_url, "a", region="eu"))
    actor.update()
    wait_for_follower(hub, "a", source="relay", relay="relay", active=0)
    assert re.search(r"\na +eu +relay +idle ", text_of(hub))
    relay.process.send_signal(signal.SIGSTOP)

    trainer = lab.enter_context(ToyTrainer(hub.trainer_url, max_attempts=100))
    trainer.call("wait", 60_000, None)
    trainer.submit(0, 0, 1)

    def rests():
        if job := actor.take(50):
            actor.call("fail_job", job, b"no memory")
        return hub.followers()["a"]["state"] == "resting"

    wait_for(rests, "the actor to be rested")
    assert re.search(r"leases lost: \d+ failed", text_of(hub))
    assert "paused, or its link is down" in wait_until_behind(hub, "relay", "silent")


def test_watching_outlasts_a_restart_of_the_hub(lab, small):
    hub = lab.hub(steps=small[:1])
    watch = lab.start("watch", "status", "--hub", hub.actor_url, "--watch", "--json", "--log=json")
    watch.wait_for_log("\n")
    hub.stop()
    watch.wait_for_log("cannot reach the hub")
    hub.start()
    hub.publish(small[1])
    watch.wait_for_log('"number": 1')
    watch.process.send_signal(signal.SIGINT)
    assert watch.wait() == -signal.SIGINT
    lines = [json.loads(line) for line in watch.log.splitlines()]
    assert lines[0]["version"]["number"] == 0 and lines[-1]["version"]["number"] == 1


def test_watching_redraws_a_terminal_and_keeps_within_it(hub):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 5, 100, 0, 0))
    line = [command.SPARROW, "status", "--hub", hub.actor_url, "--watch"]
    shown, clear = b"", b"\x1b[H\x1b[J"
    with subprocess.Popen(line, stdout=theirs) as watch:
        try:
            while shown.count(clear) < 2:
                assert select.select([ours], [], [], 60)[0]
                shown += os.read(ours, 4096)
        finally:
            watch.kill()
            os.close(ours)
            os.close(theirs)
    lines = shown.split(clear)[1].splitlines()
    assert len(lines) == 4 and lines[0].startswith(b"bottleneck") and b"does not fit" in lines[3]
