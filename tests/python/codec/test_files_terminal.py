"""The file commands at a terminal: usage, progress and Ctrl-C."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess

import pytest

import delta_writer as writer
from checkpoints import save, save_raw, small_models
from command import SPARROW, failure, run
from reference_decoder import Tensor

PROGRESS = re.compile(rb"\r\x1b\[K *\d+%  [\d.]+ \w*B of [\d.]+ \w*B")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "usage: sparrow COMMAND"),
        ("patch a b", 'no command "patch"'),
        ("diff a -o c", "usage: sparrow diff"),
        ("diff a b c -o d", "usage: sparrow diff"),
        ("diff a b", "needs -o"),
        ("diff a b -o", "needs a value"),
        ("diff a b -o c -o d", "twice"),
        ("diff a b -o c --encoding zip", "adaptive, varint or dense"),
        ("apply a -o c", "usage: sparrow apply"),
        ("apply a b -o c --encoding dense", "no flag --encoding"),
        ("digest", "usage: sparrow digest"),
        *((f"digest a --threads={n}", "from 1 to 256") for n in ["0", "-1", "257", "2x", ""]),
        ("inspect a --json=yes", "takes no value"),
    ],
)
def test_wrong_usage_exits_with_2(tmp_path, line, cause):
    assert cause in failure(*line.split(), status=2, cwd=tmp_path)


@pytest.mark.parametrize("name", ["diff", "apply", "digest", "inspect"])
def test_help_goes_to_stdout(name):
    assert name in run("--help").stdout
    assert f"example:\n  sparrow {name} " in run(name, "--help").stdout


def test_digest_prints_nothing_but_the_digest(tmp_path):
    save(tmp_path / "-model", small_models()[0])
    done = run("digest", "--", "-model", cwd=tmp_path)
    assert re.fullmatch("[0-9a-f]{32}\n", done.stdout) and done.stderr == ""


def test_a_result_that_cannot_be_printed_is_a_failure(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    line = [SPARROW, "digest", save(tmp_path / "model", small_models()[0])]
    done = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, text=True, timeout=60)
    os.close(writing)
    assert done.returncode == 1 and "standard output" in done.stderr


@pytest.fixture
def endless(tmp_path):
    """A terabyte of zeros that takes no disk, and a delta that needs its digest."""
    size = 2**40
    header = {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    path = save_raw(tmp_path / "endless", header)
    os.truncate(path, path.stat().st_size + size)
    save(tmp_path / "small", small_models()[0])
    records = writer.header({"w": Tensor("U8", (0,), b"")}, bytes(16)) + writer.record(3, bytes(16))
    (tmp_path / "delta").write_bytes(writer.PREAMBLE + records)
    yield tmp_path
    path.unlink()


def read_until(terminal, pattern):
    shown = b""
    while not pattern.search(shown):
        assert select.select([terminal], [], [], 60)[0], shown
        shown += os.read(terminal, 4096)
    return shown


@contextlib.contextmanager
def at_terminal(line, folder):
    ours, theirs = pty.openpty()
    command = [SPARROW, *line.split(), "--threads=1"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=theirs) as process:
        try:
            yield process, ours
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("line", "stop", "writing"),
    [
        ("digest endless", signal.SIGINT, False),
        ("apply endless delta -o out", signal.SIGINT, False),
        ("diff small endless -o out", signal.SIGINT, True),
        ("diff small endless -o out", signal.SIGTERM, True),
    ],
)
def test_long_work_shows_progress_and_stops_cleanly(endless, line, stop, writing):
    before = set(endless.iterdir())
    with at_terminal(line, endless) as (process, terminal):
        read_until(terminal, PROGRESS)
        assert (set(endless.iterdir()) != before) == writing
        process.send_signal(stop)
        read_until(terminal, re.compile(rb"\r\x1b\[Ksparrow: interrupted\r\n"))
        assert process.wait(60) == -stop and process.stdout.read() == b""
    assert set(endless.iterdir()) == before
