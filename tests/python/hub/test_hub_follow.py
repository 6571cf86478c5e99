"""The folder that `follow` keeps, and its --exec."""

import functools
import os
import re
import shutil
import signal
import urllib.request

import pytest

import command
import sparrowrl
from sync_lab import SMALL, assert_same, flip_a_bit, save_steps, wait_for_follower

FAILED = "activation-failed"


def follow_until(hub, folder, number, *flags, **options):
    line = ["follow", "--dir", folder, "--hub", hub.actor_url, "--until", number, *flags]
    return command.run(*line, **options)


def shard(folder):
    return next(folder.glob("*-00001-*.safetensors"))


DAMAGE = {
    "a flipped bit": lambda current: flip_a_bit(shard(current)),
    "a short shard": lambda current: shard(current).write_bytes(shard(current).read_bytes()[:-9]),
    "a lost shard": lambda current: shard(current).unlink(),
    "another config": lambda current: (current / "config.json").write_text("{}"),
    "a stray file": lambda current: (current / "vocab.txt").write_text("x"),
    "a lost folder": lambda current: shutil.rmtree(current.resolve()),
    "a stale download": lambda current: (current.parent / ".download").write_bytes(bytes(300_000)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_repaired(lab, small, damage):
    hub = lab.hub(steps=small[:1])
    folder = lab.folder / "model"
    follow_until(hub, folder, 0)
    DAMAGE[damage](folder / "current")
    follow_until(hub, folder, 0)
    assert_same(folder / "current", small[0])
    DAMAGE[damage](folder / "current")
    hub.publish(small[1])
    follow_until(hub, folder, 1)
    assert_same(folder / "current", small[1])


def test_a_folder_from_another_run_is_noticed(lab, small):
    folder = lab.folder / "model"
    follow_until(lab.hub(steps=small[:2]), folder, 1)
    others = save_steps(lab.folder, SMALL, 2, seed=1)
    assert "from another run" in follow_until(lab.hub(name="b", steps=others), folder, 1).stderr
    assert_same(folder / "current", others[1])


def test_it_keeps_two_models_and_leaves_other_files_alone(lab, small):
    hub = lab.hub()
    follower = lab.follow("f", hub.actor_url)
    hub.wait_for_log("f joined")
    (follower.folder / "version-notes").write_text("mine")
    for number, step in enumerate(small[:4]):
        hub.publish(step)
        lab.assert_reaches(follower, number, step)
    names = sorted(path.name[:9] for path in follower.folder.iterdir())
    assert names == ["current", "version-2", "version-3", "version-n"]
    assert "another Sparrow process" in follow_until(hub, follower.folder, 0, status=1).stderr


def test_someone_elses_current_is_not_replaced(lab, small):
    hub = lab.hub(steps=small[:1])
    shutil.copytree(small[3], lab.folder / "model" / "current")
    assert "move it away" in follow_until(hub, lab.folder / "model", 0, status=1).stderr
    assert_same(lab.folder / "model" / "current", small[3])


def test_a_seed_that_cannot_be_read_is_an_error(lab, small):
    hub = lab.hub(steps=small[:1])
    done = follow_until(hub, lab.folder / "model", 0, "--seed", lab.folder / "nowhere", status=1)
    assert "nowhere" in done.stderr


def test_scratch_files_stay_out_of_a_folder_that_may_be_in_ram(lab, small):
    hub = lab.hub(steps=small[:1])
    nowhere = os.environ | {"TMPDIR": str(lab.folder / "nowhere")}
    done = follow_until(hub, lab.folder / "model", 0, "--seed", small[0], env=nowhere, status=1)
    assert "nowhere" in done.stderr


def test_exec_gets_any_path_unharmed(lab, small):
    hub = lab.hub(steps=small[:1])
    folder = lab.folder / "a b'c\"$(touch injected);`x` é\n*"
    script = 'cp -r "$SPARROW_MODEL" copy && echo "got $SPARROW_VERSION $SPARROW_DIGEST"'
    done = follow_until(hub, folder, 0, "--exec", script, cwd=lab.folder)
    assert f"got 0 {command.digest(small[0])}" in done.stderr and "got" not in done.stdout
    assert_same(lab.folder / "copy", small[0])
    assert not (lab.folder / "injected").exists()


def test_a_failing_exec_is_seen_when_sigchld_was_left_ignored(lab, small):
    hub = lab.hub(steps=small[:1])
    ignore = functools.partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    follower = lab.follow("f", hub.actor_url, "--exec", "exit 3", preexec_fn=ignore)
    follower.wait_for_log("exited with status 3")


def test_a_failing_exec_is_reported_and_following_goes_on(lab, small):
    hub = lab.hub(steps=small[:1])
    done = follow_until(hub, lab.folder / "once", 0, "--exec", "exit 3", status=1)
    assert "--exec exited with status 3" in done.stderr
    script = 'test "$SPARROW_VERSION" = 0 && exit 3; echo waiting; sleep 600'
    follower = lab.follow("f", hub.actor_url, "--exec", script)
    follower.wait_for_log("exited with status 3")
    hub.publish(small[1])
    follower.wait_for_log("waiting")
    follower.stop()


def test_a_version_is_active_only_once_its_exec_has_succeeded(lab, small):
    hub = lab.hub(steps=small[:1])
    script = "until test -e go; do sleep 0.02; done; exit $((SPARROW_VERSION % 2 == 0))"
    lab.follow("f", hub.actor_url, "--exec", script, cwd=lab.folder).wait_for_version(0)
    assert wait_for_follower(hub, "f", staged=0)["active"] is None
    (lab.folder / "go").touch()

    def assert_fails_at(number, active):
        why = f"version {number} is not active: --exec exited with status 1"
        wait_for_follower(hub, "f", active=active, behind={"reason": FAILED, "why": why})
        assert f"on f, {why}" in hub.log
        assert f"f: {why}" in command.run("status", "--hub", hub.actor_url).stdout
        with urllib.request.urlopen(hub.status()["page"] + "metrics", timeout=60) as answer:
            metrics = answer.read().decode()
        assert f'reason="{FAILED}"}} 1' in metrics
        shown = re.findall(r"^sparrow_follower_active_version.* (\d+)$", metrics, re.M)
        assert shown == ([] if active is None else [str(active)])

    assert_fails_at(0, active=None)
    hub.publish(small[1])
    wait_for_follower(hub, "f", active=1, behind=None)
    hub.publish(small[2])
    assert_fails_at(2, active=1)


def test_an_engine_that_does_not_load_a_version_is_shown_too(lab, small):
    hub = lab.hub(steps=small[:1])
    follower = lab.enter_context(sparrowrl.Follower(hub.actor_url, name="f"))
    with pytest.raises(MemoryError), follower.update():
        raise MemoryError
    why = "version 0 is not active: its engine did not load it"
    wait_for_follower(hub, "f", active=None, behind={"reason": FAILED, "why": why})
    with follower.update():
        pass
    wait_for_follower(hub, "f", active=0, behind=None)
