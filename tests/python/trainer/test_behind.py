"""Publishing behind training, through a real hub. test_sharded.py has it on several ranks."""

import threading

import pytest
import torch
from torch import nn

import sparrowrl
import tiny
from clocks import prompts, true_versions
from paused_reads import paused
from sparrowrl._weights.checksums import Watched

TOKENS = torch.arange(8)[None]


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 64, bias=False))


def passes(model):
    model(torch.randn(4, 8)).square().sum().backward()


def plain_digest(publisher, weights):
    publisher.publish(weights)
    return publisher.wait().digest


def test_passes_run_during_the_read_and_only_the_step_waits(publisher):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    for _ in range(2):
        expected, before = plain_digest(publisher, model), model[2].weight.clone()
        with paused(lambda: publisher.publish(model, behind=optimizer)) as read:
            # These update the norm's buffers.
            passes(model)
            with pytest.raises(sparrowrl.WaitTimeoutError, match="weights to be read"):
                publisher.wait(timeout=0)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(publisher._behind, "_timeout", 0)
                with pytest.raises(sparrowrl.WaitTimeoutError, match="weights to be read"):
                    optimizer.step()
            assert torch.equal(model[2].weight, before)
        optimizer.step()
        assert not torch.equal(model[2].weight, before)
        version = publisher.wait()
        assert (version.number, version.digest) == (read.number, expected)
    publisher.close()
    assert not optimizer._optimizer_step_pre_hooks


def test_named_tensors_of_any_layout_are_read_exactly(publisher):
    weights = {
        "transposed": torch.randn(300, 70).T,
        "unaligned": torch.randn(1001).bfloat16()[1:],
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 4),
        "flags": torch.tensor([True, False, True]),
        "not a number": torch.full((5,), torch.nan),
    }
    publisher.publish(weights, behind=True)
    assert publisher.wait().digest == plain_digest(publisher, weights)


def swap_rows(weight):
    weight.data[[0, 32]] = weight.data[[32, 0]]


# PyTorch's version counters see only the first.
CHANGES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "one bit through data": lambda weight: weight.data.view(torch.int32)[5, 5].bitwise_xor_(1),
    "rows swapped": swap_rows,
    "a fused optimizer": lambda weight: torch.optim.AdamW([weight], fused=True).step(),
}


def test_a_change_meanwhile_is_an_error_and_commits_nothing(publisher, hub):
    model = make_model()
    passes(model)
    publisher.publish(model)
    # The first has been read by the pause, and the last has not.
    for name in ("0.weight", "2.weight"):
        for change in CHANGES.values():
            newest = publisher.wait()
            with paused(lambda: publisher.publish(model, behind=True)):
                change(model.get_parameter(name))
            with pytest.raises(sparrowrl.InvalidError, match=f"{name} changed while it was being"):
                publisher.publish(model)
            assert publisher.wait() == newest
            assert publisher.publish(model, behind=True) == newest.number + 1
    assert publisher.wait().number == hub.status()["version"]["number"] == 2 * len(CHANGES)


def test_a_change_that_is_undone_cannot_tear_a_version(publisher):
    weights = {name: torch.ones(100) for name in "abc"}
    with paused(lambda: publisher.publish(weights, behind=True), at=(0, 1)) as read:
        weights["b"].data += 1
        read.resume()
        read.reach()
        weights["b"].data -= 1
    with pytest.raises(sparrowrl.InvalidError, match="b changed"):
        publisher.wait()
    assert publisher.wait() is None


def test_memory_that_is_swapped_is_still_read_and_memory_that_is_freed_is_not(publisher):
    model = make_model()
    expected, weight = plain_digest(publisher, model), model[2].weight
    with paused(lambda: publisher.publish(model, behind=True)):
        weight.data = weight.data + 1
    assert publisher.wait().digest == expected
    with paused(lambda: publisher.publish(model, behind=True)):
        weight.untyped_storage().resize_(0)
    with pytest.raises(sparrowrl.InvalidError, match=r"2\.weight changed"):
        publisher.wait()


@pytest.mark.parametrize("length", [1, 3, 254, 16_256, 40_001])
def test_a_checksum_covers_every_element(length):
    values = torch.randn(length)
    for index in {0, length // 2, length - 1}:
        watched = Watched("w", values)
        assert torch.equal(watched.copy(), values)
        watched.require_unchanged()
        values[index] *= -1
        watched.copy()
        with pytest.raises(sparrowrl.InvalidError, match="w changed"):
            watched.require_unchanged()


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_are_merged_as_they_were(publisher, use_dora):
    model = tiny.add_lora(tiny.make_model(), use_dora=use_dora)
    layer = model.get_submodule("base_model.model.model.layers.1.self_attn.o_proj")
    expected = plain_digest(publisher, model)
    with paused(lambda: publisher.publish(model, behind=True)):
        # As sparrow train does for the KL penalty.
        layer.set_scale("default", 0)
        model(TOKENS, labels=TOKENS).loss.backward()
    assert publisher.wait().digest == expected
    for weight in (layer.lora_B["default"].weight, layer.base_layer.weight):
        with paused(lambda: publisher.publish(model, behind=True)):
            weight.data += 1
        with pytest.raises(sparrowrl.InvalidError, match=r"1\.self_attn\.o_proj\.weight changed"):
            publisher.wait()


def test_a_bad_call_leaves_the_read_before_it_alone(publisher, tmp_path):
    model = make_model()
    with paused(lambda: publisher.publish(model, behind=True)):
        for weights in (tmp_path, str(tmp_path), model.named_parameters()):
            with pytest.raises(sparrowrl.InvalidError, match="only a module, or a mapping"):
                publisher.publish(weights, behind=True)
        with pytest.raises(sparrowrl.InvalidError, match="no tensors"):
            publisher.publish({})
    with pytest.raises(sparrowrl.InvalidError, match="torch optimizer or a bool, not Sequential"):
        publisher.publish(model, behind=model)
    assert publisher.wait().number == 0


def test_batches_come_during_the_read_and_a_wait_for_one_hears_of_its_failure(
    run, clock, add_actor
):
    add_actor()
    clock.more = nn.Parameter(torch.zeros(10))
    batches = run.batches(prompts(8), size=1, group=1, max_lag=1)
    next(batches)
    clock.time[0] += 1
    with paused(lambda: run.publish(behind=True)):
        assert true_versions(next(batches)) == {0}
    assert true_versions(next(batches)) == {1}
    clock.time[0] += 1
    run.publish(behind=True)
    assert true_versions(run.evaluate(["held out"], temperature=1).result()) == {2}
    next(batches)
    with paused(lambda: run.publish(behind=True)):
        next(batches)
        clock.time[0] += 1
    with pytest.raises(sparrowrl.InvalidError, match="time changed"):
        next(batches)
    assert run.publish() == 3


def test_closing_waits_for_the_read_and_ctrl_c_abandons_it(hub):
    model = make_model()
    with sparrowrl.Publisher(hub.trainer_url) as publisher:
        publisher.publish(model, behind=True)
    publisher = sparrowrl.Publisher(hub.trainer_url)
    with paused(lambda: publisher.publish(model, behind=True)) as pauses:
        read = publisher._behind._read
        threading.Thread(target=lambda: read._stopped.wait(60) and pauses.resume()).start()
        with pytest.raises(KeyboardInterrupt), publisher:
            raise KeyboardInterrupt
        read.wait(0)
    assert read.failure is None
    assert hub.status()["version"]["number"] == 0


def test_a_hub_that_restarts_during_the_read_gets_the_version(publisher, hub):
    model = make_model()
    with paused(lambda: publisher.publish(model, behind=True), at=(2,)):
        hub.kill()
    hub.start()
    assert publisher.wait().digest == plain_digest(publisher, model)


MEMORY = """
import pathlib, re, sys, torch, sparrowrl
def mib(key):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(key + r":\\s*(\\d+)", status)[1]) >> 10
weights = {str(index): torch.zeros(1 << 25) + index for index in range(4)}
with sparrowrl.Publisher(sys.argv[1], threads=1) as publisher:
    publisher.publish(weights, dtype=torch.bfloat16)
    publisher.wait()
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = mib("VmRSS")
    publisher.publish(weights, dtype=torch.bfloat16, behind=True)
    publisher.wait()
    print(mib("VmHWM") - before)
"""


def test_it_takes_no_second_copy(hub, python):
    """The weights have 512 MiB, and would have 256 in bf16."""
    grown, errors = python(MEMORY, hub.trainer_url).communicate(timeout=300)
    assert grown, errors
    assert int(grown) < 128
