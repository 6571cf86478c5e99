"""`sparrow actor --engine vllm` as a process: the main job, its death, and its memory."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from vllm_lab import IN_PLACE, OPTIONS, make_model, tensors_of

import command
import sparrowrl
import tiny
from cluster import Hub, wait_for

pytestmark = pytest.mark.timeout(3600)

MIB = 1 << 20
START_SECONDS = 1800


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARROW_PYTHON", sys.executable)
    with Hub(tmp_path / "hub") as running:
        yield running


@contextlib.contextmanager
def actor_of(hub, log, *flags, **options):
    line = [command.SPARROW, "actor", "--hub", hub.actor_url, "--engine", "vllm", *flags]
    for name, value in (OPTIONS | IN_PLACE | options).items():
        line += ["--engine-option", f"{name}={json.dumps(value)}"]
    with log.open("w") as output:
        process = psutil.Popen(line, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(log.read_text())


def test_it_serves_sparrow_train_and_leaves_nothing_running_when_killed(hub, tmp_path, monkeypatch):
    # vLLM then has a core and a worker, as on several GPUs.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    tiny.make_folder(tmp_path / "model", head_dim=32)
    (tmp_path / "prompts.json").write_text(json.dumps([f"Count to {n}" for n in range(16)]))
    (tmp_path / "reward.py").write_text("def score(_, r): return r.completion_tokens[0] % 2")
    line = [command.SPARROW, "train", "--hub", hub.trainer_url, "--dir", "train", "--steps", "4"]
    line += ["--model", "model", "--prompts", "prompts.json", "--reward", "reward.py:score"]
    line += ["--batch-size", "4", "--group", "4", "--max-new-tokens", "8", "--lr", "1e-5"]
    log = tmp_path / "actor.log"
    with actor_of(hub, log) as actor:
        subprocess.run(line, cwd=tmp_path, check=True, timeout=START_SECONDS)
        wait_for(lambda: "was patched to version 4 " in log.read_text(), "the last version", 600)
        steps = [json.loads(each) for each in (tmp_path / "train/log.jsonl").open()]
        assert [each["step"] for each in steps] == [1, 2, 3, 4]
        assert all(each["share_changed"] > 0 for each in steps)
        assert max(gap for each in steps for gap in each["logprob_gaps"].values()) < 0.01

        family = actor.children(recursive=True)
        names = " ".join(each.name() + each.cmdline()[0] for each in family)
        assert "EngineCore" in names and "Worker" in names
        actor.kill()
        actor.wait()
        wait_for(lambda: not any(map(is_alive, family)), "vLLM's processes to end")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def ram_of(actor):
    """The private memory of all its processes, and each of its memory files once."""
    total = 0
    for process in (actor, *actor.children(recursive=True)):
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * int(status.partition("RssAnon:")[2].split()[0])
    for link in Path(f"/proc/{actor.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            total += 512 * link.stat().st_blocks * ("memfd:" in str(link.readlink()))
    return total


def peak_ram_until(actor, log, words):
    peak = 0

    def sample():
        nonlocal peak
        peak = max(peak, ram_of(actor))
        return words in log.read_text()

    wait_for(sample, words, START_SECONDS)
    return peak


def test_it_holds_one_copy_of_the_weights_beside_the_engines(hub, tmp_path, capsys):
    """The same actor with a tiny model gives the memory that vLLM and Python take by themselves."""
    small = make_model("qwen3")
    large = make_model("qwen3", hidden_size=1024, intermediate_size=4096, num_hidden_layers=1)
    layer = {name: each for name, each in tensors_of(large).items() if ".layers.0." in name}
    tensors = tensors_of(large) | {
        name.replace(".layers.0.", f".layers.{index}."): each.clone()
        for index in range(40)
        for name, each in layer.items()
    }
    large.config.num_hidden_layers, large.config.layer_types = 40, ["full_attention"] * 40
    model = sum(each.nbytes for each in tensors.values())
    log, peaks = tmp_path / "actor.log", {}

    def measure(what, words, **options):
        sending = threading.Thread(target=publisher.publish, args=[tensors], kwargs=options)
        sending.start()
        # On the CPU, the engine's own weights are in RAM too.
        peaks[what] = peak_ram_until(actor, log, words) - idle - model
        sending.join()

    with actor_of(hub, log) as actor, sparrowrl.Publisher(hub.trainer_url) as publisher:
        publisher.publish(small, files=sparrowrl.side_files(small, tiny.make_tokenizer()))
        idle = peak_ram_until(actor, log, "activated version 0 ")
        files = sparrowrl.side_files(large, tiny.make_tokenizer())
        measure("the start", "activated version 1 ", files=files)
        for each in tensors.values():
            each.view(torch.int16).view(-1)[::50] ^= 1
        measure("a step of 2%", "was patched to version 2 ")
    in_mib = {what: peak // MIB for what, peak in peaks.items()}
    with capsys.disabled():
        print(f"\npeaks in MiB, for a model of {model // MIB}: {in_mib}")
    assert all(0.9 * model < peak <= 1.15 * model + 128 * MIB for peak in peaks.values()), in_mib
    # At this size, those 128 MiB would hide a step's share being too large.
    assert peaks["a step of 2%"] - peaks["the start"] <= 0.15 * model + 32 * MIB, in_mib


def test_two_replicas_are_patched_from_one_copy(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    model, log = tiny.make_model(head_dim=32, initializer_range=0.1), tmp_path / "actor.log"
    with (
        actor_of(hub, log, "--replicas", "2") as actor,
        sparrowrl.Trainer(hub.trainer_url, model, tokenizer=tiny.make_tokenizer()) as run,
    ):
        prompts = [f"Count to {n}" for n in range(12)]
        for batch in run.batches(prompts, size=4, group=2, max_lag=0, max_new_tokens=8):
            assert len(batch.groups) == 4
            for each in (rollout for group in batch for rollout in group.rollouts):
                tokens = torch.tensor([*each.prompt_tokens, *each.completion_tokens])
                own = sparrowrl.token_logprobs(model(tokens[None]).logits[0, :-1], tokens[1:])
                assert (own[-len(each.logprobs) :] - torch.tensor(each.logprobs)).abs().max() < 0.1
            model.model.norm.weight.detach()[:8] *= 2
            run.publish()
        long = sparrowrl.Job(prompt=[7], samples=64, max_new_tokens=10**6, seed=0)
        futures = [run.generate(long) for _ in range(8)]
        wait_for(lambda: any(each["leases"] for each in hub.followers().values()), "a long job")
        for future in futures:
            future.cancel()
        wait_for(lambda: "which the hub has taken back" in log.read_text(), "it to be aborted")
        assert " failed: " not in log.read_text()
        for replica in range(2):
            assert f"replica {replica}: vLLM was patched to version 2" in log.read_text()
        started = actor.children(recursive=True)
        actor.terminate()
        assert actor.wait(60) == 0
        assert all(each.status() == "zombie" for each in psutil.wait_procs(started, 10)[1])
