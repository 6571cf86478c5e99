import os
import signal
import subprocess
import sys

import pytest

import sparrowrl
from clocks import add_actor, clock, run  # noqa: F401
from cluster import Hub
from command import ROOT
from sync_lab import lab, large, small, small_disk  # noqa: F401

# A shell ignores SIGINT for what it starts with &, and children inherit that. With a handler here,
# they start with the default again, so the tests of Ctrl-C pass however pytest was started.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    """Or a test's random weights would depend on the tests that ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def publisher(hub):
    with sparrowrl.Publisher(hub.trainer_url, timeout=60) as opened:
        yield opened


@pytest.fixture
def start(monkeypatch):
    """Starts a program that sees this checkout's package, and kills it when the test ends."""
    for folder in (ROOT / "tests" / "helpers", ROOT / "python"):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("SPARROW_PYTHON", sys.executable)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Several PyTorch processes that each want every core slow one another down.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    started = []

    def start(*line, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(list(map(str, line)), text=True, **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def python(start):
    """The same for a Python script, given as text."""
    return lambda script, *arguments: start(sys.executable, "-c", script, *arguments)
