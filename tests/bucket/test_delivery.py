"""Followers read from the bucket, and whatever the bucket does costs only time."""

import collections
import itertools
import random
import threading
import time
import urllib.request

import pytest
from bucket_lab import wait_for_bucket

import command
import sparrowrl
from browser import Browser
from cluster import wait_for
from s3_proxy import Response, error
from sync_lab import SMALL, flip_a_bit, save_steps, save_unrelated, stored, wait_for_follower


def flipped(request):
    response = request.forward()
    response.body = response.body[:-1] + bytes([response.body[-1] ^ 1])
    return response


def sent_by_hub(hub):
    return {name: each["received_bytes"]["hub"] for name, each in hub.followers().items()}


def test_each_file_goes_up_once_and_followers_read_it_there(lab, large):
    hub = lab.hub()
    followers = lab.followers(hub, "abc")
    for number, step in enumerate(large):
        hub.publish(step, "--seed", large[number - 1])
        assert lab.index()["files"][-1]["version"]["number"] == number
        lab.assert_all_reach(followers, number, step)
    written = collections.Counter(r.path for r in lab.front.requests if r.writes_part)
    assert len(written) == len(lab.parts()) > len(large)
    assert set(written.values()) == {1}
    assert sent_by_hub(hub) == dict.fromkeys("abc", 0)
    status, size = hub.status(), sum(lab.parts().values())
    assert status["sent_bytes"]["bucket"] == status["bucket"]["stored_bytes"] == size
    wait_for_follower(
        hub, "a", source="bucket", received_bytes={"hub": 0, "relay": 0, "base": 0, "bucket": size}
    )
    assert f"{lab.url} is up, at version 3" in command.run("status", "--hub", hub.actor_url).stdout


def test_the_metrics_give_its_state(lab, small):
    hub = lab.hub(steps=small[:2])
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        hub.status()["page"] + "metrics"
    )
    with page:
        lines = page.read().decode().splitlines()
    size = sum(lab.parts().values())
    assert {
        'sparrow_bucket_state{state="up"} 1',
        "sparrow_bucket_version 1",
        f"sparrow_bucket_stored_bytes {size}",
        f'sparrow_sent_bytes_total{{purpose="bucket"}} {size}',
    } <= set(lines)


@pytest.mark.slow
def test_the_page_gives_its_state(lab, small):
    hub = lab.hub(steps=small[:1])
    browser = lab.enter_context(Browser(lab.folder / "browser"))
    browser.open(hub.status()["page"])
    wait_for(lambda: "up" in browser.each("#tiles .big"), "the bucket's tile")
    lab.front.rule = lambda _: error(503, "SlowDown")
    wait_for(lambda: "failing" in browser.each("#tiles .big"), "its failure")


def test_a_part_is_read_while_a_later_one_is_on_its_way(lab, large):
    hub = lab.hub()
    followers = lab.followers(hub)
    lab.front.spoil(lambda r: r.writes_part and r.path.endswith(".2"), lab.front.hold)
    publisher = lab.start("publish", "publish", large[0], "--hub", hub.trainer_url)
    wait_for(lambda: sum(r.reads_part for r in lab.front.requests) == 4, "two parts for each")
    assert publisher.process.poll() is None
    lab.front.heal()
    assert publisher.wait() == 0
    lab.assert_all_reach(followers, 0, large[0])


def test_one_region_gets_its_steps_from_the_hub_and_two_from_the_bucket(lab, large):
    hub = lab.hub()
    region = [lab.follow("relay", hub.actor_url, "--region", "r", "--relay", "127.0.0.1:0")]
    region.append(lab.follow("behind", hub.actor_url, "--region", "r"))
    wait_for_follower(hub, "behind", relay="relay")
    for number in range(2):
        hub.publish(large[number])
        lab.assert_all_reach(region, number, large[number])
    step = lab.file("delta", 1)["bytes"]
    assert sent_by_hub(hub) == {"relay": step, "behind": 0}
    lone = lab.follow("lone", hub.actor_url)
    lab.assert_reaches(lone, 1, large[1])
    hub.publish(large[2])
    lab.assert_all_reach([*region, lone], 2, large[2])
    assert sent_by_hub(hub) == {"relay": step, "behind": 0, "lone": 0}
    assert hub.followers()["behind"]["source"] == "relay"


@pytest.mark.slow
def test_a_region_keeps_its_relay_while_that_waits_for_the_bucket(lab, large):
    hub = lab.hub()
    relay = lab.follow("relay", hub.actor_url, "--region", "r", "--relay", "127.0.0.1:0")
    behind = lab.follow("behind", hub.actor_url, "--region", "r")
    wait_for_follower(hub, "behind", relay="relay")
    lab.front.spoil(lambda r: r.writes_part, lambda r: time.sleep(24) or r.forward())
    hub.publish(large[0])
    lab.assert_all_reach([relay, behind], 0, large[0])
    assert "leaving the relay" not in behind.log
    assert sent_by_hub(hub) == {"relay": 0, "behind": 0}


def starts(lab):
    files = lab.index()["files"]
    return [(f["kind"], f["version"]["number"]) for f in files if f["kind"] != "delta"]


def test_a_late_joiner_reads_the_base_and_a_cumulative_delta(lab, tmp_path):
    steps = save_steps(tmp_path, SMALL, 25, share=0.05)
    hub = lab.hub("--max-disk", "290K", steps=steps[:24])
    assert hub.status()["oldest_version"] > 0
    assert starts(lab) == [("anchor", 0)]
    lab.assert_reaches(lab.follow("late", hub.actor_url), 23, steps[23])
    hub.publish(steps[24])
    assert starts(lab) == [("anchor", 0), ("cumulative", 23)]
    assert "from the bucket, 0 B from the hub" in (tmp_path / "late.log").read_text()
    lab.assert_bucket_exports("latest", steps[24])
    lab.replace(hub)
    lab.assert_exports(hub, 24, steps[24])
    assert hub.status()["base"] is not None


def test_a_damaged_base_is_not_offered_again(lab, tmp_path):
    steps = save_steps(tmp_path, SMALL, 24, share=0.05)
    hub = lab.hub("--max-disk", "290K", steps=steps)
    assert hub.status()["oldest_version"] > 0
    flip_a_bit(stored(hub, 0, "anchor"))
    lab.assert_reaches(lab.follow("late", hub.actor_url), 23, steps[23])
    assert hub.status()["base"] is None
    lab.assert_bucket_exports(0, steps[0])


@pytest.mark.slow
def test_a_long_chain_is_renewed_by_a_cumulative_delta_and_no_anchor(lab, tmp_path):
    steps = save_steps(tmp_path, {"a": ("BF16", (1024, 1024))}, 140, share=0.001)
    hub = lab.hub()
    with sparrowrl.Publisher(hub.trainer_url, timeout=60) as publisher:
        for step in steps:
            publisher.publish(step)
    wait_for(lambda: [kind for kind, _ in starts(lab)] == ["anchor", "cumulative"], "a new start")
    assert stored(hub, 128, "anchor").exists()
    lab.front.requests.clear()
    lab.assert_bucket_exports("latest", steps[-1])
    assert sum(r.reads_part for r in lab.front.requests) <= 2 + 12


def test_passing_errors_redirects_and_cuts_are_retried(lab, large):
    hub = lab.hub()
    followers = lab.followers(hub)
    seen, lock = collections.Counter(), threading.Lock()
    faults = itertools.cycle(
        [
            error(409, "ConditionalRequestConflict"),
            error(429, "SlowDown"),
            error(500, "InternalError"),
            None,
            "lost",
            Response(307),
            "cut",
            error(503, "SlowDown"),
        ]
    )

    def rule(request):
        with lock:
            seen[request.method, request.path] += 1
            fault = next(faults) if seen[request.method, request.path] % 2 else "none"
        if not isinstance(fault, str):
            return fault
        response = request.forward()
        response.sent = len(response.body) // 2 if fault == "cut" and request.reads_part else None
        return None if fault == "lost" else response

    lab.front.rule = rule
    for number, step in enumerate(large):
        hub.publish(step)
        assert lab.index()["files"][-1]["version"]["number"] == number
        lab.assert_all_reach(followers, number, step)
    assert sent_by_hub(hub) == {"a": 0, "b": 0}
    lab.assert_bucket_exports(3, large[3])


def test_a_follower_follows_a_redirect_and_renews_an_expired_link(lab, large):
    hub = lab.hub(steps=large[:1])
    elsewhere, held = lab.new_front(), {}
    elsewhere.rule = lambda request: held[request.target].forward()

    def rule(request):
        if not request.reads_part:
            return request.forward()
        # A link is signed by the second, so only a newer one differs.
        if held.setdefault(request.path, request).target == request.target:
            return error(403, "AccessDenied")
        held[request.path + "/moved"] = request
        return Response(302, headers={"Location": f"{elsewhere.endpoint}{request.path}/moved"})

    lab.front.rule = rule
    lab.assert_reaches(lab.follow("a", hub.actor_url), 0, large[0])
    assert sent_by_hub(hub) == {"a": 0}
    assert len(elsewhere.requests) == len(lab.parts())


@pytest.mark.parametrize(
    ("outcome", "why"),
    [
        (flipped, "it sent a piece that is not the hub's"),
        (Response(200, b"<html>Sign in</html>"), "it sent too few bytes"),
        (error(404, "NoSuchKey"), "it lacks a part of the file"),
        pytest.param(error(503, "SlowDown"), "it answers 503", marks=pytest.mark.slow),
        pytest.param("hold", "it sends only 0 B a second", marks=pytest.mark.slow),
    ],
)
def test_a_follower_that_cannot_read_it_turns_to_the_hub(lab, large, outcome, why):
    hub = lab.hub(steps=large[:1])
    lab.front.spoil(lambda r: r.reads_part, lab.front.hold if outcome == "hold" else outcome)
    lab.assert_reaches(lab.follow("a", hub.actor_url), 0, large[0])
    wait_for_follower(hub, "a", source="hub", bucket_failure=why)
    assert f"a could not read it: {why}" in command.run("status", "--hub", hub.actor_url).stdout
    lab.front.heal()
    lab.assert_bucket_exports(0, large[0])


def test_a_part_that_is_stored_wrong_is_written_again(lab, large):
    hub = lab.hub(steps=large[:1])
    key = f"{lab.prefix}/parts/{lab.file('anchor', 0)['id']}.1"
    sound = lab.store.get(key)
    lab.store.put(key, random.Random(1).randbytes(len(sound)))
    assert "are damaged" in lab.run("export", 0, "-o", lab.folder / "out", status=1).stderr
    assert not list(lab.folder.glob("*out*")) + list(lab.folder.glob(".sparrow*"))
    lab.assert_reaches(lab.follow("a", hub.actor_url), 0, large[0])
    wait_for(lambda: lab.store.get(key) == sound, "the repair")


def test_a_part_that_is_wrong_while_its_file_goes_up_is_written_again(lab, large):
    hub = lab.hub()
    lab.front.spoil(lambda r: r.writes_part and r.path.endswith(".2"), lab.front.hold)
    lab.start("publish", "publish", large[0], "--hub", hub.trainer_url)
    wait_for(lambda: len(lab.parts()) == 2, "the first parts")
    key = f"{lab.prefix}/parts/{min(lab.parts())}"
    sound = lab.store.get(key)
    lab.store.put(key, bytes(len(sound)))
    lab.assert_reaches(lab.follow("a", hub.actor_url), 0, large[0])
    wait_for(lambda: lab.store.get(key) == sound, "the repair")


def test_damage_on_the_hubs_disk_does_not_reach_the_bucket(lab, small):
    hub = lab.hub(steps=small[:1])
    lab.front.spoil(lambda r: r.writes_part, error(503, "SlowDown"))
    publisher = lab.start("publish", "publish", small[1], "--hub", hub.trainer_url)
    wait_for(stored(hub, 1, "json").exists, "the commit")
    flip_a_bit(stored(hub, 1, "delta"))
    time.sleep(0.1)  # A part that was read before the damage may still be on its way.
    lab.front.heal()
    assert publisher.wait() == 0
    wait_for_bucket(hub, version=1)
    assert starts(lab) == [("anchor", 0), ("anchor", 1)]
    lab.assert_bucket_exports(1, small[1])


@pytest.mark.parametrize(
    ("chosen", "outcome", "state", "why"),
    [
        (
            lambda r: r.method == "PUT",
            error(507, "XMinioStorageFull"),
            "failing",
            "507 XMinioStorageFull",
        ),
        pytest.param(lambda r: True, None, "failing", "lost with it", marks=pytest.mark.slow),
        pytest.param(lambda r: True, "hold", "slow", "took longer", marks=pytest.mark.slow),
    ],
    ids=["full", "down", "slow"],
)
def test_the_run_goes_on_without_it_and_the_gap_is_filled(lab, large, chosen, outcome, state, why):
    hub = lab.hub(steps=large[:1])
    followers = lab.followers(hub)
    lab.assert_all_reach(followers, 0, large[0])
    lab.front.spoil(chosen, lab.front.hold if outcome == "hold" else outcome)
    for number in (1, 2):
        hub.publish(large[number])
        lab.assert_all_reach(followers, number, large[number])
    assert why in wait_for_bucket(hub, state=state, version=0)["why"]
    assert f"going on without {lab.url}" in hub.log
    before = sent_by_hub(hub)
    lab.front.heal()
    wait_for_bucket(hub, state="up", version=2)
    hub.publish(large[3])
    lab.assert_all_reach(followers, 3, large[3])
    assert sent_by_hub(hub) == before
    for number, step in enumerate(large):
        lab.assert_bucket_exports(number, step)


@pytest.mark.slow
def test_a_frozen_store_is_never_called_up_while_it_lacks_a_version(lab, small):
    hub = lab.hub(steps=small[:1])
    lab.front.spoil(lambda r: True, lab.front.hold)
    hub.publish(small[1])
    states = set()

    def rest_has_ended():
        states.add(hub.status()["bucket"]["state"])
        return states != {"slow"}

    wait_for(rest_has_ended, "the rest to end")
    assert states == {"slow", "behind"} and f"using {lab.url} again" not in hub.log
    lab.front.heal()
    wait_for_bucket(hub, state="up", version=1)
    hub.wait_for_log(f"using {lab.url} again")


def test_a_hub_that_stops_says_what_it_lacks(lab, small):
    hub = lab.hub(steps=small[:1])
    assert "holds no run, so a new one begins" in hub.log
    lab.front.spoil(lambda r: r.method == "PUT", error(503, "SlowDown"))
    hub.publish(small[1])
    hub.stop()
    assert f"{lab.url} lacks version 1: keep {hub.folder}," in hub.log
    lab.front.heal()
    hub.start()
    wait_for_bucket(hub, state="up", version=1)
    hub.stop()
    assert hub.log.count("lacks version") == 1


@pytest.mark.slow
def test_a_gap_that_the_hub_has_deleted_is_closed_with_an_anchor(lab, tmp_path):
    steps = save_unrelated(tmp_path, SMALL, 12)
    hub = lab.hub("--max-disk", "500K", steps=steps[:1])
    lab.front.rule = lambda _: None
    for step in steps[1:]:
        hub.publish(step)
    assert hub.status()["oldest_version"] > 1
    lab.front.heal()
    wait_for_bucket(hub, state="up", version=11)
    lab.assert_bucket_exports("latest", steps[11])


def test_a_bucket_that_is_emptied_is_filled_again(lab, small):
    hub = lab.hub(steps=small[:3])

    # MinIO lets any write replace a deleted index, so only a hub with nothing to write misses it.
    def the_hub_misses_its_index():
        if "which is written again" in hub.log:
            return True
        lab.store.delete(f"{lab.prefix}/run.json.zst")
        return False

    for name in lab.store.sizes(f"{lab.prefix}/"):
        lab.store.delete(f"{lab.prefix}/{name}")
    wait_for(the_hub_misses_its_index, "a message about the index")
    hub.wait_for_log("has lost parts of")
    wait_for(lambda: "run.json.zst" in lab.store.sizes(f"{lab.prefix}/"), "the index")
    wait_for(lambda: len(lab.parts()) == len(lab.index()["files"]) == 3, "the files")
    wait_for_bucket(hub, state="up", version=2)
    lab.assert_bucket_exports(2, small[2])
