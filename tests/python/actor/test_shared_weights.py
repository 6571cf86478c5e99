"""A follower whose weights an engine's other processes can map."""

import os
from pathlib import Path

import pytest
import torch

import sparrowrl
from cluster import wait_for
from sparrowrl._actor.follower import ActorFollower


@pytest.fixture
def follower(hub):
    with ActorFollower(hub.actor_url, timeout=60) as opened:
        yield opened


def make_weights():
    torch.manual_seed(0)
    return {"a": torch.randn(999, 77), "odd": torch.arange(3).char(), "b": torch.randn(5000)}


def memory_files():
    links = (each for each in Path("/proc/self/fd").iterdir() if each.exists())
    return [each for each in links if "sparrow-weights" in str(each.readlink())]


def assert_files_hold(update, weights):
    found = {name: patch.whole for name, patch in update.patches.items()} | update.tensors
    for name in (name for name in weights if weights[name].numel()):
        descriptor, offset = update.places[found[name].data_ptr()]
        expected = weights[name].numpy().tobytes()
        assert os.pread(descriptor, len(expected), offset) == expected


def test_the_places_hold_each_version_and_dropped_tensors_are_freed(publisher, follower):
    weights = make_weights()
    changes = [
        lambda: None,
        lambda: weights["a"][3].add_(1),
        lambda: weights.update(a=torch.randn(70), empty=torch.empty(0)),
    ]
    for change in changes:
        change()
        publisher.publish(weights)
        with follower.update() as update:
            assert_files_hold(update, weights)
    assert sum(each.stat().st_blocks for each in memory_files()) * 512 < 999 * 77 * 4
    follower.close()
    assert not memory_files()


def test_a_seed_is_shared_too(hub, publisher, tmp_path):
    from safetensors.torch import save_file

    weights = make_weights()
    save_file(weights, tmp_path / "seed.safetensors")
    publisher.publish(weights)
    publisher.wait()
    with (
        ActorFollower(hub.actor_url, seed=tmp_path / "seed.safetensors") as follower,
        follower.update(timeout=60) as update,
    ):
        assert_files_hold(update, weights)


@pytest.mark.parametrize("required", [False, True])
def test_an_engine_can_require_whole_tensors_after_a_preview(hub, publisher, follower, required):
    weights = {name: torch.randn(1 << 22) for name in "abc"}
    publisher.publish(weights)
    with follower.update():
        pass
    weights["a"][0] += 1
    # Only an iterator that follows another is sent while it is read.
    publisher.publish(iter(weights.items()))
    with follower.preview(60) as update:
        if required:
            update.require_whole()

    def look_while_the_next_version_is_half_sent():
        for name in weights:
            yield name, torch.randn(1 << 22)
        wait_for(lambda: follower._state().received_bytes > received + (1 << 22), "the delta")
        if required:
            with pytest.raises(sparrowrl.WaitTimeoutError), follower.update(timeout=0.5):
                pass
        else:
            with follower.update() as update:
                assert update.patches["a"].whole is None
        raise InterruptedError

    received = follower._state().received_bytes
    with pytest.raises(InterruptedError):
        publisher.publish(look_while_the_next_version_is_half_sent())
    if required:
        with follower.update() as update:
            assert torch.equal(update.patches["a"].whole, weights["a"])
            assert_files_hold(update, weights)
