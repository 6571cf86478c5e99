"""One flipped bit in each stored file in turn, at several places. `make test-slow` runs them."""

import contextlib
import random
import sqlite3

import pytest

import command
from damage_lab import FILES, JOBS, NEEDED_WEIGHTS, BusyRun, flip, flip_what_matters

LOG = "ledger.sqlite-wal"


def flip_at_random(path, seed):
    """Among the bytes that are not zero, since most of a ledger's file is unused."""
    chance = random.Random(f"{path.name} {seed}")
    used = [at for at, byte in enumerate(path.read_bytes()) if byte]
    flip(path, chance.choice(used), chance.randrange(8))


def holds_the_first_job(ledger):
    with contextlib.closing(sqlite3.connect(f"file:{ledger}?mode=ro", uri=True)) as db:
        return db.execute("SELECT 1 FROM parts WHERE bytes = ?", JOBS[:1]).fetchone() is not None


def assert_a_backup_is_right(busy):
    command.run("backup", "--dir", busy.hub.folder, "-o", busy.lab.folder / "copy")
    restored = busy.lab.hub(name="copy")
    busy.lab.assert_exports(restored, 2, busy.steps[2])
    assert "damaged file" not in restored.log


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FILES)
def test_with_the_hub_up(lab, small, name, seed):
    with BusyRun(lab, small) as busy:
        busy.hub.start()
        if name == "ledger.sqlite":
            flip_what_matters(busy.hub.folder / name)
        else:
            flip_at_random(busy.hub.folder / name, seed)
        # Some clients come before the hub has found the damage, and some after.
        if seed:
            busy.await_mending(name)
        busy.assert_weights_are_right()
        busy.assert_jobs_are_right()
        # SQLite may have written that page again from its cache, before the hub next read the file.
        if name != "ledger.sqlite" or not holds_the_first_job(busy.hub.folder / name):
            busy.await_mending(name)
        assert_a_backup_is_right(busy)
        busy.hub.kill()
        busy.hub.start()
        busy.assert_weights_are_right()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", FILES)
def test_with_the_hub_down(lab, small, name, seed):
    with BusyRun(lab, small) as busy:
        flip_at_random(busy.hub.folder / name, seed)
        if said := busy.start_or_refusal():
            assert name in ("hub.pem", NEEDED_WEIGHTS[1]) and name in said and "backup" in said
        else:
            busy.assert_all_is_right()
            assert_a_backup_is_right(busy)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("hub_is", ["up", "down"])
def test_in_the_ledgers_log(lab, small, hub_is, seed):
    with BusyRun(lab, small) as busy:
        (busy.hub.folder / "ledger.sqlite").unlink()
        busy.hub.start()
        busy.await_batch()
        if hub_is == "down":
            busy.hub.kill()
        flip_at_random(busy.hub.folder / LOG, seed)
        if hub_is == "down":
            busy.hub.start()
        busy.assert_all_is_right()
        assert_a_backup_is_right(busy)
