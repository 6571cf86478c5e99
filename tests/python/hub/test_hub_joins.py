"""Followers that start late: from a neighbour, or from a seed that is the run's base model."""

import re
import signal
import time

import pytest

import checkpoints
import sparrowrl
from cluster import wait_for
from sync_lab import (
    LARGE,
    SIDE_FILES,
    SMALL,
    flip_a_bit,
    save_steps,
    stored,
    wait_for_follower,
)

AUTO = ("--region", "auto")


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Steps of 2 MB."""
    specs = {"a": ("BF16", (1024, 800)), "b": ("BF16", (300, 300)), "c": ("F32", (300,))}
    return save_steps(tmp_path_factory.mktemp("joins"), specs, 40, share=0.01)


def anchor_bytes(hub):
    return max((hub.folder / "versions").glob("*.anchor")).stat().st_size


def sent_for_joins(hub):
    return hub.status()["sent_bytes"]["joins"]


def publish(hub, checkpoints):
    with sparrowrl.Publisher(hub.trainer_url, timeout=60) as publisher:
        for each in checkpoints:
            publisher.publish(each)


def start_warm_relay(lab, hub, steps, number, *flags):
    """It starts from a seed, so it has no anchor to pass on."""
    relay = lab.follow("relay", hub.actor_url, *(flags or AUTO), "--seed", steps[number])
    wait_for_follower(hub, "relay", active=number)
    return relay


def test_eight_joiners_beside_a_relay_cost_the_hub_nothing(lab, steps):
    hub = lab.hub()
    publish(hub, steps[:10])
    start_warm_relay(lab, hub, steps, 9)
    before = sent_for_joins(hub)
    joiners = [lab.follow(name, hub.actor_url, *AUTO) for name in "abcdefgh"]
    for joiner in joiners:
        lab.assert_reaches(joiner, 9, steps[9])
        assert re.search(
            r"joining: fetching the whole model, about 1\.\d+ MB from the relay", joiner.log
        )
        assert "with 0 B from the hub" in joiner.log
        status = wait_for_follower(hub, joiner.folder.name, active=9, source="relay", relay="relay")
        assert status["received_bytes"]["relay"] > 0.9 * anchor_bytes(hub)
        assert status["sync_seconds"] is None and re.fullmatch("auto-[0-9a-f]{8}", status["region"])
    assert sent_for_joins(hub) == before
    publish(hub, steps[10:11])
    assert wait_for_follower(hub, "a", active=10)["sync_seconds"] is not None
    assert 1 <= hub.status()["sent_bytes"]["steps"] / stored(hub, 10, "delta").stat().st_size < 1.1


def test_a_region_needs_no_anchor_although_every_relay_is_replaced(lab, steps):
    hub = lab.hub()
    publish(hub, steps[:6])
    relay = start_warm_relay(lab, hub, steps, 5)
    for number in range(6, 30, 6):
        heir = lab.follow(f"heir-{number}", hub.actor_url, *AUTO)
        lab.assert_reaches(heir, number - 1, steps[number - 1])
        relay.kill()
        relay = heir
        wait_for_follower(hub, heir.folder.name, relay=None)
        publish(hub, steps[number : number + 6])
        lab.assert_reaches(heir, number + 5, steps[number + 5])
    assert sent_for_joins(hub) < anchor_bytes(hub) / 100


@pytest.mark.parametrize("seeded", [False, True], ids=["anchor", "base"])
def test_a_cold_region_shares_one_download(lab, steps, seeded):
    hub = lab.hub()
    publish(hub, steps[:20])
    proxy = lab.proxy(hub.port)
    proxy.stalls_from = 1
    seed = ["--seed", steps[0]] * seeded
    first = lab.follow("first", proxy.url(hub.folder / "actor.url"), *AUTO, *seed)
    wait_for_follower(hub, "first")
    others = [lab.follow(name, hub.actor_url, *AUTO) for name in "abc"]

    def reasons():
        return [(each["behind"] or {}).get("reason") for each in hub.status()["followers"][1:]]

    wait_for(lambda: reasons() == ["awaiting-relay"] * 3, "the others to depend on the first")
    proxy.release()
    for follower in (first, *others):
        lab.assert_reaches(follower, 19, steps[19])
    assert [name for name, each in hub.followers().items() if each["sent_bytes"]] == ["first"]


def test_a_joiner_leaves_the_hub_for_a_relay_that_appears(lab, steps):
    hub = lab.hub()
    publish(hub, steps[:10])
    proxy = lab.proxy(hub.port)
    url = proxy.url(hub.folder / "actor.url")
    proxy.stalls_from = 1
    joiner = lab.follow("f", url, *AUTO)
    joiner.wait_for_log("from the hub")
    start_warm_relay(lab, hub, steps, 9)
    lab.assert_reaches(joiner, 9, steps[9])
    assert "with 0 B from the hub" in joiner.log


def test_a_follower_that_was_away_gets_its_steps_from_the_relay(lab, steps):
    hub = lab.hub()
    publish(hub, steps[:1])
    start_warm_relay(lab, hub, steps, 0)
    follower = lab.follow("f", hub.actor_url, *AUTO)
    follower.wait_for_version(0)
    follower.process.send_signal(signal.SIGSTOP)
    publish(hub, steps[1:20])
    wait_for_follower(hub, "relay", active=19)
    follower.process.send_signal(signal.SIGCONT)
    lab.assert_reaches(follower, 19, steps[19])
    assert follower.log.count("the whole model") == 1 and hub.followers()["f"]["sent_bytes"] == 0


def test_a_relay_with_no_room_for_a_snapshot_goes_on_following(lab, steps, small_disk, monkeypatch):
    hub = lab.hub()
    publish(hub, steps[:6])
    (small_disk / "filler").write_bytes(bytes(1_000_000))
    with monkeypatch.context() as changed:
        changed.setenv("TMPDIR", str(small_disk))
        relay = start_warm_relay(lab, hub, steps, 5, "--region", "r", "--relay", "127.0.0.1:0")
    joiner = lab.follow("f", hub.actor_url, "--region", "r")
    lab.assert_reaches(joiner, 5, steps[5])
    assert "cannot write a snapshot for a joiner: it needs about" in relay.log
    assert wait_for_follower(hub, "f", active=5)["source"] == "hub"
    # One that lacks only a few steps keeps its weights while it asks for a snapshot.
    lab.assert_reaches(
        lab.follow("g", hub.actor_url, "--region", "r", "--seed", steps[1]), 5, steps[5]
    )
    assert hub.followers()["g"]["sent_bytes"] < anchor_bytes(hub) / 10
    publish(hub, steps[6:7])
    lab.assert_reaches(relay, 6, steps[6])


def test_the_status_names_the_hub_while_it_serves_in_place_of_a_relay(lab, steps):
    hub = lab.hub()
    publish(hub, steps[:9])
    start_warm_relay(lab, hub, steps, 8, "--region", "r", "--relay", "127.0.0.1:0")
    lab.follow("f", hub.actor_url, "--region", "r", "--seed", steps[7])
    assert wait_for_follower(hub, "f", active=8, relay="relay")["source"] == "hub"


def test_a_joiner_shows_its_progress(lab, large):
    hub = lab.hub(steps=large[:1])
    proxy = lab.proxy(hub.port)
    proxy.limit = 0
    joiner = lab.follow("f", proxy.url(hub.folder / "actor.url"), "--streams", 1)

    def trickle_until_logged():
        proxy.limit += 30_000
        time.sleep(0.1)
        return re.search(
            r"joining: [\d.]+ MB of 5\.\d+ MB from the hub, at .* \d+ s left", joiner.log
        )

    wait_for(trickle_until_logged, "a line of progress")
    status = hub.followers()["f"]
    assert 0 < status["join"]["bytes"] < status["join"]["total_bytes"] == anchor_bytes(hub)
    assert status["join"]["seconds_left"] > 0 and "s left" in status["behind"]["why"]
    proxy.release()
    assert wait_for_follower(hub, "f", active=0)["join"] is None


def test_a_link_that_cannot_keep_up_with_dense_steps_says_so_and_gets_a_model(lab):
    dense = [save_steps(lab.folder / str(seed), LARGE, 1, seed)[0] for seed in range(3)]
    hub = lab.hub("--max-disk", 4 * 8 * 2**20, steps=dense[:1])
    proxy = lab.proxy(hub.port)
    proxy.limit = 1e6
    joiner = lab.follow("f", proxy.url(hub.folder / "actor.url"), "--streams", 1)
    with sparrowrl.Publisher(hub.trainer_url, timeout=60) as publisher:
        for number in range(1, 20):
            proxy.wait_until_held()
            publisher.publish(dense[number % 2 + 1], step=number)
            publisher.wait()
            proxy.limit += 1e6
            if re.search(r"version \d+: ", joiner.log):
                break
        else:
            pytest.fail(f"it has no version after three anchors' worth:\n{joiner.log}")
    assert "the link cannot keep up" in joiner.log or number < 8


# ---- From the base model ----


def test_the_base_outlasts_retention_and_a_restart(lab, steps):
    hub = lab.hub("--max-disk", 4_400_000)
    publish(hub, steps + (steps[-2:0:-1] + steps[2:]) * 3)
    newest = hub.status()["version"]["number"]
    assert stored(hub, 0, "anchor").exists() and not stored(hub, 1, "json").exists()
    hub.kill()
    hub.start()
    for name in "ab":
        lab.assert_reaches(lab.follow(name, hub.actor_url, "--seed", steps[0]), newest, steps[-1])
        assert hub.followers()[name]["sent_bytes"] < anchor_bytes(hub) / 8
    assert hub.log.count("made a cumulative delta") == 1
    assert hub.status()["disk_bytes"] <= 4_400_000

    hub.kill()
    flip_a_bit(stored(hub, 0, "anchor"))
    hub.start()
    lab.assert_reaches(lab.follow("c", hub.actor_url, "--seed", steps[0]), newest, steps[-1])
    assert "can no longer join from the base model" in hub.log and hub.status()["base"] is None


def test_a_seed_may_differ_from_the_first_version_in_its_tensors(lab, steps):
    hub = lab.hub()
    publish(hub, steps[:12])
    base = checkpoints.load(steps[0])
    differing = {"a": base["a"], "b": base["c"], "lm_head": base["a"]}
    seed = checkpoints.save_folder(lab.folder / "seed", differing, files={"config.json": b"{}"})
    lab.assert_reaches(lab.follow("f", hub.actor_url, "--seed", seed), 11, steps[11])
    assert 0.1 < hub.followers()["f"]["sent_bytes"] / anchor_bytes(hub) < 0.2


@pytest.mark.parametrize(
    ("names", "why"), [("abc", "not those that the run began from"), ("bc", "it lacks 1.64 MB of")]
)
def test_a_seed_that_is_not_the_base_is_named_as_such(lab, steps, names, why):
    hub = lab.hub()
    publish(hub, steps[:6])
    tensors = {name: checkpoints.load(steps[20])[name] for name in names}
    seed = checkpoints.save_folder(lab.folder / "seed", tensors, files=SIDE_FILES)
    follower = lab.follow("f", hub.actor_url, "--seed", seed)
    lab.assert_reaches(follower, 5, steps[5])
    assert why in follower.log


def test_the_hub_says_when_its_disk_limit_costs_it_the_base(lab, tmp_path):
    hub = lab.hub("--max-disk", "240K", steps=save_steps(tmp_path, SMALL, 24, share=0.05))
    assert hub.status()["base"] is None
    assert hub.log.count("the disk limit has no room for version 0") == 1
