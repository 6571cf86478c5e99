"""`sparrow demo` in a new virtual environment, installed from git and from the wheel."""

import shutil
import sys

import pytest

from places import HERE, ROOT, run

# The pip of Debian 12 refuses a git URL with no host.
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost")
MAKE_MODEL = "import sys; sys.path.append(sys.argv[1]); import tiny; tiny.make_folder(sys.argv[2])"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Has PyTorch's CPU build, where pip would otherwise take gigabytes of CUDA."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run(ROOT / "tools/install-torch", folder / "bin/python", PIP_COMPILE=0)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_the_demo_runs(source, venv, request, tmp_path):
    python = venv / "bin/python"
    url = GIT_URL if source == "git" else request.getfixturevalue("wheel").as_uri()
    run(python, "-m", "pip", "uninstall", "--yes", "sparrowrl")
    run(python, "-m", "pip", "install", "--no-compile", f"sparrowrl[train] @ {url}")

    # Python's own OpenSSL is loaded first, and PyTorch's libraries.
    trip = run(python, HERE / "round_trip.py", "ssl", "sqlite3", "torch", cwd=tmp_path)
    assert "version 1 arrived" in trip

    run(python, "-c", MAKE_MODEL, ROOT / "tests/helpers", tmp_path / "tiny")
    demo = [venv / "bin/sparrow", "demo", "--model", "tiny", "--steps", 2]
    output = run(*demo, cwd=tmp_path, HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)
    assert output.count("holds the trainer's weights, bit for bit") == 2
