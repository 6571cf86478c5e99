"""Checkpoints as model folders, and models of which only the language model is trained."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparrowrl
import tiny
from cli.test_train_losses import GROUPS, REWARDS
from sparrowrl import FileError, FormatError, InvalidError, Job, MismatchError
from sparrowrl._commands.train import checkpoints, exporting, losses
from sparrowrl._commands.train.models import Lora
from sparrowrl._commands.train.policy import Policy
from sparrowrl._weights import serving_tensors
from sparrowrl.engines.transformers import TransformersEngine

TEXT = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "eos_token_id": 0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = VISION | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
SEEING = {
    "qwen3_5": (TEXT | {"layer_types": ["linear_attention", "full_attention"]}, QWEN_VISION),
    "qwen3_vl": (TEXT | {"rope_parameters": ROPE}, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "mistral3": (
        TEXT,
        VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
    ),
}


def make_seeing_folder(folder, family):
    text, vision = SEEING[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=dict(text), vision_config=dict(vision)
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    if family == "qwen3_5":
        tensors = load_file(folder / "model.safetensors")
        for name in ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"):
            tensors[name] = torch.randn(4, 4).bfloat16()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def trained(source, run, step=1, **options):
    policy = Policy(source, learning_rate=0.01, device="cpu", **options)
    losses.accumulate_gradients(policy.model, GROUPS, REWARDS)
    policy.step()
    run.mkdir(exist_ok=True)
    return policy, checkpoints.save(run, policy, checkpoints.Progress(step, "", {}), keep=2)


def served(policy):
    return {each.name: each.cast() for each in serving_tensors(policy.model)}


def assert_holds(folder, expected):
    found = {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt2"])
def test_an_export_needs_only_its_checkpoint_and_has_the_served_weights(
    tmp_path, family, monkeypatch
):
    policy, checkpoint = trained(tiny.make_folder(tmp_path / "model", family), tmp_path / "run")
    shutil.rmtree(tmp_path / "model")
    monkeypatch.setattr(exporting, "_SHARD_BYTES", 100_000)
    exporting.export(checkpoint, out := tmp_path / "out", None)
    assert_holds(out, served(policy))
    assert len(list(out.glob("*.safetensors"))) > 1
    again = Policy(out, learning_rate=1, device="cpu")
    torch.testing.assert_close(served(again), served(policy), rtol=0, atol=0)
    assert again.tokenizer.chat_template == policy.tokenizer.chat_template


def test_adapters_are_exported_merged_onto_their_model(tmp_path):
    policy, checkpoint = trained(
        tiny.make_folder(tmp_path / "model"), tmp_path / "run", lora=Lora(4, 8)
    )
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(FileError, match="with --model"):
        exporting.export(checkpoint, tmp_path / "out", None)
    exporting.export(checkpoint, tmp_path / "out", str(tmp_path / "moved"))
    assert_holds(tmp_path / "out", served(policy))


@pytest.mark.parametrize("family", SEEING)
def test_a_model_that_sees_images_trains_on_text_and_keeps_the_rest(tmp_path, family):
    source = make_seeing_folder(tmp_path / "model", family)
    policy, checkpoint = trained(source, tmp_path / "run")
    exporting.export(checkpoint, out := tmp_path / "out", None)
    assert_holds(out, served(policy))
    before, after = (load_file(each / "model.safetensors") for each in (source, out))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys()
    assert len(changed) > 10
    assert all("language_model" in name or "lm_head" in name for name in changed)
    for name in ("config.json", "preprocessor_config.json"):
        one, other = (json.loads((each / name).read_text()) for each in (source, out))
        assert (one.get("architectures"), one.get("size")) == (
            other.get("architectures"),
            other.get("size"),
        )

    engine = TransformersEngine(out, device="cpu")
    version = sparrowrl.Version(
        number=1, digest="", step=0, elements=0, changed=0, dense_bytes=0, delta_bytes=0
    )
    engine.activate(sparrowrl.Update(version=version, tensors=after, patches={}, files={}))
    rollouts = engine.generate(Job(prompt="1, 2,", samples=2, max_new_tokens=5, seed=0))
    theirs = torch.tensor([p for each in rollouts for p in each.logprobs])
    torch.testing.assert_close(
        losses.completion_logprobs(policy.model, rollouts), theirs, rtol=0, atol=1e-4
    )


def as_the_first_release_wrote(checkpoint):
    """It loaded Qwen3.5's language model alone, and so under other names."""
    state = json.loads((checkpoint / "state.json").read_text())
    old = {name: state[name] for name in ("format", "ranks", "step", "prompts", "trainer")}
    old["shapes"] = {name.replace("language_model.", ""): s for name, s in state["shapes"].items()}
    (checkpoint / "state.json").write_text(json.dumps(old))
    digests = {}
    for kind in ("masters", "exp_avg", "exp_avg_sq"):
        tensors = load_file(path := checkpoint / f"{kind}-0.safetensors")
        save_file({name.replace("language_model.", ""): t for name, t in tensors.items()}, path)
        digests[kind] = sparrowrl.digest(path)
    (checkpoint / "digests-0.json").write_text(json.dumps(digests))
    shutil.rmtree(checkpoint / "model")
    for name in ("layout.json", "untrained.safetensors"):
        (checkpoint / name).unlink()


def test_a_checkpoint_of_a_language_model_alone_resumes_and_exports_whole(tmp_path):
    source = make_seeing_folder(tmp_path / "model", "qwen3_5")
    policy, checkpoint = trained(source, tmp_path / "run")
    as_the_first_release_wrote(checkpoint)
    checkpoints.load(
        tmp_path / "run", resumed := Policy(source, learning_rate=1, device="cpu"), prompts=""
    )
    torch.testing.assert_close(resumed.state(), policy.state(), rtol=0, atol=0)
    with pytest.raises(InvalidError, match="first release: name the model"):
        exporting.export(checkpoint, tmp_path / "out", None)
    exporting.export(checkpoint, tmp_path / "out", str(source))
    assert_holds(tmp_path / "out", served(policy))


def test_the_best_checkpoint_outlasts_newer_ones(tmp_path):
    policy, _ = trained(tiny.make_folder(tmp_path / "model"), run := tmp_path / "run")
    with pytest.raises(InvalidError, match=r"was evaluated.*it has steps 1"):
        exporting.choose(run, "best")
    results = [("a", 0.2), ("a", 0.9), ("a", None), ("a", 0.5), ("b", 0.3), ("b", 0.1), ("b", 0.2)]
    for step, result in enumerate(results, 2):
        saved = checkpoints.save(run, policy, checkpoints.Progress(step, "", {}), keep=1)
        checkpoints.note_evaluation(saved, *result)
    assert list(map(checkpoints.step_of, checkpoints.existing(run))) == [3, 6, 8]
    assert [
        checkpoints.step_of(exporting.choose(run, each)) for each in ("best", "latest", "3")
    ] == [6, 8, 3]
    with pytest.raises(InvalidError, match="is of step 4; it has steps 3, 6, 8"):
        exporting.choose(run, "4")


def test_adapters_are_never_put_on_another_model_of_the_same_shape(tmp_path):
    run, lora = tmp_path / "run", Lora(4, 8)
    _, checkpoint = trained(tiny.make_folder(tmp_path / "model"), run, lora=lora)
    other = tiny.make_folder(tmp_path / "other", seed=1)
    with pytest.raises(MismatchError, match="adapters do not fit"):
        checkpoints.load(run, Policy(other, learning_rate=1, lora=lora), prompts=None)
    with pytest.raises(MismatchError, match="adapters do not fit"):
        exporting.export(checkpoint, tmp_path / "out", str(other))


def test_another_starting_model_is_told_of_when_all_weights_are_resumed(tmp_path, caplog):
    policy, _ = trained(tiny.make_folder(tmp_path / "model"), run := tmp_path / "run")
    for name, seed in (("copy", 0), ("other", 1)):
        resumed = Policy(tiny.make_folder(tmp_path / name, seed=seed), learning_rate=1)
        checkpoints.load(run, resumed, prompts=None)
        torch.testing.assert_close(served(resumed), served(policy), rtol=0, atol=0)
        assert ("has other weights" in caplog.text) == (name == "other")


def test_a_failed_export_leaves_nothing(tmp_path):
    _, checkpoint = trained(tiny.make_folder(tmp_path / "model"), tmp_path / "run")
    with pytest.raises(FileError, match="not an empty folder"):
        exporting.export(checkpoint, tmp_path / "model", None)
    data = bytearray((path := checkpoint / "masters-0.safetensors").read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match="has changed"):
        exporting.export(checkpoint, tmp_path / "out", None)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model", "run"]
