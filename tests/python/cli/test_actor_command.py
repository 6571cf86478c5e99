"""`sparrow actor`, and the examples that go with it."""

import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

import command
import sparrowrl
import tiny
from cluster import Follow, free_port, wait_for
from command import ROOT, SPARROW
from sparrowrl._commands.train.losses import completion_logprobs

OWN_CODE = """
import json, sparrowrl

class Echo(sparrowrl.Engine):
    def __init__(self, folder, **options):
        self.options = options
    def activate(self, update):
        pass
    def generate(self, job):
        return [sparrowrl.Rollout(prompt_tokens=[1], completion_tokens=[2], logprobs=[-1.0],
                                  text=json.dumps(self.options), finish_reason="stop")]

def plain(folder):
    pass
"""


@pytest.fixture
def actor(start, tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    return lambda *flags: start(SPARROW, "actor", *flags, cwd=tmp_path)


def test_the_two_turn_example_on_nothing_but_the_hubs_url(hub, actor):
    example = f"{ROOT}/examples/two_turns.py:rollout"
    running = actor("--hub", hub.actor_url, "--rollout", example, "--log", "json", "--name", "x")
    model, tokenizer = tiny.make_model(), tiny.make_tokenizer()
    files = sparrowrl.side_files(model, tokenizer)
    rows = [{"prompt": "Guess:", "secret": secret} for secret in (3, 7)]
    with sparrowrl.Trainer(hub.trainer_url, model, files=files, timeout=120) as run:
        for version, [group] in enumerate(
            run.batches(rows, size=1, group=6, max_lag=0, max_new_tokens=12)
        ):
            assert group.actor == "x"
            for each in group.rollouts:
                pairs = zip(each.completion_tokens, each.loss_mask, strict=True)
                hint = tokenizer.decode([token for token, made in pairs if not made])
                assert hint.startswith("\n")
                assert hint.endswith("gain:")
                assert each.loss_mask[0] == each.loss_mask[-1] == 1
                assert each.spans == ((version, 0, len(each.loss_mask)),)
                assert each.reward == (each.fields["guesses"][1] == group.fields["secret"])
            made = torch.tensor([m for each in group.rollouts for m in each.loss_mask]).bool()
            theirs = torch.tensor([p for each in group.rollouts for p in each.logprobs])
            ours = completion_logprobs(model, group.rollouts)
            torch.testing.assert_close(ours[made], theirs[made], rtol=0, atol=1e-4)
            model.model.norm.weight.detach()[:8] *= 2
            run.publish()
    assert version == 1
    running.terminate()
    output, errors = running.communicate(timeout=60)
    assert (running.returncode, output) == (0, "")
    messages = [json.loads(line)["message"] for line in errors.splitlines()]
    assert any(each.startswith("activated version 1") for each in messages)
    assert messages[-1] == "stopped"


def test_an_engine_of_ones_own_gets_its_options_and_ctrl_c_is_clean(hub, run, actor):
    given = ["count=2", "max-length=8", "device=cuda:1", "eager=False", 'more={"a": [true]}', "e="]
    flags = [word for each in given for word in ("--engine-option", each)]
    running = actor("--hub", hub.actor_url, "--engine", "own:Echo", "--region", "north", *flags)
    [group] = next(run.batches(["p"], size=1, group=1))
    assert json.loads(group.rollouts[0].text) == {
        "count": 2,
        "max_length": 8,
        "device": "cuda:1",
        "eager": False,
        "more": {"a": [True]},
        "e": "",
    }
    assert [each["region"] for each in hub.status()["followers"]] == ["north"]
    running.send_signal(signal.SIGINT)
    errors = running.communicate(timeout=60)[1]
    assert running.returncode == 0
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--engine", "tgi"], 1, "an engine is transformers, vllm, sglang or module:factory"),
        (["--engine", "sglang"], 1, "pip install '.[sglang]'"),
        (["--replicas", "0"], 2, "from 1 to 64"),
        (["--health", "here"], 1, "PORT or HOST:PORT"),
        (["--engine", "own:Absent"], 1, "own has no Absent"),
        (["--engine", "own:plain", "--engine-option", "size=1"], 1, "argument 'size'"),
        (["--rollout", "own:plain"], 1, "cannot be called with a job and a sampler"),
        (["--engine-option", "eager"], 2, "KEY=VALUE"),
        (["--engine-option", "more={a: 1}"], 2, "the value of more is not JSON"),
        (["--streams", "0"], 2, "from 1 to 64"),
        (["--timeout", "nan"], 2, "--timeout: must be a number above 0"),
        (["--engine", "own:Echo", "--relay", "127.0.0.1:0"], 1, "needs a region"),
    ],
)
def test_a_mistake_is_told_in_one_line_before_any_download(hub, actor, flags, status, words):
    running = actor("--hub", hub.actor_url, *flags)
    [line] = running.communicate(timeout=60)[1].splitlines()
    assert words in line
    assert running.returncode == status


PAUSE, UPDATE, CONTINUE = "/pause_generation", "/update_weights_from_disk", "/continue_generation"


class SglangStandIn(BaseHTTPRequestHandler):
    """Answers as SGLang 1.0.1 does, and fails to load version 1."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != "Bearer key":
            self.send_error(401)
            return
        self.server.routes.append(self.path)
        if self.path in (PAUSE, CONTINUE):
            self.send_response(200)
            self.end_headers()
            return
        digest = command.digest(Path(body.pop("model_path")))
        self.server.requests.append((self.path, self.headers["Authorization"], digest, body))
        success = body["weight_version"] != "1"
        self.send_response(200 if success else 400)
        self.end_headers()
        self.wfile.write(json.dumps({"success": success, "message": "no room"}).encode())

    def log_message(self, *_):
        pass


def test_the_sglang_recipe_against_a_stand_in(hub, tmp_path):
    port = free_port()
    script = f"'{sys.executable}' '{ROOT}/examples/sglang_update.py' http://127.0.0.1:{port}"
    folders = [tiny.make_folder(tmp_path / f'a "{seed}"', seed=seed) for seed in range(3)]
    environment = os.environ | {"SGLANG_ADMIN_API_KEY": "key", "SGLANG_API_KEY": "for requests"}
    hub.publish(folders[0])
    with Follow(
        tmp_path / 'the "model"', hub.actor_url, "--exec", script, env=environment
    ) as follow:
        # The server comes up only after the first version has.
        follow.wait_for_version(0)
        with HTTPServer(("127.0.0.1", port), SglangStandIn) as server:
            server.requests, server.routes = [], []
            threading.Thread(target=server.serve_forever, daemon=True).start()
            for count, folder in enumerate(folders[1:], 1):
                wait_for(lambda count=count: len(server.requests) == count, "an update")
                hub.publish(folder)
            wait_for(lambda: server.routes.count(CONTINUE) == 2, "the last update")
            server.shutdown()
        assert follow.log.count("SGLang refused") == 1
        assert 'refused version 1: 400 {"success": false, "message": "no room"}' in follow.log
    # It is left paused from the refusal until the next version.
    assert server.routes == [PAUSE, UPDATE, CONTINUE, PAUSE, UPDATE, PAUSE, UPDATE, CONTINUE]
    assert server.requests == [
        (
            "/update_weights_from_disk",
            "Bearer key",
            command.digest(folder),
            {"weight_version": str(version), "flush_cache": True},
        )
        for version, folder in enumerate(folders)
    ]


@pytest.mark.parametrize(
    ("key", "requests", "complaint"), [("key", 1, ""), ("other", 0, "$SGLANG_ADMIN_API_KEY")]
)
def test_the_sglang_hook_with_a_plain_key(start, tmp_path, key, requests, complaint):
    version = {"SPARROW_MODEL": str(tiny.make_folder(tmp_path)), "SPARROW_VERSION": "0"}
    with HTTPServer(("127.0.0.1", 0), SglangStandIn) as server:
        server.requests, server.routes = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        line = ROOT / "examples/sglang_update.py", f"http://127.0.0.1:{server.server_port}"
        hook = start(sys.executable, *line, env=version | {"SGLANG_API_KEY": key})
        errors = hook.communicate(timeout=60)[1]
        server.shutdown()
    assert (hook.returncode, len(server.requests)) == (1 if complaint else 0, requests)
    assert complaint in errors
