"""Model folders as transformers, PEFT and the Hugging Face cache leave them."""

import copy
import hashlib
import json
import os

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from checkpoints import INDEX, contents, load, rebuild, save, save_folder, side_files, small_models
from command import digest, failure, run, run_json
from tiny import make_model, make_tokenizer


def stepped_copy(model):
    model, random = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=random) * 1e-5
        parameter.data = (parameter.data.float() + noise).to(parameter.dtype)
    return model


def save_pretrained(model, folder, shard_size="1GB"):
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def assert_loads_as(folder, model):
    assert_same_state(AutoModelForCausalLM.from_pretrained(folder), model)


@pytest.mark.parametrize(
    ("family", "base_size", "next_size"),
    [
        ("qwen3", "1GB", "1GB"),
        ("qwen3", "1GB", "50KB"),
        ("gpt2", "50KB", "1GB"),
        ("qwen3_moe", "40KB", "90KB"),
    ],
)
def test_the_result_loads_in_transformers_however_each_was_split(
    tmp_path, family, base_size, next_size
):
    model = make_model(family).bfloat16()
    stepped = stepped_copy(model)
    base = save_pretrained(model, tmp_path / "base", base_size)
    following = save_pretrained(stepped, tmp_path / "next", next_size)
    assert (following / INDEX).exists() == (next_size != "1GB")
    assert digest(save_pretrained(stepped, tmp_path / "resplit", base_size)) == digest(following)
    out = rebuild(base, following, tmp_path)
    assert contents(out).keys() == contents(following).keys()
    assert side_files(out) == side_files(following)
    assert_loads_as(out, stepped)
    assert AutoTokenizer.from_pretrained(out).chat_template == make_tokenizer().chat_template
    assert run_json("inspect", tmp_path / "step.delta")["ratio"] > 10


@pytest.mark.parametrize("sizes", [("1GB", "50KB"), ("50KB", "1GB"), ("40KB", "90KB")])
def test_after_repeated_saves_it_reads_what_transformers_loads(tmp_path, sizes):
    model = make_model().bfloat16()
    folder = save_pretrained(model, tmp_path / "reused", sizes[0])
    save_pretrained(stepped_copy(model), folder, sizes[1])
    out = rebuild(save_pretrained(model, tmp_path / "base"), folder, tmp_path)
    assert_loads_as(out, AutoModelForCausalLM.from_pretrained(folder))
    competing = (folder / "model.safetensors").exists() and any(folder.glob("*-of-*"))
    assert ("holds both" in run("digest", folder).stderr) == competing


@pytest.mark.parametrize("inside", ["", "adapter_model.safetensors"])
def test_a_lora_adapter_loads_in_peft(tmp_path, inside):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(make_model(), config)
    adapted.save_pretrained(tmp_path / "base", save_embedding_layers=False)
    for name, parameter in adapted.named_parameters():
        parameter.data[0] += "lora_" in name
    adapted.save_pretrained(tmp_path / "next", save_embedding_layers=False)
    run("diff", tmp_path / "base" / inside, tmp_path / "next" / inside, "-o", tmp_path / "delta")
    run("apply", tmp_path / "base", tmp_path / "delta", "-o", tmp_path / "out")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "next").keys()
    assert_same_state(peft.PeftModel.from_pretrained(make_model(), tmp_path / "out"), adapted)


def test_an_adapter_beside_a_whole_model_is_not_dropped_silently(tmp_path):
    folder = save_folder(tmp_path / "model", small_models()[0])
    save(folder / "adapter_model.safetensors", small_models()[1])
    assert "leaving out adapter_model.safetensors" in run("digest", folder).stderr


def move_to_cache(folder, cache):
    snapshot = cache / "snapshots" / folder.name
    snapshot.mkdir(parents=True)
    (cache / "blobs").mkdir(exist_ok=True)
    for path in list(folder.iterdir()):
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        path.replace(cache / "blobs" / blob)
        (snapshot / path.name).symlink_to(f"../../blobs/{blob}")
    return snapshot


def test_cache_snapshots_are_read_through_their_links(tmp_path):
    model, cache = make_model().bfloat16(), tmp_path / "models--org--name"
    base = move_to_cache(save_pretrained(model, tmp_path / "a", "50KB"), cache)
    following = move_to_cache(save_pretrained(stepped_copy(model), tmp_path / "b"), cache)
    before = contents(cache)
    out = rebuild(base, following, tmp_path)
    assert_loads_as(out, stepped_copy(model))
    assert not any(path.is_symlink() for path in out.iterdir()) and contents(cache) == before
    assert "snapshots/" in failure("digest", cache)
    (following / "model.safetensors").resolve().unlink()
    assert "model.safetensors: No such file" in failure("digest", following)


@pytest.mark.parametrize(
    ("shards", "index"),
    [
        (["consolidated.safetensors"], None),
        (["model.safetensors", "mtp.safetensors"], INDEX),
        (["layers-0.safetensors", "model.safetensors"], INDEX),
        (["model.safetensors-00001-of-00002.safetensors", "outside.safetensors"], INDEX),
        (
            [f"diffusion_pytorch_model-0000{i}-of-00002.safetensors" for i in [1, 2]],
            "diffusion_pytorch_model.safetensors.index.json",
        ),
    ],
)
def test_shards_under_other_names_keep_every_tensor(tmp_path, shards, index):
    base, stepped = small_models()
    following = save_folder(tmp_path / "next", stepped, shards)
    if index:
        (following / INDEX).rename(following / index)
    out = rebuild(save_folder(tmp_path / "base", base), following, tmp_path)
    assert load(out) == stepped and contents(out).keys() == contents(following).keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_index_saved_on_windows_is_read(tmp_path, encoding):
    folder = save_folder(tmp_path / "model", small_models()[0], 2)
    expected, index = digest(folder), json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps(index, indent=4), encoding, newline="\r\n")
    assert digest(folder) == expected


def test_which_files_travel(tmp_path):
    base, stepped = small_models()
    kept = {"tokenizer.model": bytes(range(256)) * 100}
    new = {
        "config.json": b"\xef\xbb\xbf{}\r\n",
        "é b.txt": b"",
        "additional_chat_templates/a.jinja": b"a",
    }
    staying = ["optimizer.pt", "training_args.bin", "rng_state.pth", "consolidated.safetensors"]
    staying += [".gitattributes", "old.delta", "runs/events", "huge.log"]
    base = save_folder(tmp_path / "base", base, files=kept | {"config.json": b"{}", "gone": b"x"})
    following = save_folder(
        tmp_path / "next", stepped, files=kept | new | dict.fromkeys(staying, b"x")
    )
    os.truncate(following / "huge.log", 49 << 20)
    os.mkfifo(following / "pipe")
    out = rebuild(base, following, tmp_path)
    assert side_files(out) == kept | new and load(out) == stepped
    included = {
        f["name"]: f["included"] for f in run_json("inspect", tmp_path / "step.delta")["files"]
    }
    assert included == dict.fromkeys(new, True) | dict.fromkeys(kept, False)
    assert "huge.log" in run("digest", following).stderr


@pytest.mark.parametrize("shards", [1, 2])
def test_a_delta_of_lone_files_keeps_the_side_files_of_a_folder(tmp_path, shards):
    base, stepped = small_models()
    run("diff", save(tmp_path / "a", base), save(tmp_path / "b", stepped), "-o", tmp_path / "delta")
    folder = save_folder(tmp_path / "base", base, shards, {"config.json": b"{}"})
    (tmp_path / "out").mkdir()
    run("apply", f"{folder}/", tmp_path / "delta", "-o", f"{tmp_path}/out/")
    assert list(contents(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert load(tmp_path / "out") == stepped
