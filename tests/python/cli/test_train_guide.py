"""The commands of docs/guides/a-whole-task.md, with a tiny model and a shorter run."""

import fcntl
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

import command
import sparrowrl
import tiny
from command import ROOT, SPARROW

GUIDE = (ROOT / "docs/guides/a-whole-task.md").read_text()
# The second rank joins for the resume, so that this also covers LoRA, KL and evaluation on several.
TWO_RANKS = (
    "python3 -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 "
    "-m -- sparrowrl"
)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def on_a_terminal(line, folder):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    with subprocess.Popen(
        ["timeout", "300", "sh", "-c", line], cwd=folder, stderr=theirs
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 0, shown.decode()
    return shown.decode()


@pytest.mark.long
def test_the_guide(start, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "examples/sums", tmp_path / "sums")
    model = tiny.make_folder(tmp_path / "tiny", initializer_range=0.2)
    config = (folder / "train.toml").read_text()
    for key, value in {
        "model": f'"{model}"',
        "steps": 3,
        "eval-every": 2,
        "batch-size": 2,
        "lr": 0.01,
    }.items():
        config, count = re.subn(rf"^{key} = .*", f"{key} = {value}", config, flags=re.M)
        assert count == 1
    (folder / "train.toml").write_text(config)
    monkeypatch.setenv("PATH", f"{SPARROW.parent}:{Path(sys.executable).parent}", prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shown = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.S)).splitlines():
        if line.endswith(" &"):
            start(*line.split()[:-1], cwd=folder)
            continue
        if "--steps 35" in line:
            line = line.replace("--steps 35", "--steps 4").replace("sparrow", TWO_RANKS, 1)
        shown.append(on_a_terminal(line, folder))
        held_out = (folder / "test.jsonl").read_text().splitlines(keepends=True)
        (folder / "test.jsonl").write_text("".join(held_out[:6]))

    assert re.search(r"2/3 \[\d\d:\d\d<\d\d:\d\d.*reward=", shown[1])
    assert "sparrow export best --dir train" in shown[1]
    assert "the prompts have changed" in shown[-1]
    log, evaluated = (read_lines(folder / "train" / each) for each in ("log.jsonl", "eval.jsonl"))
    assert [line["step"] for line in log] == [1, 2, 3, 4]
    assert [line["learning_rate"] for line in log] == [0.01 / 3, 0.02 / 3, 0.01, 0.01]
    assert max(log[0]["logprob_gaps"].values()) < 1e-4
    assert log[0]["kl"] == 0 < log[-1]["kl"]
    for line in log:
        assert (
            abs(line["reward"] - line["rewards"]["math"] - line["rewards"]["brevity"] / 10) < 1e-9
        )
        assert 0 < line["entropy"] < 5.6
        assert 0 < line["length_penalty"] <= 1
        assert line["mean_length"] == line["tokens"] / 16 <= line["max_length"] <= 20
    assert [(line["step"], line["groups"]) for line in evaluated] == [
        (0, 6),
        (2, 6),
        (3, 6),
        (4, 6),
    ]
    digests = {0: command.digest(model)} | {line["step"]: line["digest"] for line in log}
    assert all(line["digest"] == digests[line["step"]] for line in evaluated)
    best = max(evaluated[1:3], key=lambda line: (line["reward"], line["step"]))
    assert sparrowrl.digest(folder / "model") == best["digest"]
    assert json.loads((folder / "train/checkpoint-000004/state.json").read_text())["updates"] == 8
    samples = read_lines(folder / "train/samples.jsonl")
    assert [len(each["completions"]) for each in samples if not each["held_out"]] == [8] * 4
    assert 'prompts = "fewer.jsonl"' in (folder / "train/options.toml").read_text()
    status = command.run_json("status", "--hub", "@run/actor.url", cwd=folder)
    assert (status["reward"]["step"], status["evaluation"]["step"]) == (4, 4)
