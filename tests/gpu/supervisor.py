"""Runs a program under a time limit, and ends every process that it leaves."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_STACK_SECONDS = 2
_KILL_SECONDS = 10


def take_charge():
    """Makes orphans our children. A process group would miss torchrun's ranks, which leave it."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")
    # The core of a process that holds a model would fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run(line, seconds, output, **options):
    """Returns why it failed, or None."""
    with output.open("ab") as file:
        process = subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        # Python's fault handler then prints where each thread is.
        _end_descendants(signal.SIGABRT, _STACK_SECONDS)
        return f"still running at its limit of {seconds:.0f} s"
    finally:
        _end_descendants(signal.SIGKILL, _KILL_SECONDS)
    if status < 0:
        return f"ended by a signal: {signal.strsignal(-status)}"
    return f"exit status {status}" if status else None


def _end_descendants(how, seconds):
    """A generation at a time: a process's children become ours as it dies."""
    deadline, told = time.monotonic() + seconds, set()
    while (children := set(_children())) and time.monotonic() < deadline:
        for child in children - told:
            os.kill(child, how)
        time.sleep(0.05)
        told = {child for child in children if os.waitpid(child, os.WNOHANG)[0] == 0}


def _children():
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            _state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(path.name)
