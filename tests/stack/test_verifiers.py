"""examples/verifiers_train.py with the real verifiers, a hub and an actor."""

import os
import re
import subprocess
import sys
from pathlib import Path

from cluster import Hub, Process
from command import ROOT


def test_the_example_trains_on_exact_tokens_of_each_new_version(tmp_path, monkeypatch):
    interfaces = Path("/proc/net/dev").read_text().count(":")
    assert interfaces == 1, "run this under tools/loopback-only"
    monkeypatch.setenv("SPARROW_PYTHON", sys.executable)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = ROOT / "build/smollm2"
    with (
        Hub(tmp_path / "hub") as hub,
        Process(tmp_path / "actor.log", "actor", "--hub", hub.actor_url),
    ):
        line = sys.executable, ROOT / "examples/verifiers_train.py", hub.trainer_url, model, "3"
        options = {"env": os.environ | {"HOME": str(tmp_path)}, "timeout": 900, "text": True}
        printed = subprocess.run(line, stdout=subprocess.PIPE, check=True, **options).stdout
    print(printed)
    assert float(re.search(r"version 3: ([\d.]+)% changed", hub.log)[1]) > 0
    steps = re.findall(r"version (\d): reward ([\d.]+), gap ([\d.]+)", printed)
    assert [version for version, _, _ in steps] == ["1", "2", "3"]
    assert any(0 < float(reward) < 1 for _, reward, _ in steps)
    assert all(float(gap) < 0.001 for _, _, gap in steps)
