"""examples/sglang.sh with a real hub, follower and SGLang server, on the CPU."""

import json
import os
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

import command
import tiny
from cluster import Hub, free_port, wait_for
from command import ROOT, SPARROW

ON_THE_CPU = [
    *("--device", "cpu"),
    *("--attention-backend", "torch_native"),
    *("--sampling-backend", "pytorch"),
    *("--grammar-backend", "none"),
    "--disable-overlap-schedule",
    "--skip-server-warmup",
    *("--max-total-tokens", "2048"),
]
PATIENCE = 600


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    assert list(psutil.net_if_addrs()) == ["lo"], "run this under tools/loopback-only"
    for name in ("SGLANG_USE_CPU_ENGINE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("sglang_kernels")))
    for folder in (SPARROW.parent, Path(sys.executable).parent):
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as running:
        yield running


@contextmanager
def running(*line, log, **settings):
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, line)), stdout=file, stderr=file, env=os.environ | settings
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        print(log.read_text())


def recipe(hub, folder, port, *flags):
    line = ROOT / "examples/sglang.sh", hub.actor_url, folder / "served", *ON_THE_CPU, *flags
    return running(*line, log=folder / "recipe.log", PORT=str(port))


def generate(port):
    """The version, and each token with its logprob. None if no server answers."""
    # Always one prompt, so that a prefix cached by older weights would show.
    body = {"input_ids": list(range(1, 40)), "return_logprob": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/generate",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(request, timeout=PATIENCE) as answer:
        about = json.load(answer)["meta_info"]
        return about["weight_version"], about["output_token_logprobs"]
    return None


def output_at(version, port, process):
    # Not by generating: a request that spans an update is computed again in another shape, and
    # leaves a prefix in the cache that is rounded differently.
    def served():
        assert process.poll() is None
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            suppress(OSError),
            direct.open(f"http://127.0.0.1:{port}/model_info", timeout=60) as answer,
        ):
            return json.load(answer)["weight_version"] == str(version)

    wait_for(served, f"version {version}", PATIENCE)
    found, output = generate(port)
    assert found == str(version)
    return output


def save_versions(folder, count):
    """Each changes a twentieth of the weights."""
    model, generator = tiny.make_model("llama", tied=False), torch.Generator().manual_seed(0)
    for number in range(count):
        tiny.save(model, folder / str(number))
        tiny.make_tokenizer().save_pretrained(folder / str(number))
        yield folder / str(number)
        for each in model.parameters():
            each.data += 0.05 * (torch.rand(each.shape, generator=generator) < 0.05)


def test_after_several_versions_the_output_is_that_of_a_cold_start(hub, tmp_path):
    port, versions = free_port(), save_versions(tmp_path, 4)
    hub.publish(next(versions))
    with recipe(hub, tmp_path, port) as script:
        outputs = [output_at(0, port, script)]
        for number, folder in enumerate(versions, 1):
            hub.publish(folder)
            outputs.append(output_at(number, port, script))
        started = script.children(recursive=True)
        script.terminate()
        assert script.wait(PATIENCE) == 0
        wait_for(lambda: not any(map(is_alive, started)), "all that it started to end")
    assert len(set(map(str, outputs))) == 4

    command.run("export", 3, "-o", tmp_path / "exported", "--hub", hub.trainer_url)
    flags = "--model-path", tmp_path / "exported", "--port", port, "--weight-version", "cold"
    line = sys.executable, "-m", "sglang.launch_server", *flags, *ON_THE_CPU
    with running(*line, log=tmp_path / "cold.log") as server:
        assert output_at("cold", port, server) == outputs[-1]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("fault", ["another shape", "another key", "no follower"])
def test_a_server_that_would_serve_old_weights_is_stopped(hub, tmp_path, fault):
    port, flags = free_port(), ["--admin-api-key", "other"] if fault == "another key" else []
    hub.publish(tiny.make_folder(tmp_path / "first", "llama"))
    with recipe(hub, tmp_path, port, *flags) as script:
        if fault != "another key":
            output_at(0, port, script)
        if fault == "another shape":
            hub.publish(tiny.make_folder(tmp_path / "wider", "llama", hidden_size=128))
        if fault == "no follower":
            [follower] = (each for each in script.children() if each.name() == "sparrow")
            follower.kill()
        assert script.wait(PATIENCE) == 1
        assert generate(port) is None
    said = {
        "another shape": "SGLang refused version 1: 400",
        "another key": "SGLang refused version 0: 401",
        "no follower": "so that no old weights are served",
    }
    assert said[fault] in (tmp_path / "recipe.log").read_text()
