"""Hubs and relays with few file descriptors."""

import functools
import re
import resource
import socket
from pathlib import Path

import command
import sparrowrl
from cluster import wait_for
from sync_lab import wait_for_follower


def limited(count):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (count, count))
    return {"preexec_fn": limit}


def count_open(process):
    return len(list(Path(f"/proc/{process.process.pid}/fd").iterdir()))


def follow_many(lab, hub, count, *flags):
    return [lab.follow(f"f{i}", hub.actor_url, "--threads", 1, *flags) for i in range(count)]


def test_followers_leave_room_for_the_trainer_the_status_and_files(lab, small):
    hub = lab.hub(**limited(256))
    trainer = lab.enter_context(sparrowrl.Publisher(hub.trainer_url, timeout=60))
    followers = follow_many(lab, hub, 32)
    wait_for(lambda: [each["streams"] for each in hub.followers().values()] == [3] * 32, "streams")
    assert "fewer streams than they ask for, to fit the limit of 256 open files" in hub.log
    for number in range(2):
        assert trainer.publish(small[number]) == number
        for follower in followers:
            lab.assert_reaches(follower, number, small[number])
    assert count_open(hub) < 200


def test_a_follower_beyond_the_limit_is_told_why_and_gets_in_later(lab, small):
    hub = lab.hub(**limited(64))
    room = int(re.search(r"64 open files leaves room for (\d+) followers", hub.log)[1])
    followers = follow_many(lab, hub, room)
    wait_for(lambda: len(hub.followers()) == room, "a full hub")
    why = f"limit of 64 open files leaves no room for more than {room} followers"
    late = ["follow", "--dir", lab.folder / "late", "--hub", hub.actor_url, "--timeout", 2]
    assert why in command.failure(*late)
    assert hub.log.count(why) == 1
    for _ in range(6):
        lab.enter_context(socket.create_connection(("127.0.0.1", hub.port)))
    hub.publish(small[0])
    for follower in followers:
        lab.assert_reaches(follower, 0, small[0])
    patient = lab.follow("patient", hub.actor_url, "--timeout", 60)
    followers[0].stop()
    lab.assert_reaches(patient, 0, small[0])


def test_a_limit_that_fits_nobody_is_an_error(lab):
    line = ["hub", "--dir", lab.folder / "run", "--listen", "127.0.0.1:0"]
    assert "32 open files leaves no room" in command.failure(*line, **limited(32))


def test_a_relay_fits_its_followers_streams_to_its_limit(lab, small):
    hub = lab.hub()
    flags = ["--region", "r", "--relay", "127.0.0.1:0"]
    relay = lab.follow("relay", hub.actor_url, *flags, **limited(64))
    wait_for_follower(hub, "relay")
    followers = follow_many(lab, hub, 12, "--region", "r")
    relay.wait_for_log("leaves room for 32 streams")
    for follower in followers:
        wait_for_follower(hub, follower.folder.name, relay="relay")
    for number in range(2):
        hub.publish(small[number])
        for follower in (relay, *followers):
            lab.assert_reaches(follower, number, small[number])
    assert [name for name, each in hub.followers().items() if each["sent_bytes"]] == ["relay"]
