"""A follower takes the run's base model through huggingface_hub, and one delta from the hub."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import sparrowrl
import tiny
from cluster import wait_for
from model_hub import COMMIT, REPOSITORY, ModelHub
from sparrowrl._trainer.base_model import base_of
from sync_lab import stored, wait_for_follower

STEPS = 8


@pytest.fixture
def repository(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sparrowrl")
    with ModelHub(tiny.make_folder(tmp_path / "repository", hidden_size=256)) as served:
        monkeypatch.setenv("HF_ENDPOINT", served.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield served


def load(repository):
    return AutoModelForCausalLM.from_pretrained(repository.folder, dtype=torch.float32)


def train(hub, model, steps=STEPS, **options):
    """Returns the newest version's digest."""
    options = {"base": f"{REPOSITORY}@{COMMIT}", "tokenizer": tiny.make_tokenizer()} | options
    with sparrowrl.Trainer(hub.trainer_url, model, timeout=60, **options) as run:
        for _ in range(steps):
            for parameter in model.parameters():
                parameter.data *= 1 + 0.01 * (torch.rand_like(parameter) < 0.005)
            run.publish()
        return run.wait().digest


def join(hub, digest, name="f", **options):
    """Returns the share of an anchor that came from the hub."""
    options = {"fetch_base": True, "timeout": 60} | options
    with sparrowrl.Follower(hub.actor_url, name=name, **options) as follower:
        with follower.update() as update:
            assert update.version.digest == digest and "tokenizer.json" in update.files
        status = wait_for_follower(hub, name, active=update.version.number)
    return status["sent_bytes"] / stored(hub, 0, "anchor").stat().st_size


def test_it_takes_only_safetensors_and_then_its_own_cache(hub, repository, caplog):
    digest = train(hub, load(repository))
    (repository.folder / "modeling.py").write_text("raise SystemExit")
    hub.kill()
    hub.start()
    assert hub.status()["base"] == {"repository": REPOSITORY, "revision": COMMIT}
    assert join(hub, digest) < 0.1 and join(hub, digest, "g") < 0.1
    assert repository.downloaded == ["model.safetensors"]
    assert "the base model owner/tiny from Hugging Face" in caplog.text
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert join(hub, digest, "h", fetch_base=False) > 1


def test_an_actor_that_waits_for_the_first_version_takes_the_base(hub, repository):
    with sparrowrl.Follower(hub.actor_url, name="f", fetch_base=True, timeout=60) as follower:
        wait_for_follower(hub, "f", streams=8)
        digest = train(hub, load(repository), steps=0)
        with follower.update() as update:
            assert update.version.digest == digest
        received = wait_for_follower(hub, "f", active=0)["received_bytes"]
    size = (repository.folder / "model.safetensors").stat().st_size
    assert received["base"] == size and received["hub"] < size / 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_shards_of_another_dtype_with_other_names_and_a_tied_head(hub, repository, dtype):
    model = load(repository).to(dtype)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.01 * torch.rand_like(parameter)
        parameter.data.view(-1)[:4] = torch.tensor([1e-7, -3e-6, 1.00390625, 1.01171875])
    tensors = {name.removeprefix("model."): t.clone() for name, t in model.state_dict().items()}
    assert "lm_head.weight" in tensors
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file(
            {n: t for n, t in tensors.items() if shards[n] == shard}, repository.folder / shard
        )
    (repository.folder / "model.safetensors").unlink()
    (repository.folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shards})
    )
    assert join(hub, train(hub, model.float())) < 0.1


def test_a_private_base_needs_the_actors_own_token(hub, repository, caplog, monkeypatch):
    digest = train(hub, load(repository))
    repository.token = "hf_secret"
    assert join(hub, digest) > 1
    assert "in place of the base model owner/tiny: it is private" in caplog.text
    monkeypatch.setenv("HF_TOKEN", repository.token)
    assert join(hub, digest, "g") < 0.1 and repository.token not in caplog.text + hub.log


def remove(repository):
    (repository.folder / "model.safetensors").unlink()


def change(repository):
    tensors = load_file(repository.folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + 1
    save_file(tensors, repository.folder / "changed")
    (repository.folder / "changed").replace(repository.folder / "model.safetensors")


def hang(repository):
    repository.hangs = True


def list_a_path(repository):
    remove(repository)
    index = {"weight_map": {"a": "../../../x.safetensors"}}
    (repository.folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (remove, "it is gone"),
        (change, "its weights are not those that the run began from"),
        (hang, "it is slower, at 0 B a second"),
        (list_a_path, "its model.safetensors.index.json does not list safetensors files"),
    ],
)
def test_the_hub_serves_if_the_base_is_of_no_use(hub, repository, caplog, fault, why):
    digest = train(hub, load(repository))
    fault(repository)
    assert join(hub, digest) > 1
    assert f"using the hub in place of the base model owner/tiny: {why}" in caplog.text


def test_a_trainer_names_the_repository_that_its_model_came_from(lab, repository, monkeypatch):
    cached = lab.folder / "hub-cache/models--owner--tiny"
    snapshot = shutil.copytree(repository.folder, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    by_name = AutoModelForCausalLM.from_pretrained(REPOSITORY, local_files_only=True)
    by_path = AutoModelForCausalLM.from_pretrained(snapshot)
    assert base_of(by_name) == base_of(by_path) == f"{REPOSITORY}@{COMMIT}"
    assert base_of(load(repository)) is base_of(tiny.make_model()) is base_of({}) is None

    for name, options in {"new": {}, "resumed": {"step": 5}, "unnamed": {"base": False}}.items():
        hub = lab.hub(name=name)
        train(hub, by_name, steps=0, **{"base": True} | options)
        assert hub.status()["base"]["repository"] == (REPOSITORY if name == "new" else None)
    for wrong in ("owner/tiny", "owner/tiny@main", f"/data/tiny@{COMMIT}"):
        with pytest.raises(sparrowrl.InvalidError, match=r"OWNER/NAME|hex digits"):
            train(hub, by_name, base=wrong)


def test_the_command_fetches_the_base_unless_told_not_to(hub, repository, start, monkeypatch):
    train(hub, load(repository))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    kept = repository.folder.with_name("kept")
    for name, flags in {"a": ["--keep", kept], "b": ["--no-base"]}.items():
        start(hub.line[0], "actor", "--hub", hub.actor_url, "--name", name, *flags)
    a, b = (wait_for_follower(hub, name, active=STEPS)["received_bytes"] for name in "ab")
    assert a["base"] > 0 == b["base"] and a["hub"] < b["hub"] / 10
    wait_for(lambda: list(kept.glob("*/*.anchor")), "the kept anchor")
