"""Versions in 8 bits: their values, the ways to read them, and an engine that follows them."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import command
import sparrowrl
import tiny
from pieces import assemble, read
from sparrowrl._weights import Reader, quantizing
from sparrowrl._weights.held import HeldWeights
from sparrowrl.engines.transformers import TransformersEngine

NAME = "model.layers.0.mlp.up_proj.weight"
FORMATS = pytest.mark.parametrize("quantize", ["fp8", "int8"])
JOB = sparrowrl.Job(prompt=[*range(1, 30)], samples=2, max_new_tokens=8, seed=3)


def served(weights, quantize, reader=None):
    return assemble(*read(reader or Reader(), weights, torch.bfloat16, quantize=quantize))


def bits(tensors):
    return {name: each.flatten().view(torch.uint8).tolist() for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("quantize", "row", "scale", "codes"),
    [
        # 130 / 127 is just above 1, and the next scale with three bits of mantissa is 1.125.
        ("int8", [130, -9, 0.5, 0], 1.125, [116, -8, 0, 0]),
        ("int8", [-127, 2.5, 3.5, 1], 1, [-127, 2, 4, 1]),
        ("fp8", [896, -35, 1, 0], 2, [448, -18, 0.5, 0]),
    ],
)
def test_a_row_is_divided_by_its_scale_and_rounded(quantize, row, scale, codes):
    found = served({NAME: torch.tensor([row]).float()}, quantize)
    assert found[f"{NAME}_scale"].tolist() == [[scale]]
    assert found[NAME].float().tolist() == [codes]


@FORMATS
def test_rows_of_zeros_stay_so_and_broken_rows_stay_broken(quantize):
    rows = torch.tensor([[0, 0], [1, torch.nan], [1, -torch.inf], [1e-38, 0], [3e38, 1e38]])
    found = served({NAME: rows}, quantize)
    product = found[NAME].float() * found[f"{NAME}_scale"]
    assert product[0].tolist() == product[3].tolist() == [0, 0] and product[1:3].isnan().all()
    torch.testing.assert_close(product[4], rows[4], rtol=0.07, atol=0)


@FORMATS
def test_every_way_to_read_a_model_gives_the_same_bits(quantize, monkeypatch):
    model = tiny.add_lora(tiny.make_model("qwen3_moe"))
    whole, saved, reader = served(model, quantize), served(model, None), Reader()
    monkeypatch.setattr(quantizing, "_ROW_ELEMENTS_AT_ONCE", 200)
    held = HeldWeights(model, None, None, quantize)
    with ThreadPoolExecutor(1) as thread:
        behind = thread.submit(lambda: [(n, at, v.clone()) for n, at, v in held.pieces()]).result()
    others = [served(saved, quantize), assemble(held.table, behind)]
    # The first iterator goes through a file, and the second does not.
    others += [served(iter(saved.items()), quantize, reader) for _ in range(2)]
    assert all(bits(each) == bits(whole) for each in others)

    kept = {name for name, each in whole.items() if each.dtype == torch.bfloat16} & saved.keys()
    assert kept == {name for name in saved if "_proj" not in name}
    assert "model.layers.0.mlp.gate.weight" in kept
    assert all(torch.equal(whole[name], saved[name]) for name in kept)


@pytest.mark.parametrize(("quantize", "family"), [("fp8", "qwen3"), ("int8", "qwen3_moe")])
def test_an_engine_that_follows_equals_one_that_starts_cold(hub, tmp_path, quantize, family):
    model = tiny.make_model(family, initializer_range=0.1)
    options = {"tokenizer": tiny.make_tokenizer(), "quantize": quantize}
    with (
        sparrowrl.Trainer(hub.trainer_url, model, **options) as run,
        sparrowrl.Follower(hub.actor_url) as follower,
    ):
        run.wait()
        command.run("export", 0, "-o", tmp_path / "first", "--hub", hub.trainer_url)
        engine, patched = TransformersEngine(tmp_path / "first"), set()
        for _ in range(4):
            with follower.update() as update:
                engine.stage(update)
                engine.activate(update)
                patched |= {name for name, each in update.patches.items() if len(each.indices)}
            last, unquantized = served(model, quantize), copy.deepcopy(model)
            for each in model.parameters():
                each.data += 0.002 * torch.randn_like(each) * (torch.rand_like(each) < 0.05)
            model.model.layers[0].self_attn.q_proj.weight.data[3] *= 2
            run.publish()
    assert {name.rpartition("_proj.")[2] for name in patched} >= {"weight", "weight_scale"}
    assert bits(dict(engine._read_tensors())) == bits(last)
    cold = TransformersEngine(tmp_path / "first")
    for name, tensor in last.items():
        cold._write_tensor(name, tensor)
    [ours, _], [theirs, _] = engine.generate(JOB), cold.generate(JOB)
    assert (ours.completion_tokens, ours.logprobs) == (theirs.completion_tokens, theirs.logprobs)

    tokens = torch.tensor([[*ours.prompt_tokens, *ours.completion_tokens]])
    full = sparrowrl.token_logprobs(unquantized(tokens).logits[0, 28:-1], tokens[0, 29:])
    assert 0 < (full - torch.tensor(ours.logprobs)).abs().mean() < 0.2
    config = json.loads((tmp_path / "first" / "config.json").read_text())
    assert "lm_head" in config["quantization_config"]["ignore"]


def test_what_cannot_be_quantized_is_refused_and_publishes_nothing(hub, publisher, tmp_path):
    model = tiny.make_model()
    for weights, options, words in [
        (model, {"quantize": "int4"}, 'quantize is "fp8", "int8" or None'),
        (tiny.make_model("gpt2"), {"quantize": "fp8"}, "nothing to quantize"),
        (model, {"quantize": "fp8", "dtype": torch.float16}, "quantize from bf16 or fp32"),
        (tmp_path, {"quantize": "fp8"}, "published as it is"),
        (model, {"quantize": "fp8", "files": {"config.json": b"[]"}}, "not a JSON object"),
    ]:
        with pytest.raises(sparrowrl.InvalidError, match=words):
            publisher.publish(weights, **options)
    assert publisher.publish(model, quantize="fp8") == 0
    for other in ("int8", None):
        with pytest.raises(sparrowrl.InvalidError, match="another format: give files="):
            publisher.publish(model, quantize=other)
    assert publisher.publish(model, quantize="fp8") == 1
    publisher.wait()
    with sparrowrl.Publisher(hub.trainer_url) as restarted:
        with pytest.raises(sparrowrl.InvalidError, match="another format: give files="):
            restarted.publish(model, quantize="int8")
        with pytest.raises(sparrowrl.InvalidError, match="quantize it too"):
            restarted.publish(model)
