"""What is read of a model, against what transformers and peft themselves save."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.core_model_loading import ConversionOps, WeightConverter

import command
import sparrowrl
import tiny
from pieces import assert_same
from sparrowrl import side_files
from sparrowrl._weights import Reader, serving_tensors
from sparrowrl._weights.slots import Slots
from sparrowrl.engines.transformers import TransformersEngine

KINDS = ["qwen3", "llama", "qwen3_moe", "lora"]
MOE = {"intermediate_size": 32, "moe_intermediate_size": 32, "num_key_value_heads": 2}


def make(kind):
    return tiny.add_lora(tiny.make_model()) if kind == "lora" else tiny.make_model(kind)


def served(model):
    return {each.name: each.cast() for each in serving_tensors(model)}


def engine_with(folder, model, tensors):
    engine = TransformersEngine(tiny.write_side_files(folder, model), device="cpu")
    for name, tensor in tensors.items():
        engine._write_tensor(name, tensor)
    return engine


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("tied", [True, False])
def test_what_is_published_loads_in_transformers(tmp_path, family, tied):
    model = tiny.make_model(family, tied=tied)
    tiny.write_side_files(tmp_path, model)
    tensors = served(model)
    assert_same(tensors, tiny.save(model, tmp_path / "saved"))
    save_file(tensors, tmp_path / "model.safetensors")
    assert ("lm_head.weight" in tensors) != tied

    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == torch.bfloat16
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    assert_same(loaded.state_dict(), expected)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer("1, 2,").input_ids == tiny.make_tokenizer()("1, 2,").input_ids


def test_buffers_and_fp32_modules_keep_their_dtype():
    model = nn.ModuleDict({"router": nn.Linear(2, 2, bias=False), "norm": nn.BatchNorm1d(2)})
    model._keep_in_fp32_modules_strict = ["router"]
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    model["norm"].weight.requires_grad_(False)
    assert {name: dtype for name, _, dtype in serving_tensors(model, torch.float16)} == {
        "router.weight": torch.float32,
        "norm.weight": torch.float16,
        "norm.bias": torch.float16,
        "norm.running_mean": torch.float32,
        "norm.running_var": torch.float32,
        "norm.num_batches_tracked": torch.int64,
    }


def test_nothing_is_copied_until_it_is_cast():
    model = nn.Linear(2, 2, bias=False)
    [weight] = serving_tensors(model)
    assert weight.tensor.data_ptr() == model.weight.data_ptr()
    assert torch.equal(weight.cast(), model.weight.bfloat16())
    assert not weight.cast().requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapped_model_has_the_digest_of_its_checkpoint(kind, publisher, process_group, tmp_path):
    model = make(kind)
    tiny.save(model, tmp_path / "saved")
    files = side_files(model, tiny.make_tokenizer())
    layers = model.get_decoder().layers
    layers[0] = torch.compile(layers[0], backend="eager")
    layers[1] = checkpoint_wrapper(layers[1])
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    with torch.inference_mode():
        publisher.publish(wrapped)
    assert publisher.wait().digest == command.digest(tmp_path / "saved")
    assert side_files(wrapped, tiny.make_tokenizer()) == files


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_lists_the_names_that_do_not_match(kind, tmp_path):
    model = make(kind)
    tensors = served(model)
    name = next(name for name in tensors if "1.mlp" in name and "up_proj" in name)
    lost = tensors.pop(name)
    engine = engine_with(tmp_path, model, tensors)
    with pytest.raises(ValueError, match=f"no tensor named module.{name}; it still needs {name}$"):
        engine._write_tensor(f"module.{name}", lost)
    with pytest.raises(ValueError, match=f"never written: {name}$"):
        dict(engine._read_tensors())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("head", ["absent", "present", "alone"])
def test_a_tied_head_may_come_under_either_name_or_both(kind, head, tmp_path):
    model = make(kind)
    tensors = served(model)
    if head != "absent":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    if head == "alone":
        del tensors["model.embed_tokens.weight"]
    assert_same(engine_with(tmp_path, model, tensors)._read_tensors(), tensors)


@pytest.mark.parametrize("kind", KINDS)
def test_a_smaller_model_needs_allow_removal(kind, publisher):
    model = make(kind)
    publisher.publish(model)
    del model.get_decoder().layers[1]
    with pytest.raises(sparrowrl.InvalidError, match=r"model\.layers\.1\."):
        publisher.publish(model)
    assert publisher.publish(model, allow_removal=True) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_an_fp32_parameter_and_a_buffer_arrive_exactly(kind, hub, publisher):
    model = make(kind)
    bare = model.get_base_model() if kind == "lora" else model
    bare._keep_in_fp32_modules_strict = {"model.norm"}
    bare.model.norm.weight.data += 2**-20
    bare.model.register_buffer("router_bias", torch.full((4,), 1 + 2**-20))
    publisher.publish(model)
    with sparrowrl.Follower(hub.actor_url) as follower, follower.update(timeout=60) as update:
        wide = {name: each for name, each in update.tensors.items() if each.itemsize > 2}
        expected = {"model.norm.weight": bare.model.norm.weight}
        assert_same(wide, {**expected, "model.router_bias": bare.model.router_bias})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"num_experts": 1, "num_experts_per_tok": 1}),
        # Its experts are renamed as well as fused.
        ("mixtral", {"intermediate_size": 32, "num_key_value_heads": 2}),
        # Its router's bias stays fp32.
        ("glm4_moe", {**MOE, "n_routed_experts": 12}),
    ],
)
def test_experts_are_unfused_as_on_saving_and_fused_again(family, settings, tmp_path):
    tiny.make_model(family, **settings).save_pretrained(tmp_path / "fp32")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "fp32", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "bf16")
    saved = load_file(tmp_path / "bf16" / "model.safetensors")
    assert_same(served(model.float()), saved)

    # Named tensors, such as TRL's, have the names in memory.
    for tensors in saved, model.state_dict():
        other = tiny.make_model(family, seed=1, **settings)
        slots = Slots(other)
        for name, tensor in tensors.items():
            slots.find(name).view().copy_(tensor)
        assert slots.missing(tensors) == []
        assert_same(other.state_dict(), model.state_dict())


def test_names_follow_the_checkpoint_that_a_model_was_loaded_from(tmp_path):
    tiny.make_model("qwen3_moe").save_pretrained(tmp_path / "fused", save_original_format=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    assert "model.layers.0.mlp.experts.gate_up_proj" in served(model)
    assert_same(served(model), tiny.save(model, tmp_path / "saved"))


def test_a_text_model_from_a_multimodal_checkpoint_keeps_its_prefix_and_loads(tmp_path):
    model = tiny.make_model("qwen3_5_text", intermediate_size=32, num_key_value_heads=2)
    model.config.save_pretrained(tmp_path)
    prefixed = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in served(model).items()
    }
    save_file(prefixed, tmp_path / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert served(loaded).keys() == prefixed.keys() == tiny.save(loaded, tmp_path / "saved").keys()
    assert_same(engine_with(tmp_path, loaded, prefixed)._read_tensors(), prefixed)


def test_tensors_that_are_saved_joined_keep_their_names_with_a_warning(tmp_path, caplog):
    model = tiny.make_model("hrm_text", intermediate_size=32, head_dim=16)
    tensors = served(model)
    assert "keep the names and layout that they have in memory" in caplog.text
    save_file(tensors, tiny.write_side_files(tmp_path, model) / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())


def test_a_conversion_that_cannot_be_undone_leaves_the_names_in_memory(caplog):
    class OneWay(ConversionOps):
        def convert(self, tensors, **_):
            return tensors

    model = tiny.make_model(tied=False)
    model._weight_conversions = [WeightConverter("packed", "lm_head.weight", [OneWay()])]
    assert_same(served(model), model.bfloat16().state_dict())
    assert "keep the names and layout that they have in memory" in caplog.text


@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("qwen3", True, {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3", True, {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", True, {"use_dora": True}),
        ("llama", False, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3_moe", True, {"target_parameters": tiny.EXPERTS}),
        ("gpt2", True, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_bias": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_is_merged_as_peft_merges_it(family, tied, settings, base, tmp_path):
    model = tiny.add_lora(tiny.make_model(family, tied=tied).to(base), **settings)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tokens = torch.arange(8)[None]
    logits = model(tokens).logits
    saved = tiny.save(model, tmp_path)
    with torch.autocast("cpu"):
        assert_same(served(model), saved)
    assert side_files(model)["config.json"] == (tmp_path / "config.json").read_bytes()
    assert_same(model.state_dict(), state)
    assert torch.equal(model(tokens).logits, logits)
    model.merge_adapter()
    assert_same(served(model), saved)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["lm_head"]), "embed_tokens.weight is tied"),
        (peft.LoraConfig(trainable_token_indices=[1]), "use modules_to_save"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "cannot be merged"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1]), "cannot merge"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_that_cannot_be_merged_is_refused(config, message):
    with pytest.raises(sparrowrl.InvalidError, match=message):
        served(peft.get_peft_model(tiny.make_model(), config))


@pytest.mark.parametrize(
    ("weights", "dtype", "message"),
    [
        (nn.Linear(2, 2, device="meta"), None, "weight is on the meta device"),
        (nn.Linear(2, 2), "bf16", "floating-point torch.dtype, not 'bf16'"),
        ({"w": torch.ones(2)}, torch.int8, "floating-point"),
        ({"w": torch.eye(2).to_sparse()}, None, "w is a sparse"),
        (nn.ReLU(), None, "no tensors"),
        (None, None, "a module or named tensors"),
    ],
)
def test_weights_that_cannot_be_read_are_refused(weights, dtype, message):
    with pytest.raises(sparrowrl.InvalidError, match=message), Reader().open(weights, dtype):
        pass


def test_a_layer_that_is_really_called_module_keeps_its_name():
    assert [*served(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))] == ["module.weight"]


def test_side_files_name_the_serving_dtype_and_leave_the_model_alone():
    model = tiny.make_model()
    files = side_files(model, tiny.make_tokenizer(), dtype=torch.float16)
    assert {"generation_config.json", "tokenizer.json", "tokenizer_config.json"} < files.keys()
    config = json.loads(files["config.json"])
    assert (config["dtype"], config["architectures"]) == ("float16", ["Qwen3ForCausalLM"])
    assert model.config.dtype == torch.float32


def test_a_quantized_or_partitioned_model_is_refused():
    model = tiny.make_model()
    # The marks that DeepSpeed and transformers leave.
    model.model.norm.weight.data, model.model.norm.weight.ds_id = torch.empty(0), 0
    with pytest.raises(sparrowrl.InvalidError, match=r"norm\.weight is partitioned by DeepSpeed"):
        served(model)
    model.hf_quantizer = object()
    with pytest.raises(sparrowrl.InvalidError, match="quantized"):
        served(model)
