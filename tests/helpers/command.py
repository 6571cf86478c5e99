"""Runs the real `sparrow` command."""

import ctypes
import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SPARROW = Path(os.environ.get("SPARROW_BINARY", ROOT / "build" / "sparrow"))


def run(*arguments, status=0, timeout=120, program=SPARROW, **options):
    """Runs the command, and checks its exit status. `options` go to subprocess.run()."""
    line = [program, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, f"{line} exited with {done.returncode}:\n{done.stderr}"
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def failure(*arguments, status=1, **options):
    """Runs a command that must fail with no result, and returns its message."""
    done = run(*arguments, status=status, **options)
    assert done.stdout == ""
    return done.stderr


def digest(checkpoint):
    return run("digest", checkpoint).stdout.strip()


def write_anchor(source, out):
    """The command has no way to ask for one, but the library has."""
    library = ctypes.CDLL(str(SPARROW.with_name("libsparrow.so")))
    assert library.spw_diff(None, bytes(source), bytes(out), None, None, None) == 0
