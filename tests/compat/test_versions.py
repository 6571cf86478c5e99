"""Weights go from a publisher of one release to followers of the other, through either's hub."""

import functools
import json
import resource

import pytest

import command
import sparrowrl
from checkpoints import quantized_models, save_folder
from cluster import wait_for
from damage_lab import BusyRun
from releases import NEW, OLD, other_than
from sync_lab import assert_same, save_steps, stored, wait_for_follower


def test_publishers_and_followers_of_both_releases_share_a_hub(lab, small, hub_release):
    hub = hub_release.hub(lab)
    followers = [each.follow(lab, each.name, hub.actor_url) for each in (OLD, NEW)]
    for number, publisher in enumerate([OLD, NEW, NEW, OLD]):
        publisher.run("publish", small[number], "--hub", hub.trainer_url)
        for follower in followers:
            lab.assert_reaches(follower, number, small[number])

    client = other_than(hub_release)
    client.run("export", 2, "-o", lab.folder / "out", "--hub", hub.actor_url, "--seed", small[1])
    assert_same(lab.folder / "out", small[2])
    status = json.loads(client.run("status", "--json", "--hub", hub.actor_url).stdout)
    assert status["version"]["digest"] == command.digest(small[3])
    assert "version     3 " in client.run("status", "--hub", hub.actor_url).stdout


@pytest.mark.parametrize("relaying", [OLD, NEW], ids=["old-relay", "new-relay"])
def test_a_relay_serves_the_other_release(lab, small, hub_release, relaying):
    hub = hub_release.hub(lab)
    relaying.follow(lab, "relay", hub.actor_url, "--region", "r", "--relay", "127.0.0.1:0")
    wait_for_follower(hub, "relay")
    follower = other_than(relaying).follow(lab, "served", hub.actor_url, "--region", "r")
    wait_for_follower(hub, "served", relay="relay")
    for number in range(3):
        hub.publish(small[number])
        lab.assert_reaches(follower, number, small[number])
    assert hub.followers()["served"]["sent_bytes"] == 0


@pytest.mark.parametrize("relaying", [OLD, NEW], ids=["old-relay", "new-relay"])
def test_late_joiners_of_both_releases_get_the_weights(lab, small, hub_release, relaying):
    hub = hub_release.hub(lab)
    for step in small[:7]:
        hub.publish(step)
    flags = ["--region", "r", "--relay", "127.0.0.1:0", "--seed", small[6]]
    relaying.follow(lab, "relay", hub.actor_url, *flags).wait_for_version(6)
    ways = {"near": ["--region", "r"], "base": ["--seed", small[0]], "auto": ["--region", "auto"]}
    for joiner in [
        release.follow(lab, f"{release.name}-{way}", hub.actor_url, *flags)
        for release in (OLD, NEW)
        for way, flags in ways.items()
    ]:
        lab.assert_reaches(joiner, 6, small[6])


@pytest.mark.parametrize(
    "parts", [(OLD, OLD), (NEW, NEW), (OLD, NEW)], ids=["old-parts", "new-parts", "one-of-each"]
)
def test_a_sharded_publisher(lab, programs, hub_release, parts):
    hub = hub_release.hub(lab)
    follower = other_than(hub_release).follow(lab, "model", hub.actor_url)
    running = [
        release.start(lab, f"part-{part}", programs / "part", hub.trainer_url, part)
        for part, release in enumerate(parts)
    ]
    assert [part.wait() for part in running] == [0, 0], [part.log for part in running]
    assert running[0].log == running[1].log
    follower.wait_for_version(2)
    assert command.digest(follower.current) == running[0].log.split()[2]
    weights = bytes(i % 251 + (0 if i % 100 else 2) for i in range(200_000))
    assert (follower.current / "model.safetensors").read_bytes().endswith(weights)


@pytest.fixture
def quantized(lab):
    return [save_folder(lab.folder / f"q{i}", each) for i, each in enumerate(quantized_models(4))]


@pytest.mark.parametrize(
    ("hub_release", "publisher", "flags"),
    [(OLD, NEW, []), (NEW, OLD, []), (NEW, NEW, ["--encoding", "varint"])],
    ids=["old-hub", "old-publisher", "varint"],
)
def test_quantized_weights_reach_an_old_follower(lab, quantized, hub_release, publisher, flags):
    hub = hub_release.hub(lab)
    follower = OLD.follow(lab, "old", hub.actor_url)
    for number in range(3):
        publisher.run("publish", quantized[number], "--hub", hub.trainer_url, *flags)
        lab.assert_reaches(follower, number, quantized[number])


def test_an_old_client_is_told_to_upgrade_and_is_never_sent_integer_blocks(lab, quantized):
    hub = NEW.hub(lab)
    old, new = (each.follow(lab, each.name, hub.actor_url) for each in (OLD, NEW))
    hub.publish(quantized[0])
    lab.assert_reaches(old, 0, quantized[0])
    hub.publish(quantized[1])
    lab.assert_reaches(new, 1, quantized[1])
    assert "integer" in NEW.run("inspect", stored(hub, 1, "delta")).stdout
    advice = "need a newer Sparrow: install the hub's release"
    assert old.wait() == 1 and advice in old.log and "tag 4" not in old.log
    assert_same(old.current, quantized[0])

    # The hub knows it from the version's record, and without that from the delta itself.
    for loses_record in (False, True):
        hub.stop()
        if loses_record:
            stored(hub, 1, "json").write_text("")
        hub.start()
        line = ["export", 1, "-o", lab.folder / "out", "--hub", hub.actor_url]
        assert advice in OLD.run(*line, status=1).stderr
    lab.assert_exports(hub, 1, quantized[1])


def test_the_status_shows_each_clients_release(lab):
    hub = NEW.hub(lab)
    release = NEW.run("--version").stdout.split()[1]
    for each in (OLD, NEW):
        each.follow(lab, each.name, hub.actor_url)
    wait_for_follower(hub, "old", release=None)
    wait_for_follower(hub, "new", release=release)
    rows = NEW.run("status", "--hub", hub.actor_url).stdout.splitlines()[-2:]
    assert {row.split()[0]: row.split()[-1] for row in rows} == {"old": "-", "new": release}


def test_the_old_run_and_follow_folders_open_whole(lab, small):
    hub = OLD.hub(lab)
    follower = OLD.follow(lab, "model", hub.actor_url)
    for number in range(3):
        OLD.run("publish", small[number], "--hub", hub.trainer_url)
    follower.wait_for_version(2)
    url = (hub.folder / "actor.url").read_text()
    follower.stop()
    hub.stop()

    hub.line[0] = follower.line[0] = NEW.sparrow
    hub.start()
    assert (hub.folder / "actor.url").read_text() == url
    for number in range(3):
        lab.assert_exports(hub, number, small[number])
    hub.publish(small[3])
    follower.start()
    lab.assert_reaches(follower, 3, small[3])
    sent = wait_for(lambda: hub.followers()["model"]["sent_bytes"], "the follower's bytes")
    assert sent < stored(hub, 0, "anchor").stat().st_size / 2


@pytest.mark.parametrize("relaying", [OLD, NEW], ids=["old-relay", "new-relay"])
def test_old_clients_are_invited_and_revoked(lab, small, relaying):
    hub = NEW.hub(lab)
    relaying.follow(lab, "relay", hub.invite("a"), "--region", "r", "--relay", "127.0.0.1:0")
    wait_for_follower(hub, "relay", invitation="a")
    follower = OLD.follow(lab, "served", hub.invite("b"), "--region", "r")
    wait_for_follower(hub, "served", relay="relay", invitation="b")
    hub.publish(small[0])
    lab.assert_reaches(follower, 0, small[0])
    assert hub.followers()["served"]["sent_bytes"] == 0
    hub.revoke("b")
    assert follower.wait() == 1 and "its invitation was revoked" in follower.log


def test_a_relay_with_few_descriptors_serves_old_followers_that_ask_for_more(lab, small):
    hub = NEW.hub(lab)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    flags = ["--region", "r", "--relay", "127.0.0.1:0"]
    relay = lab.follow("relay", hub.actor_url, *flags, preexec_fn=limit)
    wait_for_follower(hub, "relay")
    flags = ["--region", "r", "--streams", 32]
    followers = [OLD.follow(lab, name, hub.actor_url, *flags) for name in "abc"]
    relay.wait_for_log("leaves room for 32 streams")
    for name in "abc":
        wait_for_follower(hub, name, relay="relay")
    hub.publish(small[0])
    for follower in (relay, *followers):
        lab.assert_reaches(follower, 0, small[0])
    assert [name for name, each in hub.followers().items() if each["sent_bytes"]] == ["relay"]


def test_an_old_publisher_takes_the_run_over_only_with_a_good_version(lab, small, programs):
    hub = NEW.hub(lab)
    live = lab.enter_context(sparrowrl.Publisher(hub.trainer_url, timeout=60))
    live.publish(small[0])
    live.wait()
    [wrong] = save_steps(lab.folder, {"x": ("F32", (9,)), "y": ("U8", (9,))}, 1)
    assert "lacks 3" in OLD.run("publish", wrong, "--hub", hub.trainer_url, status=1).stderr
    parts = [OLD.start(lab, f"part-{i}", programs / "part", hub.trainer_url, i) for i in range(2)]
    for part in parts:
        assert part.wait() == 1 and "lacks 3" in part.log
    live.publish(small[1])
    assert live.wait().number == 1
    OLD.run("publish", small[2], "--hub", hub.trainer_url)
    with pytest.raises(sparrowrl.DeniedError, match="taken over"), live:
        live.publish(small[3])


def test_a_folder_with_checksums_goes_to_the_old_release_and_back(lab, small):
    with BusyRun(lab, small) as busy:
        hub = busy.hub
        hub.line[0] = OLD.sparrow
        hub.start()
        busy.assert_weights_are_right()
        busy.assert_jobs_are_right()
        hub.stop()
        hub.line[0] = NEW.sparrow
        hub.start()
        busy.assert_weights_are_right([0, 1, 2])
        assert hub.status()["batches"][0]["done"] == 3 and "damaged file" not in hub.log
