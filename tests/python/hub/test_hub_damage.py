"""Damage to the hub's folder: it is found, never served or backed up, and mended or named."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import urllib.request

import pytest

import command
from cluster import wait_for
from damage_lab import (
    FILES,
    JOBS,
    NEEDED_WEIGHTS,
    OLD_WEIGHTS,
    RECORDS,
    URLS,
    BusyRun,
    as_bytes,
    as_struct,
    flip,
    flip_what_matters,
)
from sync_lab import assert_same, flip_a_bit, save_steps, stored
from toy_run import ToyActor

GOLDEN = command.ROOT / "tests" / "golden" / "store-1"


@pytest.fixture
def busy(lab, small):
    """Its hub is down."""
    with BusyRun(lab, small) as run:
        yield run


def refusal(folder):
    return command.failure("hub", "--dir", folder, "--listen", "127.0.0.1:0")


def test_a_running_hub_mends_a_flipped_bit_in_each_file(busy):
    """No client fetches them. The slow tests take each file on its own."""
    hub = busy.hub
    hub.start()
    kept = {name: (hub.folder / name).read_bytes() for name in FILES if "versions" not in name}
    # Mending a needed file makes an anchor, after which no older file is needed.
    groups = [[name for name in FILES if name not in NEEDED_WEIGHTS], NEEDED_WEIGHTS[:1]]
    mended = 0
    for group in groups:
        for name in group:
            flip_what_matters(hub.folder / name)
        mended += len(group)
        hub.wait_for_log("mended: ", mended)
        assert [name for name in group if f"file: {hub.folder / name}" not in hub.log] == []
    del kept["ledger.sqlite"]
    assert {name: (hub.folder / name).read_bytes() for name in kept} == kept

    status = hub.status()
    counts = {"anchor": 2, "delta": 1, "record": 3, "ledger": 1, "credential": 7}
    assert status["damage_found"] == status["damage_mended"] == counts
    assert status["checked_bytes"] > 0
    assert "found: 2 anchor, 1 delta" in command.run("status", "--hub", hub.actor_url).stdout
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(status["page"] + "metrics", timeout=60) as answer:
        metrics = answer.read().decode()
    assert 'sparrow_damage_found_total{kind="anchor"} 2\n' in metrics
    assert 'sparrow_damage_mended_total{kind="ledger"} 1\n' in metrics

    busy.assert_all_is_right()
    hub.kill()
    hub.start()
    busy.assert_weights_are_right()
    assert sum(hub.status()["damage_found"].values()) == 0


@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_while_the_hub_is_down(busy, name):
    flip_what_matters(busy.hub.folder / name)
    said = busy.start_or_refusal()
    if name in ("hub.pem", NEEDED_WEIGHTS[1]):
        assert name in said and "backup" in said
        return
    assert said is None
    # URLs are written at each start, and any digits make a status token.
    if name not in (*URLS, "status.token"):
        busy.await_mending(name)
    busy.assert_all_is_right()
    if name not in (*OLD_WEIGHTS, *NEEDED_WEIGHTS):
        busy.assert_weights_are_right([0, 1])


HARMS = {
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "removed": lambda path: path.unlink(),
    "edited": lambda path: path.write_text(path.read_text().replace('"step": 10', '"step": 77')),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_lost_record_is_made_again_from_its_weights(busy, harm):
    HARMS[harm](busy.hub.folder / RECORDS[1])
    busy.hub.start()
    busy.await_mending(RECORDS[1])
    assert "their step is not known" in busy.hub.log
    busy.assert_weights_are_right([0, 1, 2])


def test_an_old_version_that_is_lost_altogether_is_done_without(busy):
    for name in (RECORDS[0], OLD_WEIGHTS[0]):
        HARMS["zeroed"](busy.hub.folder / name)
    busy.hub.start()
    busy.await_mending(RECORDS[0])
    busy.assert_weights_are_right([1, 2])


@pytest.mark.parametrize("key", ["digest", "parent"])
def test_a_record_of_the_first_release_is_checked_against_its_files(lab, key):
    versions = shutil.copytree(GOLDEN / "versions", lab.folder / "run" / "versions")
    records = {path: json.loads(path.read_text()) for path in versions.glob("*.json")}
    damaged = versions / "000000000001.json"
    digest = records[damaged][key]
    damaged.write_text(damaged.read_text().replace(digest, f"{int(digest, 16) ^ 1:032x}"))
    hub = lab.hub()
    assert f"mended: wrote {damaged} again" in hub.log
    for path, record in records.items():
        wait_for(lambda path=path: "check" in path.read_text(), "a checksum")
        assert record.items() < json.loads(path.read_text()).items()
    assert sum(hub.status()["damage_found"].values()) == 1


def test_the_advice_for_a_broken_chain_works(lab, small):
    hub = lab.hub(steps=small[:4])
    hub.stop()
    flip_a_bit(stored(hub, 2, "delta"))
    assert "go on from version 1 by deleting the later" in refusal(hub.folder)
    for number in (2, 3):
        stored(hub, number, "json").unlink()
    hub.start()
    assert hub.publish(small[5])["version"] == 2
    lab.assert_exports(hub, 2, small[5])


@pytest.mark.parametrize(
    ("at", "bit"),
    [(0, 0), (16, 0), (18, 2), (63, 0), (63, 1), (100, 0)],
    ids=["magic", "page-size", "write-version", "older-format", "newer-format", "first-page"],
)
def test_a_ledger_with_a_damaged_header_is_set_aside(busy, at, bit):
    flip(busy.hub.folder / "ledger.sqlite", at, bit)
    busy.hub.start()
    busy.await_mending("ledger.sqlite")
    assert (busy.hub.folder / "ledger.sqlite.damaged").exists()
    busy.assert_jobs_are_right()


def leases_in(hub):
    """Of a hub that is down."""
    ledger = sqlite3.connect(hub.folder / "ledger.sqlite")
    leases = {lease for [lease] in ledger.execute("SELECT lease FROM jobs WHERE lease")}
    ledger.close()
    return leases


def test_a_new_ledger_grants_no_lease_of_the_old_one(busy):
    hub = busy.hub
    hub.start()
    with ToyActor(hub.actor_url, "holder") as holder:
        holder.update()
        job = holder.take()
        hub.stop()
        old = leases_in(hub)
        flip(hub.folder / "ledger.sqlite", 0)
        holder.call("finish_job", job, as_struct(b"under a lease of the old ledger"), 1)
        hub.start()
        assert as_bytes(holder.take().contents.payload) == b"1234+1111"
        assert hub.status()["accepted"] == 0
        hub.stop()
    assert old and leases_in(hub) and not old & leases_in(hub)


def test_a_folder_that_cannot_hold_the_ledgers_log_is_reported_at_the_start(lab):
    (lab.folder / "run" / "ledger.sqlite-shm").mkdir(parents=True)
    said = refusal(lab.folder / "run")
    assert "write-ahead log" in said and "local disk" in said and "listening" not in said


def test_damaged_tokens_do_not_lock_out_a_running_hubs_clients(busy):
    busy.hub.start()
    tokens = busy.hub.folder / "tokens.json"
    tokens.write_text(tokens.read_text().replace(busy.urls["actor.url"][10:42], "0" * 32))
    busy.hub.wait_for_log("tokens.json is unreadable: restore the file from a backup")
    status = busy.status()
    assert (status["damage_found"]["credential"], status["damage_mended"]["credential"]) == (1, 0)
    backup = ["backup", "--dir", busy.hub.folder, "-o", busy.lab.folder / "copy"]
    assert f"{tokens} is damaged" in command.failure(*backup)


@pytest.mark.parametrize("name", NEEDED_WEIGHTS)
def test_a_backup_refuses_damaged_weights_until_the_hub_has_mended_them(lab, small, busy, name):
    backup = ["backup", "--dir", busy.hub.folder, "-o", lab.folder / "copy"]
    busy.hub.start()
    # A hub that stands still cannot mend the file before the backup has read it.
    busy.hub.process.send_signal(signal.SIGSTOP)
    flip_what_matters(busy.hub.folder / name)
    said = command.failure(*backup)
    assert f"{name} is damaged" in said and "back up again" in said
    assert not (lab.folder / "copy").exists()
    busy.hub.process.send_signal(signal.SIGCONT)
    busy.await_mending(name)
    wait_for(lambda: not (busy.hub.folder / "versions" / "suspect").exists(), "the note to go")
    command.run(*backup)
    lab.assert_exports(lab.hub(name="copy"), 2, small[2])


@pytest.mark.parametrize("name", ["ledger.sqlite", RECORDS[2]])
def test_a_backup_leaves_behind_damage_that_it_can_do_without(lab, small, busy, name):
    flip_what_matters(busy.hub.folder / name)
    assert name in command.run("backup", "--dir", busy.hub.folder, "-o", lab.folder / "copy").stderr
    restored = lab.hub(name="copy")
    assert restored.status()["version"]["step"] == 20 and "damaged" not in restored.log
    lab.assert_exports(restored, 2, small[2])


def test_a_restart_needs_no_room_for_a_dense_step_or_a_leftover_upload(lab, small_disk):
    """The step's undo journal would take 48 MB, of which RAM gets 18."""
    specs = {"a": ("BF16", (4096, 2048))}
    steps = [save_steps(lab.folder / str(seed), specs, 1, seed=seed)[0] for seed in (0, 1)]
    hub = lab.hub("--max-disk", "1G", steps=steps)
    hub.stop()
    (hub.folder / "versions" / "incoming").write_bytes(bytes(4 << 20))
    size = sum(path.stat().st_size for path in hub.folder.rglob("*")) + (1 << 20)
    subprocess.run(["mount", "-o", f"remount,size={size}", small_disk], check=True)
    shutil.move(hub.folder, small_disk / "run")
    hub.folder.symlink_to(small_disk / "run")
    hub.start()
    assert not (hub.folder / "versions" / "incoming").exists()
    lab.assert_exports(hub, 1, steps[1])


def test_a_leftover_upload_stays_on_a_disk_with_room(lab):
    incoming = lab.folder / "run" / "versions" / "incoming"
    incoming.parent.mkdir(parents=True)
    incoming.write_bytes(b"to be resumed")
    lab.hub()
    assert incoming.exists()


def test_follow_restarts_with_a_read_only_var_tmp(lab, small):
    read_only = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o ro none /var/tmp && "$@"',
        "-",
    ]
    if subprocess.run([*read_only, "true"], capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    hub = lab.hub()
    follow = [command.SPARROW, "follow", "--dir", lab.folder / "model", "--hub", hub.actor_url]
    unset = {key: value for key, value in os.environ.items() if key != "TMPDIR"}
    for number in range(2):
        hub.publish(small[number])
        command.run(*read_only[1:], *follow, "--until", number, program="unshare", env=unset)
        assert_same(lab.folder / "model" / "current", small[number])


def test_an_unusable_scratch_folder_is_reported_before_connecting(lab, small):
    hub = lab.hub()
    nowhere = os.environ | {"TMPDIR": str(lab.folder / "nowhere")}
    for client in (["follow", "--dir", lab.folder / "model"], ["publish", small[0]]):
        said = command.failure(*client, "--hub", hub.trainer_url, env=nowhere)
        assert "nowhere" in said and "Set TMPDIR" in said
    assert "joined" not in hub.log


def test_the_trainer_keeps_its_jobs_when_the_record_of_publishers_is_lost(lab, small):
    with BusyRun(lab, small) as busy:
        (busy.hub.folder / "publisher.json").write_bytes(bytes(60))
        busy.hub.start()
        busy.assert_all_is_right()


@pytest.mark.parametrize("name", ["tokens.json", "publisher.json"])
def test_a_file_of_the_first_release_gets_a_checksum_as_the_hub_starts(lab, small, name):
    with BusyRun(lab, small) as busy:
        path = busy.hub.folder / name
        sealed = path.read_text()
        path.write_text(json.dumps({k: v for k, v in json.loads(sealed).items() if k != "check"}))
        busy.hub.start()
        assert path.read_text() == sealed


@pytest.mark.parametrize("hub_is", ["up", "down"])
def test_a_result_from_a_lost_ledger_can_be_refused(lab, small, hub_is):
    with BusyRun(lab, small) as busy:
        hub = busy.hub
        hub.start()
        busy.assert_jobs_are_right()
        hub.stop()
        (hub.folder / "ledger.sqlite").unlink()
        hub.start()
        busy.await_batch()
        if hub_is == "down":
            hub.stop()
        for index in range(len(JOBS)):
            busy.trainer.call("refuse", 0, index, b"it is wrong")
        if hub_is == "down":
            hub.start()
        busy.assert_jobs_are_right()


def test_a_deleted_record_is_written_again(lab, small):
    with BusyRun(lab, small) as busy:
        busy.hub.start()
        path = busy.hub.folder / RECORDS[2]
        sound = path.read_bytes()
        path.unlink()
        busy.await_mending(RECORDS[2])
        assert path.read_bytes() == sound
