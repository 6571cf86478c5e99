"""The run outlives its hub."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import zstandard
from bucket_lab import wait_for_bucket

import command
import sparrowrl
from cluster import Hub, wait_for
from s3_proxy import error
from sync_lab import SMALL, save_unrelated, stored


def test_the_same_command_on_an_empty_folder_resumes_the_run(lab, small):
    hub = lab.hub()
    urls = [(hub.folder / f"{role}.url").read_text() for role in ("actor", "trainer")]
    invited, revoked = hub.invite("kept"), hub.invite("gone")
    hub.revoke("gone")
    followers = [lab.follow("a", urls[0].strip()), lab.follow("b", invited)]
    with sparrowrl.Publisher(urls[1].strip(), timeout=60) as publisher:
        for step in small[:3]:
            publisher.publish(step)
        publisher.wait()
        lab.assert_all_reach(followers, 2, small[2])
        lab.replace(hub)
        assert [(hub.folder / f"{role}.url").read_text() for role in ("actor", "trainer")] == urls
        lab.assert_exports(hub, 1, small[1])
        publisher.publish(small[3])
        assert publisher.wait().number == 2000
        assert publisher.publish(small[4]) == 2001
    lab.assert_all_reach(followers, 2001, small[4])
    assert [each.log.count("whole model") for each in followers] == [1, 1]
    assert "revoked" in command.failure("status", "--hub", revoked)
    assert "version 3 is not there" in command.failure(
        "export", 3, "-o", lab.folder / "o", "--hub", hub.actor_url
    )

    # The folder, its backup and the bucket all hold the chain across the skipped numbers.
    hub.kill()
    stored(hub, 2000, "json").write_text("damaged")
    hub.start()
    assert hub.publish(small[5])["version"] == 2002
    command.run("backup", "--dir", hub.folder, "-o", lab.folder / "backup")
    with Hub(lab.folder / "backup") as restored:
        lab.assert_exports(restored, 2002, small[5])
    lab.assert_reaches(lab.follow("late", hub.actor_url, "--seed", small[1]), 2002, small[5])
    lab.replace(hub)
    assert hub.publish(small[6])["version"] == 4000
    for number, step in {2: small[2], 2000: small[3], "latest": small[6]}.items():
        lab.assert_bucket_exports(number, step)


@pytest.mark.skipif("SPARROW_OLD_RELEASE" not in os.environ, reason="it needs the first release")
def test_clients_of_the_first_release_go_on_through_a_takeover(lab, small):
    old = Path(os.environ["SPARROW_OLD_RELEASE"], "build/sparrow")
    hub = lab.hub()
    followers = [*lab.followers(hub), lab.follow("old", hub.actor_url, program=old)]
    for number, step in zip((0, 1, 2000, 2001), small, strict=False):
        if number == 2000:
            lab.replace(hub)
        command.run("publish", step, "--hub", hub.trainer_url, program=old)
        lab.assert_all_reach(followers, number, step)
    assert [hub.followers()[name]["source"] for name in ("a", "old")] == ["bucket", "hub"]


def test_no_number_is_skipped_after_a_stop_or_on_the_same_folder(lab, small):
    hub = lab.hub(steps=small[:2])
    hub.kill()
    hub.start()
    assert hub.publish(small[2])["version"] == 2
    hub.stop()
    assert lab.hub().publish(small[3])["version"] == 3


def test_a_live_hub_that_is_replaced_stops_and_stays_out(lab, small):
    old = lab.hub(steps=small[:2])
    url_file = lab.folder / "hub.url"
    shutil.copy(old.folder / "actor.url", url_file)
    follower = lab.follow("a", f"@{url_file}")
    lab.assert_reaches(follower, 1, small[1])
    assert "Address already in use" in lab.hub_failure(listen=f"127.0.0.1:{old.port}")
    assert old.publish(small[2])["version"] == 2
    new = lab.hub()
    assert old.wait() == 1
    assert "another hub has taken the run over" in old.log
    shutil.copy(new.folder / "actor.url", url_file)
    new.publish(small[3])
    lab.assert_reaches(follower, 2000, small[3])
    assert "another hub has taken the run over" in lab.hub_failure(old.folder.name)
    assert new.publish(small[4])["version"] == 2001


def test_a_replaced_hub_acknowledges_nothing(lab, small):
    front = lab.new_front()
    old = lab.hub(front=front, steps=small[:1])
    # It cannot learn of the takeover by reading, so its write must be what fails.
    front.spoil(lambda r: r.method == "GET", front.hold)
    new = lab.hub()
    publisher = lab.start("publish", "publish", small[1], "--hub", old.trainer_url, "--timeout", 1)
    wait_for(lambda: old.status()["version"]["number"] == 1, "the version")
    front.heal()
    assert (old.wait(), publisher.wait()) == (1, 1)
    assert new.publish(small[2])["version"] == 2000
    lab.assert_bucket_exports("latest", small[2])


def test_of_hubs_that_start_together_one_goes_on(lab, small):
    lab.hub(steps=small[:2]).kill()
    line = ["--listen", "127.0.0.1:0", "--bucket", lab.url]
    hubs = [
        lab.start(name, "hub", "--dir", lab.folder / name, *line, env=lab.environment())
        for name in "wxyz"
    ]
    wait_for(lambda: sum(each.process.poll() is None for each in hubs) == 1, "three to stop")
    (left,) = [name for name, each in zip("wxyz", hubs, strict=True) if each.process.poll() is None]
    assert sum("another hub has taken the run over" in each.log for each in hubs) == 3
    command.run("publish", small[2], "--hub", f"@{lab.folder / left}/trainer.url")
    lab.assert_bucket_exports("latest", small[2])


def test_a_hub_cut_off_from_the_bucket_shares_no_number_with_its_successor(lab, small):
    front = lab.new_front()
    old = lab.hub(front=front, steps=small[:2])
    front.rule = lambda _: error(503, "ServiceUnavailable")
    new = lab.hub()
    assert [old.publish(step)["version"] for step in small[2:4]] == [2, 3]
    assert [new.publish(step)["version"] for step in small[4:6]] == [2000, 2001]
    front.heal()
    assert old.wait() == 1
    lab.assert_bucket_exports("latest", small[5])


def test_a_follower_that_is_ahead_keeps_its_weights_for_the_repeated_version(lab, small):
    hub = lab.hub()
    followers = lab.followers(hub)
    with sparrowrl.Publisher(hub.trainer_url, timeout=60) as publisher:
        publisher.publish(small[0])
        publisher.wait()
        lab.front.spoil(lambda r: r.writes_index, error(503, "SlowDown"))
        publisher.publish(small[1])
        lab.assert_all_reach(followers, 1, small[1])
        hub.kill()
        lab.front.heal()
        lab.replace(hub)
        assert publisher.wait().number == 2000
    lab.assert_all_reach(followers, 2000, small[1])
    assert [each.log.count("whole model") for each in followers] == [1, 1]


def test_a_resume_that_is_cut_short_leaves_the_old_hub_and_can_be_repeated(lab, large):
    old = lab.hub(steps=large[:2])
    front = lab.new_front()
    front.spoil(lambda r: r.reads_part, front.hold)
    line = ["hub", "--dir", lab.folder / "new", "--listen", "127.0.0.1:0", "--bucket", lab.url]
    for count, sent in enumerate((signal.SIGTERM, signal.SIGKILL)):
        new = lab.start("new", *line, env=lab.environment(front))
        new.wait_for_log("resuming the run", count + 1)
        new.process.send_signal(sent)
        assert new.wait() == -sent
    assert old.publish(large[2])["version"] == 2
    lab.assert_exports(lab.hub(name="new"), 2, large[2])


def test_a_damaged_last_delta_leaves_the_old_hub_running(lab, small):
    old = lab.hub(steps=small[:3])
    lab.store.put(f"{lab.prefix}/parts/{lab.file('delta', 2)['id']}.0", b"damaged")
    assert "cannot get version 2" in lab.hub_failure()
    assert old.publish(small[3])["version"] == 3


@pytest.mark.parametrize("dense", [False, True])
def test_versions_that_come_during_the_download_are_taken_over_too(lab, small, tmp_path, dense):
    steps = save_unrelated(tmp_path, SMALL, 5) if dense else small[:5]
    old, front = lab.hub(steps=steps[:2]), lab.new_front()
    front.spoil(lambda r: r.reads_part, front.hold)
    line = ["hub", "--dir", lab.folder / "new", "--listen", "127.0.0.1:0", "--bucket", lab.url]
    new = lab.start("new", *line, env=lab.environment(front))
    wait_for(lambda: any(r.reads_part for r in front.requests), "the download")
    for step in steps[2:]:
        old.publish(step)
    front.heal()
    new.wait_for_log("resuming at version 4")
    anchors = {path.name for path in (lab.folder / "new/versions").glob("*.anchor")}
    assert anchors == {f"{number:012}.anchor" for number in (0, 4 * dense)}


def test_a_run_stays_at_version_0_until_the_bucket_has_it(lab, small):
    hub = lab.hub()
    lab.front.spoil(lambda r: r.writes_part, error(503, "SlowDown"))
    with sparrowrl.Publisher(hub.trainer_url, timeout=60) as publisher:
        publisher.publish(small[0])
        hub.wait_for_log("the next version must wait for the bucket")
        with pytest.raises(sparrowrl.WaitTimeoutError):
            publisher.wait(timeout=0.2)
        hub.kill()
        lab.front.heal()
        lab.replace(hub)
        assert publisher.wait().number == 0
    lab.assert_bucket_exports(0, small[0])


def test_an_older_copy_of_the_folder_skips_the_numbers_of_the_original(lab, small):
    hub = lab.hub(steps=small[:2])
    shutil.copytree(hub.folder, lab.folder / "copy")
    lab.front.spoil(lambda r: r.writes_part, error(503, "SlowDown"))
    lab.start("publish", "publish", small[2], "--hub", hub.trainer_url)
    wait_for(lambda: lab.index()["newest"] == 2, "the index")
    hub.kill()
    assert lab.hub(name="copy", front=lab.new_front()).publish(small[3])["version"] == 2000


def test_a_folder_and_a_bucket_of_different_runs_are_both_left_alone(lab, small):
    with Hub(lab.folder / "other") as other:
        other.publish(small[5])
    hub = lab.hub(steps=small[:2])
    assert "a run that this folder's hub did not put there" in lab.hub_failure("other")
    hub.kill()
    for ending in ("json", "delta"):
        stored(hub, 1, ending).unlink()
    assert "it has version 1, which" in lab.hub_failure(hub.folder.name)
    lab.assert_bucket_exports("latest", small[1])
    with Hub(lab.folder / "other") as other:
        lab.assert_exports(other, 0, small[5])


def test_a_run_can_gain_a_bucket(lab, small):
    with Hub(lab.folder / "run") as before:
        for step in small[:3]:
            before.publish(step)
        assert before.status()["bucket"] is None
    hub = lab.hub(name="run")
    wait_for_bucket(hub, state="up", version=2)
    lab.replace(hub)
    lab.assert_exports(hub, "latest", small[2])


def test_the_golden_bucket_opens(lab):
    golden = command.ROOT / "tests/golden/bucket-1"
    for path in golden.rglob("*"):
        if path.is_file():
            lab.store.put(f"{lab.prefix}/{path.relative_to(golden)}", path.read_bytes())
    digests = {f["version"]["number"]: f["version"]["digest"] for f in lab.index()["files"]}
    assert sorted({f["kind"] for f in lab.index()["files"]}) == ["anchor", "cumulative", "delta"]
    for number, digest in digests.items():
        lab.run("export", number, "-o", lab.folder / f"v{number}")
        assert command.digest(lab.folder / f"v{number}") == digest
    hub = lab.hub()
    wait_for_bucket(hub, version=2000, pinned=[1])
    assert hub.publish(lab.folder / "v1")["version"] == 2001


def test_an_index_of_a_newer_release_or_a_damaged_one_is_not_overwritten(lab, small):
    hub = lab.hub(steps=small[:1])
    key = f"{lab.prefix}/run.json.zst"
    sound = lab.store.get(key)
    newer = zstandard.compress(json.dumps(lab.index() | {"format": 2}).encode())
    hub.process.send_signal(signal.SIGSTOP)
    for body, why in ((sound[:-1] + b"?", "is damaged"), (newer, "it needs a newer Sparrow")):
        lab.store.put(key, body)
        assert why in lab.hub_failure()
        assert lab.store.get(key) == body
    hub.process.send_signal(signal.SIGCONT)
    assert hub.wait() == 1
