"""`sparrow train`, alone and under torchrun, with a real hub and a transformers actor."""

import json
import re
import shutil
import sys
import threading

import pandas
import pytest
import torch
from safetensors.torch import load_file

import command
import sparrowrl
import tiny
from command import ROOT, SPARROW
from sparrowrl._commands.train import checkpoints
from sparrowrl._commands.train.policy import Policy

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
REWARD = """
def score(group, rollout):
    with open("seen", "a") as seen:
        print(group.prompt, file=seen)
    return sum(rollout.completion_tokens) % 5 * group.fields["weight"]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_folder(tmp_path_factory.mktemp("qwen3"), max_position_embeddings=256)


@pytest.fixture
def finish(hub, start, tmp_path, monkeypatch):
    """Runs a trainer to its end, with an actor at its service, and returns its messages."""
    monkeypatch.setenv("SPARROW_HUB", hub.trainer_url)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    stop = threading.Event()
    actor = threading.Thread(
        target=sparrowrl.run_actor, args=[hub.actor_url], kwargs={"name": "A", "stop": stop}
    )
    actor.start()

    def finish(*line, status=0):
        process = start(*line, cwd=tmp_path)
        try:
            errors = process.communicate(timeout=600)[1]
        finally:
            process.terminate()  # torchrun passes this on to its ranks
            process.wait(60)
        assert process.returncode == status, errors
        return errors

    yield finish
    stop.set()
    actor.join()


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def read_state(run, model):
    state = json.loads(max(run.glob("checkpoint-*/state.json")).read_text())
    checkpoints.load(run, policy := Policy(model, device="cpu"), prompts=state["prompts"])
    return policy.state()


@pytest.mark.long
def test_a_run_resumed_on_three_ranks_goes_on_as_it_would_have_alone(finish, model, hub, tmp_path):
    rows = [{"prompt": "p" * length, "weight": length} for length in range(1, 9)]
    (tmp_path / "prompts.json").write_text(json.dumps(rows))
    (tmp_path / "rewards.py").write_text(REWARD)
    flags = f"""train --model {model} --prompts prompts.json --raw --reward rewards:score
        --batch-size 2 --group 4 --max-new-tokens 4 --max-lag 0 --algorithm opo --lr 1e-3
        --temperature 0.9 --micro-batch-tokens 8 --save-every 3 --precision fp32""".split()

    assert "sparrow export 4 " in finish(SPARROW, *flags, "--dir", "alone")
    alone, seen = read_log(tmp_path / "alone"), (tmp_path / "seen").read_text().split()
    assert sorted(seen[::4]) == [row["prompt"] for row in rows]
    assert [(line["step"], line["version"], line["lag"]) for line in alone] == [
        (step, step, 0) for step in (1, 2, 3, 4)
    ]
    assert all(line["logprob_gaps"]["A"] < 1e-4 < line["share_changed"] for line in alone)
    assert alone[-1]["digest"] == hub.status()["version"]["digest"]

    shutil.copytree(tmp_path / "alone/checkpoint-000003", tmp_path / "three/checkpoint-000003")
    finish(*TORCHRUN, "--nproc-per-node=3", "-m", "sparrowrl", *flags, "--dir", "three")
    [resumed] = read_log(tmp_path / "three")
    assert (tmp_path / "seen").read_text().split() == seen + seen[-8:]
    assert resumed["logprob_gaps"]["A"] < 1e-4
    for name in ("step", "reward", "tokens", "loss", "gradient_norm"):
        assert resumed[name] == pytest.approx(alone[-1][name], rel=1e-4, abs=1e-5)
    torch.testing.assert_close(
        read_state(tmp_path / "three", model), read_state(tmp_path / "alone", model)
    )


STOPPING_REWARDS = """
import os, signal
def broken(group, rollout):
    return 1 / (group.index - 4)
def preempted(group, rollout):
    if group.index == 6 and rollout is group.rollouts[0]:
        os.kill(os.getpid(), signal.SIGTERM)
    return rollout.completion_tokens[0]
if not os.path.exists("run/checkpoint-000002"):
    import paused_reads
    paused_reads.delay_the_next_read(0.5)
"""


def test_a_failure_or_sigterm_saves_the_steps_so_far(finish, model, hub, tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps(list("abcdefghijkl")))
    (tmp_path / "rewards.py").write_text(STOPPING_REWARDS)
    flags = f"""train --model {model} --prompts prompts.json --raw --dir run --batch-size 2
        --group 2 --max-new-tokens 2 --reward""".split()

    def saved():
        state = json.loads(max(tmp_path.glob("run/checkpoint-*/state.json")).read_text())
        consumed = state["trainer"]["read"] - len(state["trainer"]["unconsumed"])
        return state["step"], consumed, [line["step"] for line in read_log(tmp_path / "run")]

    errors = finish(SPARROW, *flags, "rewards:broken", status=1)
    assert "has no checkpoint" in errors
    assert re.search(r"ZeroDivisionError.* at .*rewards.py:4, for the prompt '[a-l]'", errors)
    assert saved() == (2, 4, [1, 2])
    assert read_log(tmp_path / "run")[0]["publish_seconds"] >= 0.5

    torchrun = *TORCHRUN, "--nproc-per-node=2", "-m", "sparrowrl"
    errors = finish(*torchrun, *flags, "rewards:preempted", status=1)
    assert "stopped before the next" in errors
    assert "ending on SIGTERM; the same command resumes" in errors
    assert saved() == (4, 8, [1, 2, 3, 4])

    errors = finish(SPARROW, *flags, "rewards:broken", "--steps=4", "--hub", hub.trainer_url)
    newest = hub.status()["version"]
    assert f"sparrow export {newest['number']} -o FOLDER --hub {hub.trainer_url}" in errors
    assert newest["digest"] == read_log(tmp_path / "run")[-1]["digest"]
    assert newest["number"] == read_log(tmp_path / "run")[-1]["version"] + 1

    errors = finish(SPARROW, *flags, "rewards:broken", "--steps=3")
    assert "that of step 4, not 3. For one of steps 2, 4, run: sparrow export STEP" in errors


def test_a_run_that_only_gets_worse_says_so(finish, model, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\na\nb\n")
    (tmp_path / "b.csv").write_text("prompt\nc\n")
    (tmp_path / "rewards.py").write_text("def sink(group, rollout):\n    return -group.version")
    flags = f"""train --model {model} --prompts a.csv --eval-prompts b.csv --dir run --raw
        --reward rewards:sink --batch-size 2 --group 2 --max-new-tokens 2""".split()
    errors = finish(SPARROW, *flags)
    assert "the best checkpoint is of step 1" in errors
    assert "the starting model did better: 0.000 to -1.000" in errors


def test_a_quantized_run_exports_both_models_and_cannot_forget_its_format(finish, model, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,weight\na,1\nb,1\n")
    (tmp_path / "rewards.py").write_text(REWARD.replace('group.fields["weight"]', "1"))
    flags = f"""train --model {model} --prompts a.csv --dir run --raw --reward rewards:score
        --batch-size 2 --group 4 --max-new-tokens 4 --lr 1e-3""".split()
    errors = finish(SPARROW, *flags, "--steps=2", "--quantize=int8")
    assert "to save the model unquantized" in errors and "to save the model in int8" in errors
    log = read_log(tmp_path / "run")
    assert all(line["share_changed"] > 0 and 0 < line["logprob_gaps"]["A"] < 0.1 for line in log)
    command.run("export", "latest", "-o", tmp_path / "served")
    finish(SPARROW, "export", "latest", "-o", "trained", "--dir", "run")
    name = "model.layers.0.mlp.up_proj.weight"
    served, trained = (load_file(tmp_path / n / "model.safetensors") for n in ("served", "trained"))
    assert trained[name].dtype == torch.bfloat16 and served[name].dtype == torch.int8
    assert torch.equal(
        (trained[name] / served[f"{name}_scale"].float()).round(), served[name].float()
    )
    assert "quantize it too" in finish(SPARROW, *flags, "--steps=3", status=1)


@pytest.mark.long
def test_the_gsm8k_recipe_on_a_data_set_of_the_same_shape(finish, model, tmp_path, monkeypatch):
    (tmp_path / "set/main").mkdir(parents=True)
    (tmp_path / "set/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n"
        "  - split: train\n    path: main/train-*\n---\n"
    )
    rows = [
        {
            "question": f"A box holds {n} pens. One more?",
            "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}",
        }
        for n in range(8)
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "set/main/train-00000-of-00001.parquet")
    monkeypatch.setenv("RANKS", "2")
    # A random model states the right number now and then, and only such groups are kept.
    flags = f"""--model {model} --prompts set --batch-size 1 --group 16 --max-new-tokens 24
        --steps 2 --skip-uniform --precision bf16 --lr 1e-3"""
    finish(ROOT / "examples/gsm8k.sh", *flags.split())
    log = read_log(tmp_path / "gsm8k")
    assert [line["step"] for line in log] == [1, 2]
    assert sum(line["rejected"] for line in log) > 0
    for line in log:
        assert 0 < line["reward"] < 0.5
        assert line["gradient_norm"] > 0
        assert line["share_changed"] > 0.5
    assert log[0]["logprob_gaps"]["A"] < 0.02


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        (["--group", "1"], 2, "--group: must be a whole number from 2"),
        (["--lr", "nan"], 2, "--lr: must be a number above 0"),
        (["--raw", "--system", "Hi"], 2, "--system needs the chat template"),
        (["--hub="], 2, "name the hub"),
        (["--reward", "maths"], 2, "--reward is math or module:function"),
        (["--reward", "math"], 1, "has no column answer"),
        (["--reward", "absent:score"], 1, "cannot load absent:score"),
    ],
)
def test_a_mistake_is_told_before_anything_is_made(start, tmp_path, flags, status, complaint):
    (tmp_path / "a.csv").write_text("prompt\nHi\n")
    line = ["train", "--hub", "@url", "--model", "m", "--prompts", "a.csv", "--dir", "run", *flags]
    assert complaint in command.failure(*line, status=status, cwd=tmp_path)
    assert not (tmp_path / "run").exists()
