"""The GPU kit's script on the CPU: its real parts, parts that go wrong, and its checks."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from cluster import wait_for
from command import ROOT

KIT = ROOT / "tests/gpu"
# Each leaves a process outside its group, as torchrun does.
PART = """
import os, pathlib, signal, subprocess, time
from report import note
def test_it(tmp_path):
    left = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (tmp_path / "helper.log").write_text("the helper's last words")
    note(f"process {os.getpid()}, process {left.pid}")
"""
ENDINGS = {
    "fails": "assert 2 + 2 == 5",
    "crashes": "os.kill(os.getpid(), signal.SIGSEGV)",
    "hangs": "time.sleep(600)",
    "passes": "pass",
}


@pytest.fixture
def start_kit(start, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    started = []

    def start_kit(kit, *flags):
        places = ["--checkout", ROOT, "--out", tmp_path / "out", "--scratch", scratch]
        started.append(start(sys.executable, kit / "run.py", *places, *flags))
        return started[-1]

    yield start_kit
    for process in started:
        process.terminate()
        process.wait(60)
    assert not list(scratch.iterdir())


def finish(process, tmp_path, *, status):
    """Returns the report, and each part's outcome."""
    output = "".join(process.communicate(timeout=3100))
    assert process.returncode == status, output
    report = (tmp_path / "out/report.md").read_text()
    return report, dict(re.findall(r"^\| (\w+) \| (.*) \| \d* \|$", report.split("##")[0], re.M))


def kit_of(tmp_path, **shares):
    kit = shutil.copytree(KIT, tmp_path / "kit")
    (kit / "parts.py").write_text(f"SHARES = {shares}")
    for name in shares:
        (kit / f"part_{name}.py").write_text(f"{PART}    {ENDINGS[name]}\n")
    return kit


def still_running(text, *, of):
    processes = re.findall(r"process (\d+)", text)
    assert len(processes) == of
    return [each for each in processes if Path("/proc", each).exists()]


@pytest.mark.long
def test_every_part_passes_at_a_tiny_size(start_kit, tmp_path):
    report, outcomes = finish(start_kit(KIT, "--device=cpu", "--seconds=3000"), tmp_path, status=0)
    parts = [path.stem.removeprefix("part_") for path in KIT.glob("part_*.py")]
    assert outcomes == dict.fromkeys(["host", *parts], "passed")
    assert report.count("holds the trainer's weights, bit for bit") == 3
    for row in ("Compare and nonzero", "publish()", "Full reload from RAM", "Writing the patch"):
        assert f"| {row} | " in report
    assert "| `publish(behind=optimizer)` | " in report
    assert f"| torch | {torch.__version__.partition('+')[0]}" in report


def test_a_part_that_goes_wrong_hides_no_other_and_leaves_no_process(start_kit, tmp_path):
    kit = kit_of(tmp_path, fails=100, crashes=100, hangs=2, passes=100)
    report, outcomes = finish(start_kit(kit, "--device=cpu", "--seconds=500"), tmp_path, status=1)
    assert re.sub(r"\d+ s", "N s", outcomes.pop("hangs")) == (
        "FAILED: still running at its limit of N s"
    )
    assert outcomes == {
        "host": "passed",
        "fails": "FAILED: exit status 1",
        "crashes": "FAILED: ended by a signal: Segmentation fault",
        "passes": "passed",
    }
    assert "assert (2 + 2) == 5" in report
    assert re.search(r'part_hangs.py", line \d+ in test_it', report)
    assert report.count("the helper's last words") == 3
    assert not still_running(report, of=8)


def test_a_kit_that_is_stopped_has_reported_what_ended(start_kit, tmp_path):
    process = start_kit(kit_of(tmp_path, passes=1, hangs=1, fails=1), "--device=cpu")
    notes = tmp_path / "out/hangs.notes"
    noted = wait_for(lambda: notes.exists() and notes.read_text(), "the part that hangs")
    process.terminate()
    report, outcomes = finish(process, tmp_path, status=1)
    assert (outcomes["passes"], outcomes["fails"]) == ("passed", "not run")
    assert outcomes["hangs"].startswith("begun")
    assert not still_running(report + noted, of=4)


def test_it_does_not_take_the_cpu_unasked(start_kit, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report, outcomes = finish(start_kit(KIT, "--parts", "job"), tmp_path, status=1)
    assert outcomes == {"host": "FAILED: exit status 1", "job": "not run"}
    assert "finds no GPU that it can use" in report


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(KIT)
    return importlib.import_module("checks")


@pytest.fixture
def shapes(checks):
    return importlib.import_module("shapes")


def test_one_wrong_bit_or_a_missing_tensor_fails(checks, tmp_path):
    masters = {"a": torch.randn(6), "b": torch.zeros(4)}
    save_file(masters, tmp_path / "masters")
    right = {name: each.bfloat16().view(2, -1) for name, each in masters.items()}

    def check(engine):
        save_file(engine, tmp_path / "engine")
        checks.require_same_bits(tmp_path / "masters", tmp_path / "engine")

    check(right)
    with pytest.raises(AssertionError, match=r"1 of 2 tensors differ: \['b'\]"):
        check(right | {"b": -right["b"]})
    with pytest.raises(AssertionError, match="other tensors"):
        check({"a": right["a"]})


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"logprob_gaps": {"A": 0.2}}, "logprob gap"),
        ({"logprob_gaps": {"A": float("nan")}}, "logprob gap"),
        ({"gradient_norm": 0.0}, "no gradient"),
        ({"share_changed": 0.0}, "changed no weight"),
        ({"dropped": 1}, "dropped"),
        ({"step": 3}, "missing"),
    ],
)
def test_an_unsound_step_fails(checks, fault, complaint):
    sound = {"logprob_gaps": {"A": 0.01}, "gradient_norm": 1.0, "share_changed": 0.01, "dropped": 0}
    log = [sound | {"step": step} for step in (1, 2)]
    checks.require_sound_steps(log, 2)
    with pytest.raises(AssertionError, match=complaint):
        checks.require_sound_steps([log[0], log[1] | fault], 2)


def test_random_models_differ_by_more_than_the_gap_allowed(checks, shapes):
    tokens = torch.arange(64)[None]
    with torch.random.fork_rng(devices=[]):
        models = [shapes.make_model("tiny", "cpu", torch.float32, seed=seed) for seed in (0, 1)]
    one, other = (model(tokens).logits.log_softmax(-1) for model in models)
    assert (one.exp() * (one - other).abs()).sum(-1).mean() > 3 * checks.MAX_LOGPROB_GAP


@pytest.mark.parametrize(
    ("shape", "parameters"), [("Qwen3-1.7B", 1_720_574_976), ("Qwen3-8B", 8_190_735_360)]
)
def test_the_full_shapes_are_those_of_the_real_models(shapes, shape, parameters):
    with torch.random.fork_rng(devices=[]):
        assert shapes.make_model(shape, "meta", torch.bfloat16).num_parameters() == parameters
