"""A real Trainer and actor go on through the loss of their hub."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparrowrl
from clocks import ClockEngine, prompts
from cluster import free_port, wait_for
from command import ROOT
from s3_proxy import error


def start_trainer(lab, hub, ranks):
    line = [sys.executable]
    if ranks > 1:
        line += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        line += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    line += [ROOT / "tests/helpers/takeover_trainer.py", hub.trainer_url, lab.folder]
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    trainer = lab.enter_context(subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True))
    lab.callback(trainer.terminate)
    return trainer


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_prompt_is_trained_on_once_even_if_the_bucket_was_behind(lab, ranks):
    hub, stop = lab.hub(), threading.Event()
    pool = lab.enter_context(ThreadPoolExecutor(1))
    lab.callback(stop.set)
    url = (hub.folder / "actor.url").read_text().strip()
    actor = pool.submit(sparrowrl.run_actor, url, engine=ClockEngine, stop=stop)
    trainer = start_trainer(lab, hub, ranks)

    def lose_hub_and_versions():
        hub.kill()
        lab.front.heal()
        lab.replace(hub)

    acts = {
        1: lambda: lab.front.spoil(lambda r: r.method == "PUT", error(503, "SlowDown")),
        3: lose_hub_and_versions,
        6: lambda: lab.replace(hub),
    }
    for step, act in acts.items():
        wait_for(lambda at=step: len(list(lab.folder.glob(f"at-{at}-*"))) == ranks, f"step {step}")
        act()
        (lab.folder / f"after-{step}").touch()
    log = trainer.communicate(timeout=60)[1]
    assert trainer.returncode == 0, log
    assert "the hub has lost the versions after 2: publishing the model again" in log
    assert "again: several versions" not in log
    numbers = [0, 1, 2, 3, 2000, 2001, 2002, 2003, 4000]
    expected = [[prompt, numbers[i // 2], i // 2] for i, prompt in enumerate(prompts(18))]
    for rank in range(ranks):
        assert json.loads((lab.folder / f"seen-{rank}.json").read_text()) == expected
    stop.set()
    actor.result()
