"""The kit of `make gpu-kit`, away from the checkout, with no network and only its own packages."""

import shutil

from places import ROOT, run

KIT = ROOT / "build/gpu-kit"
VENV = ROOT / "build/install/kit-venv"
PYTHON = VENV / "bin/python"
ABSENT = ["sparrowrl", "datasets", "pyarrow", "math_verify", "vllm"]
FIND = "import importlib.util as u, sys; print([n for n in sys.argv[1:] if u.find_spec(n)])"


def files_in(*folders):
    return {path: path.lstat().st_mtime_ns for each in folders for path in each.rglob("*")}


def test_it_is_small_enough_to_carry():
    assert 0 < sum(path.stat().st_size for path in KIT.rglob("*")) < 40e6


def test_every_part_passes_and_nothing_is_left_on_the_host(tmp_path):
    assert run(PYTHON, "-B", "-c", FIND, "torch", *ABSENT).strip() == "['torch']"
    kit = shutil.copytree(KIT, tmp_path / "a kit")
    (scratch := tmp_path / "scratch").mkdir()
    before = files_in(VENV, scratch)
    # -B is for Python's own start, which compiles what its .pth files import. Parts do not get it.
    line = [PYTHON, "-B", kit / "run.py", "--device=cpu", "--seconds=3000", f"--scratch={scratch}"]
    run(ROOT / "tools/loopback-only", *line, cwd=tmp_path, OMP_NUM_THREADS=1)

    report = (tmp_path / "gpu-report/report.md").read_text()
    assert report.count("| passed |") == 1 + len(list(kit.glob("part_*.py")))
    assert report.count("holds the trainer's weights, bit for bit") == 2
    assert files_in(VENV, scratch) == before
