"""Publisher and Follower, through a real hub."""

import sys

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

import command
import sparrowrl
import tiny


class Mirror:
    """The simplest engine: a dictionary that takes each update."""

    def __init__(self, follower):
        self.follower, self.weights = follower, {}

    def take(self):
        with self.follower.update(timeout=60) as update:
            self.whole = set(update.tensors)
            self.patched = {name: len(patch.indices) for name, patch in update.patches.items()}
            self.weights = {name: self.weights[name] for name in update.patches}
            self.weights |= {name: tensor.clone() for name, tensor in update.tensors.items()}
            for name, patch in update.patches.items():
                if len(patch.indices):
                    self.weights[name].view(-1)[patch.indices] = patch.values
        return update

    def holds(self, expected):
        return describe(self.weights) == describe(expected)


def describe(tensors):
    return {
        name: (each.dtype, each.shape, bytes_of(each) if each.numel() else b"")
        for name, each in tensors.items()
    }


def bytes_of(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


@pytest.fixture
def mirror(hub):
    with sparrowrl.Follower(hub.actor_url) as follower:
        yield Mirror(follower)


def test_publishing_every_third_step_is_exact(publisher, mirror):
    model = tiny.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    tokens = torch.arange(32).view(2, 16)
    for step in range(10):
        if step % 3 == 0:
            assert publisher.publish(model, step=step) == step // 3
            version = mirror.take().version
            assert (version.number, version.step) == (step // 3, step)
            assert version == publisher.wait()
            assert mirror.holds({name: p.bfloat16() for name, p in model.named_parameters()})
            assert step == 0 or 0 < sum(mirror.patched.values()) <= version.changed
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_an_empty_delta_and_a_change_of_the_high_byte_alone_are_exact(publisher, mirror):
    weights = {"w": torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)}
    publisher.publish(weights)
    first = mirror.take().version
    publisher.publish(weights)
    empty = mirror.take().version
    assert (empty.number, empty.changed, empty.digest) == (1, 0, first.digest)
    assert mirror.patched == {"w": 0}
    weights["w"].view(torch.int16)[::1024] ^= 0x0100
    publisher.publish(weights.items())
    assert mirror.take().version.changed == 64
    assert mirror.patched == {"w": 64}
    assert mirror.holds(weights)


def test_any_dtype_and_layout_has_the_digest_of_its_checkpoint(publisher, mirror, tmp_path):
    weights = {
        "scalar": torch.tensor(3.0, dtype=torch.float64),
        "empty": torch.empty(0, 4),
        "transposed": torch.randn(7, 5).T,
        "strided": torch.arange(20)[::3],
        "expanded": torch.ones(1, 3).half().expand(4, 3),
        "flags": torch.tensor([True, False]),
        "fp8": torch.randn(9).to(torch.float8_e4m3fn),
        "naïve": torch.randn(2, requires_grad=True),
    }
    publisher.publish(iter(weights.items()))
    save_file({name: each.contiguous() for name, each in weights.items()}, tmp_path / "saved")
    assert mirror.take().version.digest == command.digest(tmp_path / "saved")
    assert mirror.holds(weights)


def test_a_large_tensor_is_cast_in_pieces(publisher, mirror):
    class LargestCopy(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if not operation.is_view:
                self.elements = max(self.elements, result.numel())
            return result

    plain = (torch.arange(9_000_000) % 251).float()
    weights = {"plain": plain, "rows": plain.view(3000, -1).T, "long": plain.view(-1, 2).T}
    with LargestCopy() as largest:
        publisher.publish(weights, dtype=torch.bfloat16)
    assert 0 < largest.elements < len(plain) / 2
    mirror.take()
    assert mirror.holds({name: each.bfloat16() for name, each in weights.items()})


def test_a_checkpoint_brings_its_files_and_later_versions_keep_them(publisher, mirror, tmp_path):
    folder = tiny.make_folder(tmp_path / "model")
    publisher.publish(folder)
    first = mirror.take()
    assert first.files["config.json"] == (folder / "config.json").read_bytes()
    publisher.publish(tiny.make_model())
    second = mirror.take()
    assert (second.version.digest, second.files) == (command.digest(folder), first.files)


def test_close_waits_for_the_last_version(hub):
    weights = {"w": torch.randn(2_000_000)}
    with sparrowrl.Publisher(hub.trainer_url) as first:
        assert first.wait() is None
        first.publish(weights, step=40)
    with sparrowrl.Publisher(hub.trainer_url) as second:
        assert second.wait().step == 40
        assert second.publish(weights) == 1
        assert second.wait().changed == 0


def test_a_replaced_publisher_is_locked_out(hub, publisher):
    with sparrowrl.Publisher(hub.trainer_url) as second:
        second.publish({"w": torch.zeros(4)})
    with pytest.raises(sparrowrl.DeniedError), publisher:
        publisher.publish({"w": torch.ones(4)})


def test_a_version_that_fails_midway_leaves_no_trace(publisher, mirror):
    class FailsOnSecondReading(list):
        readings = 0

        def __iter__(self):
            self.readings += 1
            yield "a", torch.zeros(100_000)
            if self.readings == 2:
                raise KeyboardInterrupt
            yield "b", torch.zeros(4)

    weights = {"a": torch.ones(100_000), "b": torch.ones(4)}
    publisher.publish(weights)
    mirror.take()
    with pytest.raises(KeyboardInterrupt):
        publisher.publish(FailsOnSecondReading())
    assert publisher.publish(weights) == 1
    assert mirror.take().version.changed == 0
    assert mirror.holds(weights)


def test_bad_weights_are_refused_by_name(publisher, mirror):
    publisher.publish({"kept": torch.ones(4), "lost": torch.ones(4)})
    mirror.take()
    for weights, message in [
        ({"kept": torch.ones(4)}, "lost"),
        ({"ghost": torch.ones(4, device="meta")}, "ghost"),
        ({"wide": torch.ones(4, dtype=torch.complex128)}, "wide"),
        ([torch.ones(2)], "pairs of a name and a tensor"),
        ({}, "no tensors"),
    ]:
        with pytest.raises(sparrowrl.InvalidError, match=message):
            publisher.publish(weights)
    assert publisher.publish({"kept": torch.ones(4)}, allow_removal=True) == 1
    mirror.take()
    assert mirror.holds({"kept": torch.ones(4)})


def test_after_a_failed_update_every_tensor_comes_whole(publisher, mirror):
    weights = {"a": torch.ones(1000), "b": torch.ones(1000)}
    publisher.publish(weights)
    mirror.take()
    weights["a"][5] = 2
    publisher.publish(weights)
    with pytest.raises(RuntimeError), mirror.follower.update(timeout=60) as update:
        assert set(update.patches) == {"a", "b"}
        raise RuntimeError
    assert (mirror.follower.staged, mirror.follower.active) == (1, None)
    mirror.take()
    assert (mirror.whole, mirror.follower.active) == ({"a", "b"}, 1)
    assert mirror.holds(weights)


def test_tensors_are_lent_without_a_copy_and_only_for_the_block(hub, publisher):
    addresses = []
    with sparrowrl.Follower(hub.actor_url, whole_tensors=True) as follower:
        for last in range(2):
            publisher.publish({"w": torch.tensor([0] * 1000 + [last])})
            with follower.update(timeout=60) as update:
                lent = update.tensors["w"]
                addresses.append(lent.data_ptr())
                assert not lent.untyped_storage().resizable()
                if last:
                    follower.close()
                assert lent.sum() == last
            assert lent.numel() == 0
    assert addresses[0] == addresses[1]


def test_the_example_runs(start, hub):
    example = command.ROOT / "examples" / "sync_weights.py"
    output, errors = start(sys.executable, example, hub.trainer_url, hub.actor_url).communicate(
        timeout=120
    )
    assert output.count("exact: True") == 3, errors


def test_a_transformers_model_arrives_as_a_folder_that_loads(publisher, hub, tmp_path):
    model = tiny.make_model()
    publisher.publish(model)
    publisher.publish(model)
    publisher.wait()
    command.run("export", 1, "-o", tmp_path / "out", "--hub", hub.actor_url)
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight.bfloat16())
