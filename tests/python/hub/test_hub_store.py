"""The hub's folder: history, clean-up, damage, full disks and backups."""

import json
import os
import shutil
from pathlib import Path

import pytest

import checkpoints
import command
from sync_lab import SMALL, assert_same, flip_a_bit, save_steps, stored, wait_for_follower

GOLDEN = command.ROOT / "tests" / "golden" / "store-1"


def disk_bytes(hub):
    return sum(path.stat().st_size for path in (hub.folder / "versions").glob("0*"))


def test_any_retained_version_can_be_exported(lab, small):
    hub = lab.hub()
    export = ["export", 4, "-o", lab.folder / "out", "--hub", hub.actor_url]
    assert "no version has been published" in command.failure(*export)
    for step in small[:4]:
        hub.publish(step)
    for number in range(4):
        lab.assert_exports(hub, number, small[number])
    assert "it keeps versions 0 to 3" in command.failure(*export)
    assert not (lab.folder / "out").exists()


def test_the_first_version_may_be_published_with_a_seed(lab, small):
    hub = lab.hub()
    assert hub.publish(small[1], "--seed", small[0])["version"] == 0
    lab.assert_exports(hub, 0, small[1])


def test_a_step_costs_a_delta_on_the_wire_and_on_disk(lab, large):
    hub = lab.hub(steps=large[:1])
    proxy = lab.proxy(hub.port)
    io = Path(f"/proc/{hub.process.pid}/io")
    before = int(io.read_text().split()[3])
    url = proxy.url(hub.folder / "trainer.url")
    step = command.run_json("publish", large[1], "--seed", large[0], "--hub", url)
    assert step["delta_bytes"] == stored(hub, 1, "delta").stat().st_size < step["dense_bytes"] / 20
    assert proxy.up + proxy.down < step["dense_bytes"] / 10
    assert int(io.read_text().split()[3]) - before < step["dense_bytes"] / 10


def test_a_rollback_is_one_more_version(lab, small):
    hub = lab.hub()
    follower = lab.follow("f", hub.actor_url)
    eighty = hub.publish(small[0], "--step", 80)
    hub.publish(small[5], "--step", 100)
    lab.assert_reaches(follower, 1, small[5])
    back = hub.publish(small[0], "--step", 80)
    assert (back["version"], back["step"], back["digest"]) == (2, 80, eighty["digest"])
    lab.assert_reaches(follower, 2, small[0])
    hub.kill()
    hub.start()
    assert hub.publish(small[0])["version"] == 3
    lab.assert_reaches(follower, 3, small[0])


def test_losing_tensors_needs_an_option(lab, small):
    hub = lab.hub(steps=small[:1])
    follower = lab.follow("f", hub.actor_url)
    fewer = save_steps(lab.folder, {"a": SMALL["a"], "new": ("F16", (7,))}, 1)[0]
    assert "lacks 2 of its parent's tensors (b, c)" in command.failure(
        "publish", fewer, "--hub", hub.trainer_url
    )
    assert hub.publish(fewer, "--allow-removal")["version"] == 1
    lab.assert_reaches(follower, 1, fewer)


def test_anchors_and_clean_up_keep_to_the_cap(lab):
    steps = save_steps(lab.folder, SMALL, 24, share=0.3)
    hub = lab.hub("--max-disk", "350K")
    for step in steps:
        hub.publish(step)
        assert hub.status()["disk_bytes"] <= 350_000
    hub.kill()
    assert disk_bytes(hub) <= 350_000
    hub.start()
    oldest = hub.status()["oldest_version"]
    assert oldest > 0
    lab.assert_exports(hub, oldest, steps[oldest])
    lab.assert_reaches(lab.follow("empty", hub.actor_url), 23, steps[23])
    lab.assert_reaches(lab.follow("pruned", hub.actor_url, "--seed", steps[0]), 23, steps[23])


def test_a_cap_that_is_too_small_refuses_the_version(lab, small, large):
    hub = lab.hub("--max-disk", "1M", steps=small[:2])
    publish = ["publish", large[0], "--allow-removal", "--hub", hub.trainer_url]
    assert "Raise --max-disk" in command.failure(*publish)
    assert hub.publish(small[2])["version"] == 2
    lab.assert_exports(hub, 2, small[2])


def fill(disk, leaving=0):
    free = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_frsize - leaving))


def test_a_full_disk_keeps_the_hubs_last_version(lab, small, small_disk):
    hub = lab.hub(name="run", steps=small[:2])
    hub.stop()
    shutil.move(hub.folder, small_disk / "run")
    hub.folder.symlink_to(small_disk / "run")
    hub.start()
    other = save_steps(lab.folder, SMALL, 1, seed=1)[0]
    fill(small_disk, leaving=16384)
    assert "No space left" in command.failure("publish", other, "--hub", hub.trainer_url)
    (small_disk / "filler").unlink()
    fill(small_disk)
    hub.kill()
    hub.start()
    lab.assert_exports(hub, 1, small[1])
    (small_disk / "filler").unlink()
    assert hub.publish(other)["version"] == 2
    lab.assert_exports(hub, 2, other)


def test_a_repair_that_finds_the_disk_full_is_tried_again(lab, small, small_disk):
    hub = lab.hub(name="disk/run", steps=small[:2])
    fill(small_disk, leaving=16384)
    flip_a_bit(stored(hub, 1, "delta"))
    follower = lab.follow("f", hub.actor_url)
    hub.wait_for_log("no anchor for version 1")
    (small_disk / "filler").unlink()
    lab.assert_reaches(follower, 1, small[1])


def test_a_full_disk_keeps_a_followers_last_version(lab, small, small_disk):
    hub = lab.hub(steps=small[:1])
    follow = ["follow", "--dir", small_disk / "m", "--hub", hub.actor_url, "--until"]
    command.run(*follow, 0)
    hub.publish(small[1])
    fill(small_disk, leaving=65536)
    assert "No space left" in command.failure(*follow, 1)
    assert_same(small_disk / "m" / "current", small[0])
    (small_disk / "filler").unlink()
    command.run(*follow, 1)
    assert_same(small_disk / "m" / "current", small[1])


DAMAGE = {
    "flipped": flip_a_bit,
    "emptied": lambda path: path.write_bytes(b""),
    "removed": Path.unlink,
    "swapped": lambda path: shutil.copy(path.with_name("000000000002.delta"), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", [(0, "anchor"), (1, "delta")], ids=["anchor", "delta"])
def test_a_running_hub_repairs_its_files(lab, small, file, damage):
    hub = lab.hub(steps=small[:3])
    DAMAGE[damage](stored(hub, *file))
    lab.assert_reaches(lab.follow("f", hub.actor_url), 2, small[2])
    assert "damaged file" in hub.log
    hub.kill()
    hub.start()
    lab.assert_exports(hub, 2, small[2])


def test_a_hub_does_not_start_on_a_broken_chain(lab, small):
    hub = lab.hub(steps=small[:3])
    hub.stop()
    flip_a_bit(stored(hub, 1, "delta"))
    message = command.failure("hub", "--dir", hub.folder, "--listen", "127.0.0.1:0")
    assert "cannot rebuild version 2" in message and "000000000001.delta" in message


@pytest.mark.parametrize("damage", ["flipped", "swapped"])
def test_an_older_anchor_makes_up_for_a_damaged_one(lab, small, damage):
    hub = lab.hub(steps=small[:3])
    hub.stop()
    anchor = stored(hub, 2, "anchor")
    command.write_anchor(small[2 if damage == "flipped" else 5], anchor)
    if damage == "flipped":
        flip_a_bit(anchor)
    hub.start()
    assert not anchor.exists()
    lab.assert_exports(hub, 2, small[2])


def test_files_without_a_record_are_no_version(lab, small):
    hub = lab.hub(steps=small[:2])
    hub.stop()
    command.write_anchor(small[1], stored(hub, 1, "anchor"))
    stored(hub, 1, "json").unlink()
    for path in hub.folder.glob("ledger.sqlite*"):
        path.unlink()
    hub.start()
    assert hub.publish(small[2])["version"] == 1
    assert not stored(hub, 1, "anchor").exists()
    lab.assert_exports(hub, 1, small[2])


def test_a_live_run_is_backed_up_and_restored_at_a_new_address(lab, large):
    hub = lab.hub(steps=large[:2])
    url = shutil.copy(hub.folder / "actor.url", lab.folder / "given.url")
    follower = lab.follow("f", f"@{url}")
    follower.wait_for_version(1)
    backup = command.run_json("backup", "--dir", hub.folder, "-o", lab.folder / "copy")
    assert backup == {"version": 1}
    hub.kill()
    shutil.rmtree(hub.folder)

    restored = lab.hub(name="copy")
    shutil.copy(restored.folder / "actor.url", url)
    wait_for_follower(restored, "f", active=1)
    step = restored.publish(large[2])
    lab.assert_reaches(follower, 2, large[2])
    assert restored.followers()["f"]["sent_bytes"] < step["dense_bytes"] / 10


def test_a_follower_that_is_ahead_of_a_backup_goes_back(lab, small):
    hub = lab.hub(steps=small[:1])
    follower = lab.follow("f", hub.actor_url)
    command.run("backup", "--dir", hub.folder, "-o", lab.folder / "copy")
    hub.publish(small[1])
    follower.wait_for_version(1)
    hub.kill()
    restored = lab.hub(name="copy", port=hub.port)
    step = restored.publish(small[7])
    follower.wait_for_log(f"version 1: digest {step['digest']}")
    assert_same(follower.current, small[7])


def test_backups_taken_during_publishing_and_clean_up_are_whole(lab, small):
    hub = lab.hub("--max-disk", "350K", steps=small[:1])
    taken = {}
    for step in small[1:]:
        flags = ["--encoding", "dense", "--hub", hub.trainer_url]
        publisher = lab.start("publish", "publish", step, *flags)
        for _ in range(3):
            name = f"copy-{len(taken)}"
            taken[name] = command.run_json("backup", "--dir", hub.folder, "-o", lab.folder / name)
        assert publisher.wait() == 0, publisher.log
    assert not stored(hub, 0, "anchor").exists()
    for name, backup in list(taken.items())[::2]:
        with lab.hub(name=name) as restored:
            assert restored.status()["version"]["digest"] == command.digest(
                small[backup["version"]]
            )


def test_the_first_format_of_a_runs_folder_still_opens(lab):
    shutil.copytree(GOLDEN / "versions", lab.folder / "run" / "versions")
    hub = lab.hub()
    for number, digest in enumerate(json.loads((GOLDEN / "digests.json").read_text())):
        out = lab.folder / f"out-{number}"
        command.run("export", number, "-o", out, "--hub", hub.actor_url)
        assert command.digest(out) == digest
        assert checkpoints.side_files(out) == {"config.json": b'{"model_type": "test"}'}
    assert hub.status()["version"]["step"] == 20
    assert hub.publish(lab.folder / "out-0")["version"] == 3


def test_a_newer_format_is_refused(lab):
    shutil.copytree(GOLDEN / "versions", lab.folder / "run" / "versions")
    record = lab.folder / "run" / "versions" / "000000000001.json"
    record.write_text(record.read_text().replace('"format": 1', '"format": 2'))
    message = command.failure("hub", "--dir", lab.folder / "run", "--listen", "127.0.0.1:0")
    assert "needs a newer Sparrow" in message
