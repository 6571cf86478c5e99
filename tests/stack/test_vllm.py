"""VllmEngine on real vLLM. "Equal" always means the same tokens and logprobs, bit for bit."""

import copy
import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from vllm_lab import (
    IN_PLACE,
    OPTIONS,
    PROBE,
    Rig,
    VllmEngine,
    logprobs_by_pytorch,
    make_model,
    make_rig,
    nudge,
    tensors_of,
)

import sampling_checks
import sparrowrl
import tiny
from cluster import wait_for

pytestmark = pytest.mark.timeout(3600)

# Family, whether the head is tied, vLLM's options, and how versions should reach it.
SETUPS = {
    "qwen3": ("qwen3", True, IN_PLACE, "patched"),
    # A follower of the user's own shares no memory, so its tensors are copied to the workers.
    "llama": ("llama", False, {**IN_PLACE, "follower": sparrowrl.Follower}, "patched"),
    "moe-tp2": ("qwen3_moe", False, {**IN_PLACE, "tensor_parallel_size": 2}, "patched"),
    "moe-stock": ("qwen3_moe", True, {}, "reloaded"),
}


@pytest.fixture(scope="module")
def rigs():
    """Engines are slow to start, so each is kept for all of its tests."""
    started = {}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture
def rig(request, rigs, tmp_path_factory):
    name = request.param
    family, tied, options, way = SETUPS[name]
    if name not in rigs:
        model = make_model(family, tied=tied, max_position_embeddings=2048)
        rigs[name] = make_rig(tmp_path_factory.mktemp(name), model, **options)
        rigs[name].model, rigs[name].way = model, way
    torch.manual_seed(rigs[name].number)
    return rigs[name]


def on(*setups):
    return pytest.mark.parametrize("rig", setups, indirect=True)


@on(*SETUPS)
def test_deltas_and_changes_to_one_part_of_a_fused_tensor_equal_a_cold_start(rig):
    seen = [rig.probe()]
    layer = rig.model.model.layers[0]
    # All of the experts' up projections, without their gates.
    experts = getattr(layer.mlp, "experts", None)
    up = layer.mlp.up_proj.weight if experts is None else experts.gate_up_proj[:, 64:]
    everything = list(rig.model.parameters())
    for changed in (everything, everything, everything, [layer.self_attn.k_proj.weight], [up]):
        nudge(*changed)
        assert rig.step(rig.model) == rig.way
        seen.append(rig.probe())
        assert seen[-1] not in seen[:-1]
    assert seen[-1] == rig.probe_cold()


@on("qwen3")
def test_whole_tensors_beside_patches_equal_a_cold_start(rig):
    nudge(*rig.model.parameters())
    attention = rig.model.model.layers[1].self_attn
    nudge(attention.v_proj.weight, rig.model.model.embed_tokens.weight, share=1)
    rig.number = rig.publisher.publish(rig.model)
    with rig.follower.update() as update:
        assert "model.layers.1.self_attn.v_proj.weight" in update.tensors
        assert "model.layers.1.self_attn.q_proj.weight" in update.patches
        rig.engine.stage(update)
        rig.engine.activate(update)
    assert "was patched" in rig.log[-1]
    assert rig.probe() == rig.probe_cold()


@on("llama")
def test_a_merged_lora_adapter_equals_a_cold_start(rig):
    old = rig.probe()
    adapted = tiny.add_lora(copy.deepcopy(rig.model))
    for _ in range(2):
        nudge(*(each for each in adapted.parameters() if each.requires_grad))
        assert rig.step(adapted) == "patched"
    assert old != rig.probe() == rig.probe_cold()


@on("llama")
def test_nan_is_a_value_like_any_other(rig):
    tensors = tensors_of(rig.model)
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 4:6] = torch.nan
    engine = rig.engine
    for weights, nans in ((tensors, 2), (rig.model, 0)):
        assert rig.step(weights) == "patched"
        assert engine._updater.call(engine._client.collective_rpc("count_nans")) == [nans]


@on("qwen3")
def test_it_generates_on_the_old_weights_until_a_staged_update_is_activated(rig):
    rig.step(rig.model)
    old = rig.probe()
    nudge(*rig.model.parameters())
    rig.publisher.publish(rig.model)
    with rig.follower.update() as update:
        rig.engine.stage(update)
        assert [token for token, _ in rig.probe()] == [token for token, _ in old]
        rig.engine.activate(update)
    rig.number += 1
    assert [token for token, _ in rig.probe()] != [token for token, _ in old]


@on("qwen3")
def test_groups_from_many_threads_have_the_logprobs_of_their_temperature(rig):
    rig.step(rig.model)
    prompts = ["text", [{"role": "user", "content": "chat"}], [7, 8, 9]]
    jobs = [
        sparrowrl.Job(prompt=prompt, samples=4, max_new_tokens=16, seed=seed, temperature=2.0)
        for prompt in prompts
        for seed in (2**63 - 1, 2**63 - 2)
    ]
    with ThreadPoolExecutor(len(jobs)) as pool:
        groups = list(pool.map(rig.engine.generate, jobs))
    assert len({rollout.completion_tokens for group in groups for rollout in group}) == 24
    for rollout in (rollout for group in groups for rollout in group):
        gap = logprobs_by_pytorch(rig.model, rollout, 2.0) - torch.tensor(rollout.logprobs)
        assert gap.abs().max() < 0.15
        assert (rollout.finish_reason == "stop") == (rollout.completion_tokens[-1] == 0)
    assert tiny.make_tokenizer().decode(groups[2][0].prompt_tokens) == "user: chat\nassistant:"


@on("qwen3")
def test_it_honours_each_sampling_option(rig):
    # Where a model is sure of a token, truncation adds less to its logprob than rounding does.
    unsure = copy.deepcopy(rig.model)
    unsure.model.norm.weight.data /= 4
    rig.step(unsure)
    sampling_checks.check_truncation(rig.engine.generate, unsure, 0.06)
    rig.step(rig.model)
    sampling_checks.check_greedy(rig.engine.generate, rig.model, 0.15)
    sampling_checks.check_stops(rig.engine.generate)


@on("qwen3")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": [257]}, "not among the model's 257"),
        ({"prompt": [1] * 2048}, "leaves no room"),
        ({"temperature": 0.001}, "below 0.01"),
    ],
)
def test_a_bad_job_fails_alone(rig, change, words):
    with pytest.raises(ValueError, match=words):
        rig.engine.generate(dataclasses.replace(PROBE, **change))
    assert rig.probe()


@on("qwen3")
def test_activating_in_flight_labels_each_token_and_recomputes_its_prefix(rig):
    rig.step(rig.model)
    models = {rig.number: copy.deepcopy(rig.model)}
    # Cool enough that the samples seldom end early.
    job = dataclasses.replace(PROBE, samples=8, max_new_tokens=200, temperature=0.7)

    def sample_across_versions():
        running = pool.submit(rig.engine.generate, job)
        for _ in range(3):
            nudge(*rig.model.parameters(), share=0.02)
            rig.step(rig.model)
            models[rig.number] = copy.deepcopy(rig.model)
        return next((each for each in running.result() if len(each.spans) > 1), None)

    with ThreadPoolExecutor(1) as pool:
        rollout = wait_for(sample_across_versions, "an update to fall inside a sample", 600)
    gaps = {
        number: (logprobs_by_pytorch(model, rollout, 0.7) - torch.tensor(rollout.logprobs)).abs()
        for number, model in models.items()
    }
    for version, start, stop in rollout.spans:
        assert gaps[version][start:stop].max() < 0.5
    assert gaps[rollout.spans[0].version].max() > 1


@on("qwen3", "moe-stock")
def test_a_tied_head_may_be_published_but_only_as_a_true_copy(rig):
    for _ in range(2):
        nudge(rig.model.model.embed_tokens.weight)
        tensors = tensors_of(rig.model)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        assert rig.step(tensors) == rig.way
    assert rig.probe() == rig.probe_cold()
    nudge(tensors["lm_head.weight"])
    with pytest.raises(sparrowrl.SparrowError, match=r"ties lm_head\.weight .* but they differ"):
        rig.step(tensors)
    rig.step(rig.model, allow_removal=True)


DAMAGE = {
    r"no tensor for model\.norm\.weight": lambda t: t.pop("model.norm.weight"),
    r"a part of model\.layers\.1\.self_attn\.qkv_proj": (
        lambda t: t.pop("model.layers.1.self_attn.k_proj.weight")
    ),
    "no module or parameter named 'module'": lambda t: t.update({"module.x": torch.ones(2)}),
    "could not load": lambda t: t.update({"model.norm.weight": torch.ones(3)}),
}


@on("qwen3", "moe-tp2")
def test_a_failed_update_stops_service_until_the_model_is_reloaded(rig):
    rig.step(rig.model)
    healthy = rig.probe()
    for words, damage in DAMAGE.items():
        other = copy.deepcopy(rig.model)
        nudge(*other.parameters())
        tensors = tensors_of(other)
        damage(tensors)
        with pytest.raises(sparrowrl.SparrowError, match=words):
            rig.step(tensors, allow_removal=True)
        with pytest.raises(sparrowrl.EngineLostError, match="last update failed"):
            rig.probe()
        assert rig.step(rig.model, allow_removal=True) == "reloaded"
        assert rig.probe() == healthy


@on("llama")
def test_a_worker_refuses_a_patch_for_other_weights(rig):
    rig.engine._updater._stager._digest = "0" * 32
    nudge(*rig.model.parameters())
    with pytest.raises(sparrowrl.SparrowError, match="does not hold the weights"):
        rig.step(rig.model)
    assert rig.step(rig.model) == "reloaded"


def test_a_quantized_weight_or_its_scale_alone_equals_a_cold_start(tmp_path):
    model = make_model("llama", tied=False)
    files = sparrowrl.side_files(model, tiny.make_tokenizer())
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": {**int8, "strategy": "channel"},
        "input_activations": {**int8, "strategy": "token", "dynamic": True},
    }
    config = json.loads(files["config.json"])
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    files["config.json"] = json.dumps(config).encode()
    tensors = tensors_of(model)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).round().char(), scale

    with Rig(tmp_path, tensors, files) as rig:
        assert any("will reload the whole model at each version" in line for line in rig.log)
        seen = [rig.probe()]
        for name in ("self_attn.v_proj.weight", "mlp.up_proj.weight_scale"):
            tensors[f"model.layers.0.{name}"][:4] *= -1
            assert rig.step(tensors) == "reloaded"
            seen.append(rig.probe())
            assert seen[-1] not in seen[:-1]
        assert seen[-1] == rig.probe_cold()


def test_a_context_that_does_not_fit_is_lowered_and_never_cuts_a_sample_short(tmp_path):
    model = make_model("qwen3", max_position_embeddings=262144, eos_token_id=None)
    with make_rig(tmp_path, model, kv_cache_memory_bytes=1 << 17) as rig:
        room = int(re.search(r"of up to (\d+) tokens", rig.log[0])[1])
        assert len(PROBE.prompt) + PROBE.max_new_tokens < room <= 256
        assert rig.probe()
        job = dataclasses.replace(PROBE, prompt=[1] * (room - 2), samples=4)
        with pytest.raises(sparrowrl.SparrowError, match=f"outgrew the {room} tokens"):
            rig.engine.generate(job)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trust_remote_code": True}, "sets vLLM's trust_remote_code itself"),
        ({"enable_lora": True}, "cannot update vLLM with enable_lora"),
        ({"cpu_offload_gb": 1}, "cannot update vLLM with offloaded weights"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_vllm_starts(tmp_path, options, words):
    tiny.write_side_files(tmp_path, make_model("qwen3"))
    with pytest.raises(ValueError, match=words):
        VllmEngine(tmp_path, **OPTIONS, **options)
