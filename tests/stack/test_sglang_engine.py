"""`--engine sglang` on the real SGLang, on the CPU."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
from test_sglang import PATIENCE, environment, hub, is_alive  # noqa: F401

import sparrowrl
import tiny
from cluster import Process, wait_for
from sparrowrl._actor.abandonment import abandoned_by
from sparrowrl._actor.follower import SharingFollower
from sparrowrl._templates import NoRoomError
from sparrowrl._weights import serving_tensors
from sparrowrl.engines.sglang import SglangEngine

ON_THE_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "max_total_tokens": 2048,
}
# Always one prompt, so that a prefix cached by older weights would show.
GREEDY = sparrowrl.Job(
    prompt=list(range(1, 40)), samples=1, max_new_tokens=12, seed=0, temperature=0
)


@pytest.fixture(autouse=True)
def stand_in_kernels(environment, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(os.environ["PYTHONPATH"])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("SPARROW_PYTHON", sys.executable)


def train(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for each in model.parameters():
        changes = 0.05 * (torch.rand(each.shape, generator=generator) < 0.05)
        each.data = (each.data + changes).bfloat16().float()


def take(engine, follower):
    with follower.update() as update:
        engine.stage(update)
        engine.activate(update)


def sampled(rollout):
    return list(rollout.completion_tokens), list(rollout.logprobs)


def cold_start(folder, **options):
    """What SGLang alone makes of a saved model, in a process of its own."""
    script = (
        "import json, sys, sglang\n"
        "engine = sglang.Engine(model_path=sys.argv[1], **json.loads(sys.argv[2]))\n"
        "made = engine.generate(input_ids=list(range(1, 40)), return_logprob=True,\n"
        "    sampling_params={'temperature': 0, 'max_new_tokens': 12})\n"
        "open(sys.argv[1] + '/made', 'w').write(json.dumps(made['meta_info']))\n"
    )
    line = sys.executable, "-c", script, folder, json.dumps(ON_THE_CPU | options)
    subprocess.run(line, check=True, timeout=PATIENCE)
    made = json.loads((folder / "made").read_text())
    logprobs, tokens, _ = zip(*made["output_token_logprobs"], strict=True)
    return list(tokens), list(logprobs)


def gap(model, rollout, **sampling):
    tokens = torch.tensor([*rollout.prompt_tokens, *rollout.completion_tokens])
    start = len(rollout.prompt_tokens)
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, start - 1 : -1]
    own = sparrowrl.token_logprobs(logits, tokens[start:], **sampling)
    return (own - torch.tensor(rollout.logprobs)).abs()


@pytest.mark.parametrize(
    ("family", "tied", "options", "way"),
    [
        ("llama", False, {}, "was patched to"),
        ("qwen3", True, {"tp_size": 2}, "was patched to"),
        ("qwen3_moe", False, {}, "was patched to"),
        ("gpt2", False, {}, "reloaded for"),
    ],
)
def test_after_several_deltas_it_equals_a_cold_start(
    hub,  # noqa: F811
    tmp_path,
    caplog,
    monkeypatch,
    family,
    tied,
    options,
    way,
):
    caplog.set_level("INFO", "sparrowrl")
    if options:
        monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    model, outputs = tiny.make_model(family, tied=tied), []
    (folder := tmp_path / "files").mkdir()
    with (
        sparrowrl.Publisher(hub.trainer_url) as publisher,
        SharingFollower(hub.actor_url) as follower,
        closing(
            SglangEngine(tiny.write_side_files(folder, model), **ON_THE_CPU, **options)
        ) as engine,
    ):
        for version in range(4):
            train(model, version)
            publisher.publish(model)
            take(engine, follower)
            [rollout] = engine.generate(GREEDY)
            assert rollout.spans == ((version, 0, len(rollout.logprobs)),)
            outputs.append(sampled(rollout))
    assert f"SGLang {way} version 3" in caplog.text
    assert len(set(map(str, outputs))) == 4
    tiny.save(model, tmp_path / "cold")
    tiny.make_tokenizer().save_pretrained(tmp_path / "cold")
    assert cold_start(tmp_path / "cold", **options) == outputs[-1]


def test_sampling_updates_in_flight_and_a_failed_update(hub, tmp_path):  # noqa: F811
    model = tiny.make_model("llama", initializer_range=0.1, max_position_embeddings=2000)
    (folder := tmp_path / "files").mkdir()
    with (
        sparrowrl.Publisher(hub.trainer_url) as publisher,
        SharingFollower(hub.actor_url) as follower,
        closing(SglangEngine(tiny.write_side_files(folder, model), **ON_THE_CPU)) as engine,
        ThreadPoolExecutor() as pool,
    ):
        publisher.publish(model)
        take(engine, follower)
        job = sparrowrl.Job(prompt="Hello", samples=4, max_new_tokens=16, seed=5, temperature=0.7)
        first = engine.generate(job)
        tokens = [each.completion_tokens for each in first]
        assert len(set(tokens)) == 4
        assert [each.completion_tokens for each in engine.generate(job)] == tokens
        for sampling in ({}, {"top_k": 3}, {"top_p": 0.5}, {"top_k": 20, "top_p": 0.7}):
            made = engine.generate(replace(job, **sampling))
            gaps = torch.cat([gap(model, each, temperature=0.7, **sampling) for each in made])
            assert gaps.median() < 0.03, sampling

        [plain] = engine.generate(replace(GREEDY, max_new_tokens=30))
        stop = plain.completion_tokens[4]
        [cut] = engine.generate(replace(GREEDY, stop_tokens=[stop]))
        assert (
            cut.completion_tokens
            == plain.completion_tokens[: plain.completion_tokens.index(stop) + 1]
        )
        letter = next(each for each in plain.text if each.isascii())
        [cut] = engine.generate(replace(GREEDY, max_new_tokens=30, stop_strings=[letter]))
        assert (cut.text, cut.finish_reason) == (plain.text[: plain.text.index(letter) + 1], "stop")

        with pytest.raises(NoRoomError):
            engine.generate(replace(GREEDY, prompt=[1] * 1997))
        abandoned = Future()
        threading.Timer(0.5, abandoned.set_result, [None]).start()
        with abandoned_by(abandoned), pytest.raises(Exception) as raised:
            engine.generate(replace(job, max_new_tokens=1500, samples=8))
        assert raised.typename == "CancelledError"

        # The tokens after a switch have the logprobs of the new weights alone, with no old cache.
        running = pool.submit(engine.generate, replace(job, max_new_tokens=1500, samples=8))
        engine.generate(GREEDY)
        train(model, 0)
        publisher.publish(model)
        take(engine, follower)
        crossed = [each for each in running.result() if len(each.spans) == 2]
        assert crossed
        for each in crossed:
            old, new = each.spans
            assert (old.version, new.version) == (0, 1)
            gaps = gap(model, each, temperature=0.7)
            assert gaps[new.start : new.start + 20].mean() < 0.05 < gaps[: old.stop].mean()

        lacking = {each.name: each.cast() for each in serving_tensors(model)}
        del lacking["model.layers.0.self_attn.k_proj.weight"]
        publisher.publish(lacking, allow_removal=True)
        with pytest.raises(Exception, match=r"no tensor for a part of .*qkv_proj"):
            take(engine, follower)
        with pytest.raises(sparrowrl.EngineLostError):
            engine.generate(GREEDY)


def test_the_command_with_two_replicas_outlives_a_killed_scheduler(hub, tmp_path):  # noqa: F811
    flags = [f"--engine-option={name}={value}" for name, value in ON_THE_CPU.items()]
    line = "actor", "--hub", hub.actor_url, "--engine", "sglang", "--replicas", 2, *flags
    model = tiny.make_model("llama", initializer_range=0.1)
    with (
        Process(tmp_path / "actor.log", *line) as actor,
        sparrowrl.Trainer(hub.trainer_url, model, tokenizer=tiny.make_tokenizer()) as run,
    ):
        host = psutil.Process(actor.process.pid)
        options = {"size": 4, "group": 2, "max_lag": 0, "max_new_tokens": 8}
        for step, batch in enumerate(run.batches([f"p{n}" for n in range(16)], **options)):
            assert len(batch.groups) == 4
            assert torch.cat([gap(model, r) for g in batch for r in g.rollouts]).median() < 0.03
            if step == 1:
                scheduler = next(p for p in host.children(True) if "sched" in p.name())
                scheduler.send_signal(signal.SIGKILL)
            if step == 2:
                wait_for(lambda: "is back" in actor.log, "the replacement", PATIENCE)
            train(model, step)
            run.publish()
        print(actor.log)
        assert "replica 1: SGLang was patched to version 1" in actor.log
        started = host.children(recursive=True)
        actor.kill()
        wait_for(lambda: not any(map(is_alive, started)), "no process to keep a GPU")


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ({"tp_sise": 2}, "did you mean tp_size"),
        ({"load_format": "auto"}, "Sparrow sets"),
        ({"dp_size": 2}, "--replicas"),
        ({"enable_lora": True}, "cannot update SGLang with enable_lora"),
    ],
)
def test_an_option_is_refused_before_anything_starts(tmp_path, option, said):
    with pytest.raises(sparrowrl.InvalidError, match=said):
        SglangEngine(tmp_path, **option)
