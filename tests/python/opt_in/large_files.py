"""Tests that write gigabytes, and so run only in `make test-large`."""

import os
import resource

from checkpoints import save_raw
from command import run_json


def run_within_heap(*arguments):
    """Runs the command with at most 256 MiB of private writable memory."""
    limit = (256 << 20, 256 << 20)
    return run_json(
        *arguments,
        "--threads",
        2,
        timeout=600,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, limit),
    )


def test_changes_at_elements_2_to_the_31_and_32_in_bounded_memory(tmp_path):
    length = 2**32 + 1000
    changes = {2**31 - 1: 1, 2**31: 2, 2**32 - 1: 3, 2**32: 4, length - 1: 5}
    header = {"w": {"dtype": "F8_E4M3", "shape": [length], "data_offsets": [0, length]}}
    base, stepped = save_raw(tmp_path / "base", header), save_raw(tmp_path / "next", header)
    start = base.stat().st_size
    os.truncate(base, start + length)
    with stepped.open("r+b") as file:
        for index, value in changes.items():
            os.pwrite(file.fileno(), bytes([value]), start + index)

    delta, out = tmp_path / "delta", tmp_path / "out"
    stats = run_within_heap("diff", base, stepped, "-o", delta)
    assert (stats["changed"], stats["elements"]) == (len(changes), length)
    try:
        assert run_within_heap("apply", base, delta, "-o", out)["digest"] == stats["digest"]
        start = out.stat().st_size - length
        with out.open("rb") as file:
            # Where a 32-bit offset would have wrapped to, there must still be zeros.
            for index, value in ({index % 2**31: 0 for index in changes} | changes).items():
                assert os.pread(file.fileno(), 1, start + index) == bytes([value])
    finally:
        out.unlink(missing_ok=True)
