#!/usr/bin/env python3
"""Tests and times Sparrow's CUDA paths with the Python that runs this, and writes a report.

It installs nothing and uses no network. It exits 1 if any part fails.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import supervisor
from parts import SHARES
from report import Report

KIT = Path(__file__).resolve().parent
# Generous, since no part runs if the look at the host fails, and it loads PyTorch from a cold disk.
HOST_SHARE = 8
# -s, since what pytest captures is lost if the part is killed.
PYTEST = f"-m pytest -vs --tb=short -c {os.devnull} -p no:cacheprovider".split()


def parse():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, default="gpu-report", help="the report's folder (%(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="(%(default)s)")
    add("--size", choices=["full", "tiny"], help="of the models (full on a GPU, else tiny)")
    add("--parts", nargs="+", choices=SHARES, default=list(SHARES), help="(all)")
    add("--seconds", type=int, default=510, help="for the whole run (%(default)s)")
    scratch = os.environ.get("TMPDIR") or "/var/tmp"
    add("--scratch", type=Path, default=scratch, help="a folder to work in (%(default)s)")
    add("--checkout", type=Path, help="a built checkout to test, in place of the kit's wheel")
    flags = parser.parse_args()
    if flags.seconds < 1:
        parser.error("--seconds must be at least 1")
    flags.size = flags.size or ("full" if flags.device == "cuda" else "tiny")
    return flags


def unpack_wheels(folder):
    """Returns the variables that lead to them."""
    if len(list(KIT.glob("sparrowrl-*.whl"))) != 1:
        sys.exit(f"{KIT} must hold one wheel of Sparrow: run `make gpu-kit`, or give --checkout")
    for wheel in KIT.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    [command] = folder.glob("*.data/scripts/sparrow")
    command.chmod(0o755)
    return {
        "SPARROW_BINARY": str(command),
        "PYTHONPATH": search_path(folder),
        # In a read-only Python with no bytecode, every process would compile PyTorch anew.
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }


def use_checkout(root):
    imports = search_path(root / "python", root / "tests/helpers")
    return {"SPARROW_BINARY": str(root / "build/sparrow"), "PYTHONPATH": imports}


def search_path(*folders):
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.pathsep.join(map(str, [KIT, *folders, *inherited]))


def make_environment(flags, work):
    variables = {
        "KIT_DEVICE": flags.device,
        "KIT_SIZE": flags.size,
        "SPARROW_PYTHON": sys.executable,
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if flags.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if flags.checkout:
        return os.environ | variables | use_checkout(flags.checkout.resolve())
    return os.environ | variables | unpack_wheels(work / "site")


def arguments_of(name, folder):
    if name == "host":
        return [KIT / "host.py"]
    places = [f"--rootdir={KIT}", f"--confcutdir={KIT}", f"--basetemp={folder / 'tests'}"]
    return [*PYTEST, *places, KIT / f"part_{name}.py"]


def run_part(name, seconds, work, environment, report):
    """Returns whether it passed. The next part needs its disk space, so only its logs are kept."""
    (folder := work / name).mkdir()
    output, notes = report.begin(name, seconds)
    began = time.monotonic()
    try:
        failure = supervisor.run(
            [sys.executable, *arguments_of(name, folder)],
            seconds,
            output,
            cwd=folder,
            env=environment | {"TMPDIR": str(folder), "KIT_NOTES": str(notes)},
        )
    finally:
        report.keep_logs(name, folder)
    report.end(name, failure, time.monotonic() - began)
    shutil.rmtree(folder, ignore_errors=True)
    return failure is None


def run_parts(flags, work):
    deadline = time.monotonic() + flags.seconds
    environment = make_environment(flags, work)
    left = {"host": HOST_SHARE} | {name: SHARES[name] for name in SHARES if name in flags.parts}
    report = Report(flags.out.resolve(), list(left), device=flags.device, size=flags.size)
    for name, share in list(left.items()):
        seconds = max(deadline - time.monotonic(), 0) * share / sum(left.values())
        del left[name]
        if not run_part(name, seconds, work, environment, report) and name == "host":
            break
    print(f"\n{report.text()}\nThis report is {report.path}")
    return 0 if report.all_passed() else 1


def main():
    flags = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        supervisor.take_charge()
        with tempfile.TemporaryDirectory(prefix="sparrow-kit-", dir=flags.scratch) as work:
            return run_parts(flags, Path(work).resolve())
    except OSError as error:
        sys.exit(f"The kit cannot run: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Stopped. What had ended is reported in {flags.out}")


if __name__ == "__main__":
    sys.exit(main())
