"""`sparrow demo`, with all its processes, on a tiny Qwen3."""

import os
import re
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from cluster import wait_for
from command import SPARROW
from sparrowrl._commands.demo.compare import differing_tensors
from sparrowrl._commands.demo.settings import DEFAULT_MODEL, FALLBACK_MODEL

# Makes actor A's engine flip one bit after each patch, where no digest of Sparrow's can see it.
FAULTY_ENGINE = """
import sys
if "sparrowrl._commands.demo.actor" in sys.orig_argv and "A" in sys.orig_argv:
    import torch
    from sparrowrl.engines.transformers import TransformersEngine as Engine
    stage = Engine.stage
    def faulty(self, update):
        if patch := update.patches.get("model.embed_tokens.weight"):
            patch.values.data = patch.values.clone()
            patch.values.view(torch.int16)[:1] ^= 1
        stage(self, update)
    Engine.stage = faulty
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_folder(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def demo(start, out):
    return lambda *arguments, **options: start(SPARROW, "demo", "--out", out, *arguments, **options)


def children(out):
    """The command line of each live process that works in the demo's folder, by its id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if f"{out}/run-".encode() in (line := path.read_bytes()):
                found[int(path.parent.name)] = line.decode().split("\0")
    return found


def await_children(out, count):
    wait_for(lambda: len(children(out)) == count, f"{count} processes")
    return children(out)


def failure(process, out):
    """The demo's one line of complaint."""
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1, errors
    assert children(out) == {}
    [line] = errors.splitlines()
    return line


def test_the_whole_run(demo, model, out):
    mine = out / "run-1" / "model" / "notes.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    process = demo("--model", model, "--steps", 6)
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (0, ""), output
    assert children(out) == {}

    rows = [line for line in output.splitlines() if re.match(r" +\d+ ", line)]
    assert [int(row.split()[0]) for row in rows] == list(range(7))
    assert max(map(len, rows)) < 100
    for step, row in enumerate(rows[1:], start=1):
        _, reward, sampled_on, changed, *_ = row.split()
        assert 0 <= float(reward) <= 1
        assert step - 2 <= int(sampled_on.removeprefix("v")) <= step - 1
        assert 0.2 < float(changed.removesuffix("%")) < 5
        assert re.search(rf"\d\.\d\d s  A v\d  {'B' if step <= 3 else 'C'} v\d$", row)
    assert "kill -9 actor B" in output
    assert re.search(r"actor C joined with [\d.]+ kB from the hub, [\d.]+% of the model", output)
    assert re.findall(r"Actor (.)'s engine holds the trainer's weights", output) == ["A", "C"]

    assert mine.read_text() == "mine"
    assert {path.name for path in (out / "run-2").iterdir()} == {"hub", "logs", "model"}
    trained, report = AutoModelForCausalLM.from_pretrained(
        out / "run-2" / "model", output_loading_info=True
    )
    assert not any(report.values())
    assert not torch.equal(trained.lm_head.weight.float(), tiny.make_model().lm_head.weight)
    assert AutoTokenizer.from_pretrained(out / "run-2" / "model").eos_token == tiny.END


@pytest.mark.long
def test_it_falls_back_and_one_wrong_bit_in_an_engine_fails_it(
    demo, model, out, tmp_path, monkeypatch
):
    # A name is tried as a folder first, and the empty cache lacks the default.
    shutil.copytree(model, tmp_path / FALLBACK_MODEL)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "sitecustomize.py").write_text(FAULTY_ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    process = demo("--steps", 1, cwd=tmp_path)
    assert f"{DEFAULT_MODEL} cannot be had; using {FALLBACK_MODEL}" in process.stdout.read()
    assert failure(process, out) == (
        "sparrow: actor A's engine differs from the trainer in model.embed_tokens.weight"
    )
    assert not (out / "run-1" / "model").exists()


def test_the_comparison_sees_bits_dtypes_shapes_and_names(tmp_path):
    zeros, nan = torch.zeros(4), torch.tensor([float("nan")])
    left = {"nan": nan, "sign": zeros, "dtype": zeros, "shape": zeros, "lost": zeros}
    right = {
        "nan": nan,
        "sign": -zeros,
        "dtype": zeros.int(),
        "shape": zeros.view(2, 2),
        "new": nan,
    }
    for name, tensors in (("left", left), ("right", right)):
        save_file({key: each.clone() for key, each in tensors.items()}, tmp_path / name)
    differing = differing_tensors([tmp_path / "left"], [tmp_path / "right"])
    assert differing == ["dtype", "lost", "new", "shape", "sign"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_it(demo, model, out, number):
    process = demo("--model", model, "--steps", 100_000)
    await_children(out, 4)
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == -number
    if number == signal.SIGKILL:
        await_children(out, 0)
    else:
        assert (errors, children(out)) == ("sparrow: the demo was interrupted\n", {})


@pytest.mark.parametrize(("word", "title"), [("hub", "the hub"), ("A", "actor A")])
def test_a_child_that_dies_is_named(demo, model, out, word, title):
    process = demo("--model", model, "--steps", 100_000)
    [victim] = [pid for pid, line in await_children(out, 4).items() if word in line]
    os.kill(victim, signal.SIGKILL)
    assert failure(process, out) == f"sparrow: {title} was killed by signal 9 (Killed)"


def test_a_model_that_does_not_exist(demo, out):
    assert "cannot load the model no/such" in failure(demo("--model", "no/such"), out)


def test_a_port_in_use(demo, out):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        line = failure(demo("--listen", address), out)
    assert address in line
    assert "in use" in line


def test_an_out_that_is_a_file(demo, out):
    out.write_text("mine")
    assert f"cannot make a folder in {out}" in failure(demo(), out)


def test_without_torch_it_says_what_to_install(start, out):
    process = start(sys.executable, "-S", "-m", "sparrowrl", "demo", "--out", out)
    assert "the demo needs torch, transformers" in failure(process, out)


def test_usage(demo):
    helped, misused = demo("--help"), demo("--steps", 0)
    assert "example:\n  sparrow demo --model" in helped.communicate(timeout=60)[0]
    assert "--steps" in misused.communicate(timeout=60)[1]
    assert (helped.returncode, misused.returncode) == (0, 2)
