"""A follower that keeps its weights in a folder fetches only what it missed."""

import shutil

import pytest

import command
import sparrowrl
from cluster import wait_for
from sync_lab import SMALL, flip_a_bit, save_steps, stored

FOLLOW = """
import sys, sparrowrl
follower = sparrowrl.Follower(sys.argv[1], keep=sys.argv[2], name="first")
sys.stdin.read()
"""


def names(folder):
    return sorted(path.name.lstrip("0") for path in folder.glob("weights-1/0*"))


def restart(hub, folder, checkpoint):
    """Returns the share of an anchor that the hub sent."""
    before = sum(hub.status()["sent_bytes"].values())
    with sparrowrl.Follower(hub.actor_url, keep=folder, timeout=60) as follower:
        with follower.update() as update:
            assert update.version.digest == command.digest(checkpoint)
            assert update.files == {"config.json": (checkpoint / "config.json").read_bytes()}
        sent = sum(hub.status()["sent_bytes"].values()) - before
    return sent / stored(hub, 0, "anchor").stat().st_size


@pytest.fixture
def kept(hub, small, python, tmp_path):
    """What a follower leaves that is killed at version 3. The hub is then at version 5."""
    folder = tmp_path / "kept"
    hub.publish(small[0])
    process = python(FOLLOW, hub.actor_url, folder)
    wait_for(lambda: names(folder), "the anchor")
    for step in small[1:4]:
        hub.publish(step)
    last = folder / "weights-1" / stored(hub, 3, "delta").name
    wait_for(lambda: last.exists() and last.stat().st_size, "the last delta")
    with pytest.raises(sparrowrl.FileError, match="another Sparrow process is using"):
        sparrowrl.Follower(hub.actor_url, keep=folder)
    process.kill()
    process.wait()
    for step in small[4:6]:
        hub.publish(step)
    return folder


def test_a_restart_fetches_only_the_missed_steps(hub, small, kept):
    (kept / "mine.delta").write_text("mine")
    assert restart(hub, kept, small[5]) < 0.05
    assert restart(hub, kept, small[5]) < 0.01
    assert names(kept) == [".anchor", *(f"{number}.delta" for number in range(1, 6))]
    assert (kept / "mine.delta").read_text() == "mine"


@pytest.mark.parametrize(("name", "least", "most"), [("2.delta", 0.04, 0.1), ("0.anchor", 1, 1.2)])
def test_a_damaged_file_is_fetched_again(hub, small, kept, caplog, name, least, most):
    flip_a_bit(next(kept.glob(f"weights-1/*0{name}")))
    assert least < restart(hub, kept, small[5]) < most
    assert "a kept file will be fetched again" in caplog.text


def test_a_folder_from_another_run_is_replaced(lab, kept):
    [other] = save_steps(lab.folder / "other", SMALL, 1, seed=9)
    hub = lab.hub(steps=[other])
    with sparrowrl.Follower(hub.actor_url, keep=kept):
        wait_for(lambda: names(kept) == [".anchor"], "the new anchor")
    assert restart(hub, kept, other) < 0.01


def test_the_folder_stays_bounded(hub, publisher, tmp_path):
    steps, folder = save_steps(tmp_path / "steps", SMALL, 100), tmp_path / "kept"
    with sparrowrl.Follower(hub.actor_url, keep=folder) as follower:
        for step in steps:
            publisher.publish(step)
        wait_for(lambda: follower.staged == 99, "the last version")
    held = sum(path.stat().st_size for path in folder.glob("*/*"))
    assert held < 2 * stored(hub, 0, "anchor").stat().st_size
    assert restart(hub, folder, steps[-1]) < 0.01


def test_a_full_disk_costs_only_the_copy(lab, large, small_disk, caplog):
    hub = lab.hub(steps=large[:1])
    with sparrowrl.Follower(hub.actor_url, keep=small_disk, seed=large[0]) as follower:
        wait_for(lambda: "keeping no weights" in caplog.text, "the warning")
        hub.publish(large[1])
        wait_for(lambda: follower.staged == 1, "the next version")
    assert "No space left" in caplog.text and names(small_disk) == []


def test_the_golden_folder_opens(lab, tmp_path):
    golden = command.ROOT / "tests/golden/kept-1"
    out = tmp_path / "weights"
    sparrowrl.apply(None, sorted(golden.glob("weights-1/0*")), out)
    hub = lab.hub(steps=[out])
    assert restart(hub, shutil.copytree(golden, tmp_path / "kept"), out) < 0.2


def test_weights_of_another_run_do_not_hide_a_seed(lab, small, kept, tmp_path, caplog):
    other = lab.hub(name="other-run")
    steps = save_steps(tmp_path / "other", SMALL, 2, seed=7)
    assert command.digest(steps[0]) != command.digest(small[0])
    for step in steps:
        other.publish(step)
    with (
        sparrowrl.Follower(other.actor_url, keep=kept, seed=steps[0], timeout=60) as follower,
        follower.update() as update,
    ):
        assert update.version.digest == command.digest(steps[1])
    assert "loading the seed" in caplog.text
