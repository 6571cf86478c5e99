"""Room for checkpoints, on a real small file system in a mount namespace of its own."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from cluster import free_port
from command import SPARROW
from sparrowrl import FileError
from sparrowrl._commands.train import checkpoints
from sparrowrl._commands.train.policy import Policy
from sparrowrl._commands.train.room import require_room

UNSHARE = ["unshare", "--map-root-user", "--mount"]
# The steps of the checkpoints that are there, --steps, --save-every and --keep-checkpoints; then
# by how many checkpoints the folder grows at most.
RUNS = [
    ([], 5, 20, 2, 1),
    ([], 20, 20, 2, 1),
    ([], 21, 20, 2, 2),
    ([], 100, 20, 2, 3),
    ([], 100, 20, 1, 2),
    ([], 60, 20, 9, 3),
    ([20], 100, 20, 2, 2),
    ([19], 21, 20, 2, 2),
    ([20], 40, 20, 2, 1),
    ([20, 40], 100, 20, 2, 1),
    ([20, 40, 60], 100, 20, 1, 1),
    ([20, 40], 40, 20, 2, 0),
]


@pytest.fixture
def on_tmpfs(start, tmp_path):
    """Runs a command that sees a small file system at `disk`, and gives its status and errors."""
    tiny.make_folder(tmp_path / "model")
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=2m tmpfs disk"
    if subprocess.run([*UNSHARE, "sh", "-c", mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("mounting is not allowed")

    def run(*line):
        process = start(*UNSHARE, "sh", "-c", f'{mount} && exec "$@"', "-", *line, cwd=tmp_path)
        errors = process.communicate(timeout=600)[1]
        return process.returncode, errors

    return run


def test_exactly_the_runs_that_would_fail_are_refused(on_tmpfs):
    status, errors = on_tmpfs(sys.executable, __file__)
    assert status == 0, errors


def leave_free(count):
    size = shutil.disk_usage("disk").used + int(count)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"remount,size={size}", "tmpfs", "disk"], check=True
    )


def succeeds(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except FileError:
        return False
    return True


def compare_with_real_saves():
    policy, run = Policy("model", learning_rate=1e-3, device="cpu"), Path("disk/run")
    size = 12 * policy.model.num_parameters() + sum(map(len, policy.files.values()))

    def save(steps, keep):
        for step in steps:
            checkpoints.save(run, policy, checkpoints.Progress(step, "", {}), keep=keep)

    for there, last, every, keep, growth in RUNS:
        for fits, interrupted in ((True, False), (True, True), (False, False)):
            if not growth and (interrupted or not fits):
                continue
            run.mkdir()
            leave_free(5 * size)
            save(there, keep=9)
            leave_free((growth + (0.15 if fits else -0.01)) * size)
            if interrupted:
                (run / checkpoints.UNFINISHED).mkdir()
                (run / checkpoints.UNFINISHED / "masters-0.safetensors").write_bytes(bytes(size))
            done = max(there, default=0)
            plan = {"done": done, "last": last, "save_every": every, "keep": keep}
            due = [step for step in range(done + 1, last + 1) if step == last or step % every == 0]
            assert succeeds(require_room, run, policy, **plan) == fits, plan
            assert succeeds(save, due, keep) == fits, plan
            shutil.rmtree(run)


def test_every_rank_says_so_before_anything_is_published(on_tmpfs, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "prompts.json").write_text(json.dumps(["a", "b"]))
    flags = f"""--model model --prompts prompts.json --dir disk/run --hub {hub.trainer_url}
        --steps 100 --timeout 120"""
    # Not torchrun, which would end the second rank before it had spoken.
    ranks = f"""export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}
        for rank in 0 1; do (RANK=$rank LOCAL_RANK=$rank "$@"; echo "status $?" >&2) & done; wait"""
    _, errors = on_tmpfs("sh", "-c", ranks, "-", SPARROW, "train", *flags.split())
    size = int(re.search(r"at ([\d,]+) bytes each", errors)[1].replace(",", ""))
    # The rest is the config and the tokenizer.
    assert 0 < size - 12 * tiny.make_model().num_parameters() < 10_000
    message = (
        f"need another {3 * size:,} bytes, at {size:,} bytes each, but {2**21:,} bytes are free: "
        f"give a --dir with more room, or --keep-checkpoints 1, which needs {2 * size:,} bytes, "
        "or --save-every 100"
    )
    assert errors.count(message) == errors.count("status 1") == 2, errors
    assert hub.status()["version"] is None


if __name__ == "__main__":
    compare_with_real_saves()
