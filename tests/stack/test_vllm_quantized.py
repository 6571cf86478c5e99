"""Versions that quantize= makes, in a real vLLM and in transformers."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm_lab import IN_PLACE, PROBE, Rig, export, make_model, nudge

import sparrowrl
import tiny


def start(folder, model, quantize, **options):
    files = sparrowrl.side_files(model, tiny.make_tokenizer())
    return Rig(folder, model, files, quantize=quantize, **options)


def take_steps(rig, model, way):
    """Returns the last probe. The last step moves one row's scale."""
    seen = [rig.probe()]
    for step in range(4):
        if step < 3:
            nudge(*model.parameters(), share=0.01)
        else:
            model.model.layers[0].self_attn.v_proj.weight.data[3] *= 4
        assert rig.step(model) == way, rig.log
        seen.append(rig.probe())
        assert seen[-1] not in seen[:-1]
    return seen[-1]


def assert_all_agree(rig, model):
    """Its logprobs are nearer the trainer's, and the export's, than those with a wrong scale."""
    [rollout] = rig.engine.generate(PROBE)
    loaded = AutoModelForCausalLM.from_pretrained(export(rig.hub, rig.number))
    tokens = torch.tensor([[*rollout.prompt_tokens, *rollout.completion_tokens]])
    first = len(rollout.prompt_tokens)

    def gap_to(other):
        logits = other(tokens).logits[0, first - 1 : -1]
        theirs = sparrowrl.token_logprobs(logits, tokens[0, first:])
        return (theirs - torch.tensor(rollout.logprobs)).abs().mean()

    unscaled = copy.deepcopy(model)
    for layer in unscaled.model.layers:
        layer.mlp.down_proj.weight.data *= 2
    assert max(gap_to(model), gap_to(loaded)) < gap_to(unscaled) / 2


@pytest.mark.parametrize(
    ("family", "options", "way"),
    [
        ("llama", {}, "reloaded"),
        ("qwen3", IN_PLACE, "patched"),
        ("qwen3", IN_PLACE | {"tensor_parallel_size": 2}, "patched"),
    ],
    ids=["stock", "in-place", "two-workers"],
)
def test_int8_steps_equal_a_cold_start(tmp_path, family, options, way):
    model = make_model(family, tied=family == "qwen3")
    with start(tmp_path, model, "int8", **options) as rig:
        assert take_steps(rig, model, way) == rig.probe_cold()
        assert_all_agree(rig, model)


def test_fp8_steps_equal_a_new_engine(tmp_path):
    model = make_model("llama", tied=False)
    for name in "ab":
        (tmp_path / name).mkdir()
    with start(tmp_path / "a", model, "fp8", **IN_PLACE) as rig:
        patched = take_steps(rig, model, "patched")
        assert_all_agree(rig, model)
    with start(tmp_path / "b", model, "fp8", **IN_PLACE) as rig:
        assert rig.probe() == patched
