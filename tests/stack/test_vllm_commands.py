"""The two commands that users run: a stock `vllm serve`, and `sparrow actor --engine vllm`."""

import contextlib
import copy
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
import torch
from vllm_lab import (
    IN_PLACE,
    OPTIONS,
    PROBE,
    PROBE_SEED,
    logprobs_by_pytorch,
    make_model,
    nudge,
    probe_cold,
    tensors_of,
)

import command
import sparrowrl
import tiny
from cluster import Hub, free_port, wait_for

pytestmark = pytest.mark.timeout(3600)

START_SECONDS = 1800


@pytest.fixture
def hub(tmp_path):
    torch.manual_seed(0)
    with Hub(tmp_path / "hub") as running:
        yield running


@contextlib.contextmanager
def started(log, *line, **variables):
    """Yields a process, which must then end cleanly on SIGTERM."""
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, line)),
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
        process.terminate()
        assert process.wait(120) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


def test_a_stock_server_follows_the_hub_and_serves_nothing_else(hub, tmp_path):
    model = make_model("llama", tied=False)
    make_model("llama", tied=False, seed=1).bfloat16().save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    port, log = free_port(), tmp_path / "serve.log"
    line = [Path(sys.executable).with_name("vllm"), "serve", tmp_path / "base"]
    line += ["--weight-transfer-config", '{"backend":"sparrow"}']
    line += ["--additional-config", '{"sparrow":{"name":"server"}}']
    line += ["--host", "127.0.0.1", "--port", port]
    for name, value in (OPTIONS | IN_PLACE).items():
        line += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]

    def health():
        assert server.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code

    def complete(**changes):
        body = {"prompt": PROBE.prompt, "max_tokens": PROBE.max_new_tokens, "seed": PROBE_SEED}
        body |= {"logprobs": 0, "return_token_ids": True, **changes}
        return requests.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=600)

    def probe():
        [choice] = complete().json()["choices"]
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    def serve(weights, way, **options):
        number = publisher.publish(weights, **options)
        wait_for(
            lambda: f"{way} version {number} " in log.read_text() and health() == 200, way, 600
        )
        return number

    # The command looks up its version under the makers' name, which the CPU build lacks.
    (tmp_path / "vllm.dist-info").mkdir()
    (tmp_path / "vllm.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    variables = {"SPARROW_HUB": hub.actor_url, "VLLM_PLUGINS": "sparrow"}
    variables["PYTHONPATH"] = f"{os.environ['PYTHONPATH']}:{tmp_path}"
    with (
        sparrowrl.Publisher(hub.trainer_url) as publisher,
        started(log, *line, **variables, VLLM_LOGGING_LEVEL="INFO") as server,
    ):
        assert wait_for(health, "the server", START_SECONDS) == 503
        assert "no version has come" in complete().json()["error"]["message"]

        serve(model, "reloaded for", files=sparrowrl.side_files(model, tiny.make_tokenizer()))
        seen = [probe()]
        for _ in range(3):
            nudge(*model.parameters())
            number = serve(model, "patched to")
            seen.append(probe())
            assert seen[-1] not in seen[:-1]
        assert seen[-1] == probe_cold(hub, number)
        assert list(hub.followers()) == ["server"]

        # A response that an update overlaps is all from one version or all from the other.
        def long_answer():
            answer = complete(prompt=[1, 2, 3], max_tokens=120, ignore_eos=True)
            return answer.json()["choices"][0]["token_ids"]

        before = long_answer()
        with ThreadPoolExecutor(1) as pool:
            overlapped = pool.submit(long_answer)
            nudge(*model.parameters())
            serve(model, "patched to")
        assert overlapped.result() in (before, long_answer())

        # Requests that come during an update wait for it, and none is refused.
        def ask_until_updated():
            statuses = set()
            while not updated.is_set():
                statuses.add(complete(max_tokens=4).status_code)
            return statuses

        updated = threading.Event()
        with ThreadPoolExecutor(4) as pool:
            askers = [pool.submit(ask_until_updated) for _ in range(4)]
            try:
                for _ in range(3):
                    nudge(*model.parameters())
                    serve(model, "patched to")
            finally:
                updated.set()
        assert set.union(*(each.result() for each in askers)) == {200}

        healthy = probe()
        publisher.publish(tensors_of(model) | {"stray": torch.ones(2)})
        wait_for(lambda: health() == 503, "the outage", 600)
        assert complete().status_code == 503
        serve(model, "reloaded for", allow_removal=True)
        assert probe() == healthy


def test_an_actor_serves_a_trainer_and_replaces_an_engine_that_dies(hub, tmp_path):
    model = make_model("qwen3")
    log = tmp_path / "actor.log"
    line = [command.SPARROW, "actor", "--hub", hub.actor_url, "--engine", "vllm"]
    for name, value in (OPTIONS | IN_PLACE).items():
        line += ["--engine-option", f"{name}={json.dumps(value)}"]

    models = {}
    with (
        sparrowrl.Trainer(hub.trainer_url, model, tokenizer=tiny.make_tokenizer()) as run,
        started(log, *line, SPARROW_PYTHON=sys.executable) as actor,
    ):
        prompts = [list(PROBE.prompt)] * 15
        for step, batch in enumerate(run.batches(prompts, size=3, group=4, max_new_tokens=8)):
            models[step] = copy.deepcopy(model)
            for rollout in (each for group in batch.groups for each in group.rollouts):
                [(version, _, _)] = rollout.spans
                expected = logprobs_by_pytorch(models[version], rollout, 1.0)
                assert (expected - torch.tensor(rollout.logprobs)).abs().max() < 0.3
            if step == 2:
                children = psutil.Process(actor.pid).children(recursive=True)
                [core] = [
                    each for each in children if "EngineCore" in each.name() + each.cmdline()[0]
                ]
                core.kill()
            nudge(*model.parameters())
            run.publish()
    assert len(models) == 5
    assert "was patched to version 1 " in log.read_text()
    assert log.read_text().count("vLLM reloaded for version") == 2
