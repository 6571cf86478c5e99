import json

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from sparrowrl import side_files
from sparrowrl._weights import serving_tensors


def names(model):
    return [each.name for each in serving_tensors(model)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("tied", [True, False])
def test_what_is_published_loads_in_transformers(tmp_path, family, tied):
    model = tiny.make_model(family, tied=tied)
    tiny.write_side_files(tmp_path, model)
    tensors = {each.name: each.cast() for each in serving_tensors(model)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert ("lm_head.weight" in tensors) != tied

    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == torch.bfloat16
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(dict(loaded.state_dict()), expected, rtol=0, atol=0)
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


def test_wrappers_leave_no_trace():
    model = tiny.make_model()
    expected = names(model), side_files(model, tiny.make_tokenizer())
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert (names(wrapped), side_files(wrapped, tiny.make_tokenizer())) == expected
    finally:
        distributed.destroy_process_group()


def test_a_layer_that_is_really_called_module_keeps_its_name():
    assert names(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})) == ["module.weight"]


def test_side_files_name_the_serving_dtype_and_leave_the_model_alone():
    model = tiny.make_model()
    files = side_files(model, tiny.make_tokenizer(), torch.float16)
    assert {"generation_config.json", "tokenizer.json", "tokenizer_config.json"} < files.keys()
    config = json.loads(files["config.json"])
    assert (config["dtype"], config["architectures"]) == ("float16", ["Qwen3ForCausalLM"])
    assert model.config.dtype == torch.float32
