"""A host's own credential: it can be revoked alone, and acts for nobody else."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import command
import wire
from cluster import wait_for
from command import ROOT
from sync_lab import wait_for_follower
from toy_run import ToyActor, ToyTrainer
from wire import Scripted

RELAY = ["--region", "r", "--relay", "127.0.0.1:0"]


def assert_denied(url):
    assert "revoked" in command.failure("status", "--hub", url)


def test_one_host_is_shut_out_while_the_others_go_on(lab, small):
    hub = lab.hub(steps=small[:1])
    bad, good = hub.invite("bad"), hub.invite("good <&> é")
    assert hub.invite("bad") == bad != good
    urls = {"a": bad, "b": bad, "c": good, "d": hub.actor_url}
    followers = {name: lab.follow(name, url) for name, url in urls.items()}
    for name, invitation in zip(urls, ["bad", "bad", "good <&> é", None], strict=True):
        wait_for_follower(hub, name, invitation=invitation, active=0)
    assert "good <&> é" in command.run("status", "--hub", good).stdout
    assert "cannot publish" in command.failure("publish", small[1], "--hub", good)

    hub.revoke("bad")
    for name in "ab":
        assert followers[name].wait() == 1 and "invitation was revoked" in followers[name].log
    assert hub.invite("bad") != bad
    assert_denied(bad)
    command.run("rotate", "actor", "--dir", hub.folder)
    hub.wait_for_log("the actor token was rotated")
    hub.publish(small[1])
    for name in "cd":
        lab.assert_reaches(followers[name], 1, small[1])
    assert "lost the hub" not in followers["c"].log
    logs = hub.log + "".join(each.log for each in followers.values())
    assert bad[10:42] not in logs and good[10:42] not in logs


def test_restarts_and_backups_keep_invitations_and_revocations(lab):
    hub = lab.hub()
    with ThreadPoolExecutor(8) as pool:
        gone, *kept = pool.map(hub.invite, "abcdefgh")
    hub.kill()
    hub.revoke("a")
    hub.start()
    assert_denied(gone)
    command.run("backup", "--dir", hub.folder, "-o", lab.folder / "copy")
    hub.kill()
    assert "until it has started" in command.failure("invite", "x", "--dir", lab.folder / "copy")
    copy = lab.hub(name="copy", port=hub.port)
    assert_denied(gone)
    for url in kept:
        command.run("status", "--hub", url)
    assert {(each.folder / "invitations.json").stat().st_mode & 0o777 for each in (hub, copy)} == {
        0o600
    }


def test_the_stored_format_opens(lab):
    hub = lab.hub()
    shutil.copy(ROOT / "tests/golden/invitations-1/invitations.json", hub.folder)
    url = hub.invite("gpu-1")
    assert url[10:42] == "0123456789abcdef" * 2
    command.run("status", "--hub", url)


def test_bad_input_is_named_and_changes_nothing(lab):
    hub = lab.hub()
    url, stored = hub.invite("x" * 64), hub.folder / "invitations.json"
    for name in ("", "x" * 65, "a\nb", "\udcff"):
        assert "1 to 64 bytes" in command.failure("invite", name, "--dir", hub.folder)
    assert 'no invitation "y"' in command.failure("revoke", "y", "--dir", hub.folder)
    assert url[10:42] not in command.failure("revoke", url[:60], "--dir", hub.folder)
    assert "tokens.json" in command.failure("invite", "y", "--dir", lab.folder)

    command.run("status", "--hub", url)
    stored.write_text(stored.read_text().replace('": "', '": x"'))
    message = command.failure("invite", "y", "--dir", hub.folder)
    assert "is damaged" in message and url[10:42] not in message
    hub.wait_for_log("keeping the invitations as they were")
    command.run("status", "--hub", url)

    tokens = {f"{number:064}": f"{number:032x}" for number in range(1, 4097)}
    stored.write_text(json.dumps({"format": 1, "tokens": tokens}))
    assert "limit of 4096" in command.failure("invite", "y", "--dir", hub.folder)
    hub.revoke(f"{1:064}")
    command.run("status", "--hub", hub.invite("y"))


def test_a_revoked_host_loses_its_streams_at_a_relay_and_cannot_return(lab, small):
    hub = lab.hub()
    lab.follow("relay", hub.invite("relay"), *RELAY)
    wait_for_follower(hub, "relay")
    other = lab.follow("other", hub.invite("other"), "--region", "r")
    # Unlike a real follower, this one would stay at the relay after the hub has dropped it.
    relay_url = lab.enter_context(Scripted(hub.invite("bad"), region=b"r")).relay_url()
    stream = lab.enter_context(Scripted(relay_url, wire.STREAM))
    stream.expect(wire.WELCOME)
    hub.revoke("bad")
    assert list(stream.frames()) == []
    again = lab.enter_context(Scripted(relay_url, wire.STREAM, client=b"another!"))
    hub.publish(small[0])
    lab.assert_reaches(other, 0, small[0])
    assert wait_for_follower(hub, "other", relay="relay")["sent_bytes"] == 0
    assert [kind for kind, _ in again.frames()] == [wire.DENY]
    assert "leaving the relay" not in other.log


def test_followers_leave_a_revoked_relay(lab, small):
    hub = lab.hub()
    # With its URL in a file, the relay keeps running in the hope of a new one.
    (lab.folder / "invited").write_text(hub.invite("relay"))
    relay = lab.follow("relay", f"@{lab.folder / 'invited'}", *RELAY)
    follower = lab.follow("f", hub.actor_url, "--region", "r")
    wait_for_follower(hub, "f", relay="relay")
    hub.revoke("relay")
    wait_for_follower(hub, "f", source="hub")
    hub.publish(small[0])
    lab.assert_reaches(follower, 0, small[0])
    assert relay.process.poll() is None and not relay.current.exists()


@pytest.fixture
def trainer(lab, hub, small):
    """Its leases outlast any test."""
    opened = lab.enter_context(ToyTrainer(hub.trainer_url, lease_ms=600_000, max_attempts=1))
    opened.publish(small[0])
    return opened


def test_a_revoked_actors_jobs_go_to_others_and_lose_no_attempt(lab, hub, trainer):
    bad = lab.enter_context(ToyActor(hub.invite("bad"), "bad"))
    bad.update()
    trainer.submit(0, 0, 1)
    bad.take()
    wait_for_follower(hub, "bad", state="generating")
    good = lab.enter_context(ToyActor(hub.actor_url, "good"))
    good.update()
    hub.revoke("bad")
    good.finish(good.take())
    assert trainer.collect(0, 60_000)
    assert hub.status()["lost_leases"] == {"returned": 1}


@pytest.mark.parametrize("absence", ["none", "disconnected", "restart"])
def test_nobody_acts_under_the_id_or_leases_of_an_invited_actor(lab, hub, trainer, absence):
    weights = b"\1\1" + bytes.fromhex(wait_for(lambda: hub.status()["version"], "it")["digest"])

    def join(url, lease=b""):
        actor = lab.enter_context(Scripted(url, client=b"same id!"))
        actor.expect(wire.WELCOME)
        actor.send(wire.REPORT, weights + b"\1\1")
        actor.send(wire.JOIN, bytes([0, len(lease) // 8]) + lease)
        return actor

    def refusal_of_result(actor):
        actor.send(wire.RESULT, lease + b"\1\1" + weights + wire.text(b"result"))
        return actor.expect(wire.VERDICT)[9:]

    own_url = hub.invite("owner")
    owner = join(own_url)
    trainer.submit(0, 0, 1)
    lease = owner.expect(wire.GRANT)[:8]
    owner.send(wire.PROGRESS, lease + b"\1")
    wait_for_follower(hub, "scripted", state="generating")
    if absence == "disconnected":
        owner.__exit__()
        hub.wait_for_log("scripted left")
    elif absence == "restart":
        hub.stop()
        hub.start()
    for url in (hub.invite("other"), (hub.folder / "actor.url").read_text()):
        assert refusal_of_result(join(url, lease)) == b"no-lease"
    assert refusal_of_result(owner if absence == "none" else join(own_url, lease)) == b""
    assert trainer.collect(0, 60_000)
