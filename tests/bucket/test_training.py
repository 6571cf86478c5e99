"""A real Trainer and actor go on through the loss of their hub."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from bucket_lab import wait_for_bucket

import sparrowrl
import tiny
from clocks import ClockEngine, make_clock, prompts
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


def test_a_version_that_is_lost_before_the_trainer_has_heard_of_it_is_published_again(lab):
    hub, clock, stop = lab.hub(), make_clock(), threading.Event()
    pool = lab.enter_context(ThreadPoolExecutor(1))
    lab.callback(stop.set)
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, timeout=60) as run:
        run.wait()
        lab.front.spoil(lambda r: r.method == "PUT", error(503, "SlowDown"))
        clock.publish(run)
        hub.wait_for_log("version 1: ")
        hub.status()  # By its answer, the trainer's has left too.
        hub.kill()
        lab.front.heal()
        lab.replace(hub)
        pool.submit(sparrowrl.run_actor, hub.actor_url, engine=ClockEngine, stop=stop)
        [[group]] = run.batches(["p"], size=1, group=1, max_lag=0)
    assert (group.version, group.rollouts[0].completion_tokens) == (2000, (1,))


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


PAUSING_REWARD = """
import pathlib, time
def score(group, rollout):
    pathlib.Path(f"at-{group.index}").touch()
    for _ in range(1200):
        if not pathlib.Path(f"hold-{group.index}").exists():
            break
        time.sleep(0.05)
    return rollout.completion_tokens[0]
"""


@pytest.mark.slow
def test_the_training_log_gives_no_version_for_a_step_that_was_lost(lab, monkeypatch):
    hub, stop, folder = lab.hub(), threading.Event(), lab.folder
    pool = lab.enter_context(ThreadPoolExecutor(1))
    lab.callback(stop.set)
    pool.submit(sparrowrl.run_actor, hub.actor_url, stop=stop)
    (folder / "rewards.py").write_text(PAUSING_REWARD)
    (folder / "prompts.json").write_text(json.dumps(list("abc")))
    for index in (1, 2):
        (folder / f"hold-{index}").touch()
    flags = f"""train --model {tiny.make_folder(folder / "model")} --prompts prompts.json --raw
        --reward rewards:score --batch-size 1 --group 4 --max-new-tokens 2 --max-lag 0 --lr 1e-2
        --dir train --hub {hub.trainer_url}""".split()
    monkeypatch.chdir(folder)
    trainer = lab.start("trainer", *flags)
    wait_for((folder / "at-1").exists, "the second batch")
    lab.front.spoil(lambda r: r.method == "PUT", error(503, "SlowDown"))
    (folder / "hold-1").unlink()
    wait_for((folder / "at-2").exists, "the third batch")
    wait_for_bucket(hub, state="failing")  # Only then is the version acknowledged.
    hub.kill()
    lab.front.heal()
    lab.replace(hub)
    wait_for(lambda: hub.status()["publisher"], "the trainer to return")
    (folder / "hold-2").unlink()
    assert trainer.wait() == 0, trainer.log
    lines = [json.loads(line) for line in (folder / "train/log.jsonl").read_text().splitlines()]
    assert [(line["step"], line["version"]) for line in lines] == [(1, 1), (2, None), (3, 2000)]
    assert lines[2]["digest"] == hub.status()["version"]["digest"]
    assert "sparrow export 2000 " in trainer.log


# Steps 2 to 4 wait for the test before they learn, once their version and next batch are there.
PAUSING_STEPS = """
import itertools, pathlib
from cluster import wait_for
from sparrowrl._commands.train import loop
from sparrowrl._trainer.submissions import Submissions
learn, submit, steps, submitted = loop.learn, Submissions.submit, itertools.count(1), []
def note(submissions, *arguments):
    submitted.append(submit(submissions, *arguments))
    return submitted[-1]
def learn_when_told(run, *arguments):
    if (step := next(steps)) in (2, 3):
        run.wait()
        wait_for(lambda: len(run._submissions.arrivals(submitted[-1])) == 2, "the next batch")
    if step in (2, 3, 4):
        pathlib.Path(f"at-{step}").touch()
        wait_for(pathlib.Path(f"after-{step}").exists, "the test")
    return learn(run, *arguments)
loop.learn, Submissions.submit = learn_when_told, note
def score(group, rollout):
    return rollout.completion_tokens[0]
"""


@pytest.mark.slow
def test_training_goes_on_when_a_version_read_behind_it_has_lost_its_parent(lab, monkeypatch):
    hub, stop, folder = lab.hub(), threading.Event(), lab.folder
    pool = lab.enter_context(ThreadPoolExecutor(1))
    lab.callback(stop.set)
    pool.submit(sparrowrl.run_actor, hub.actor_url, stop=stop)
    (folder / "rewards.py").write_text(PAUSING_STEPS)
    (folder / "prompts.json").write_text(json.dumps(list("abcdefghij")))
    flags = f"""train --model {tiny.make_folder(folder / "model")} --prompts prompts.json --raw
        --reward rewards:score --batch-size 2 --group 2 --max-new-tokens 2 --lr 1e-3
        --dir train --hub {hub.trainer_url}""".split()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/helpers"), prepend=os.pathsep)
    trainer = lab.start("trainer", *flags)
    acts = {
        2: lambda: lab.front.spoil(lambda r: r.method == "PUT", error(503, "SlowDown")),
        3: hub.kill,
        4: lambda: (lab.front.heal(), lab.replace(hub)),
    }
    for step, act in acts.items():
        wait_for((folder / f"at-{step}").exists, f"step {step}")
        act()
        (folder / f"after-{step}").touch()
    assert trainer.wait() == 0, trainer.log
    lines = [json.loads(line) for line in (folder / "train/log.jsonl").read_text().splitlines()]
    assert [line["version"] for line in lines] == [1, 2, None, 2000, 2001]
    assert lines[-1]["digest"] == hub.status()["version"]["digest"]
