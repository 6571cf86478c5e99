"""`sparrow train` with eight actors, of which two are wrong. `make test-slow` runs it."""

import json
import os
import sys

import pytest

import faulty_fleet
import tiny
from cluster import Process, wait_for

STEPS, BATCH = 8, 16
REWARD = """
def score(group, rollout):
    return sum(token < 64 for token in rollout.completion_tokens)
"""


@pytest.mark.parametrize("fault", faulty_fleet.ENGINES)
def test_no_prompt_is_lost_and_the_faulty_are_named_and_not_trained_on(lab, fault):
    model = tiny.make_folder(lab.folder / "model")
    prompts = [{"prompt": f"prompt {number}"} for number in range(STEPS * BATCH)]
    (lab.folder / "prompts.json").write_text(json.dumps(prompts))
    (lab.folder / "rewards.py").write_text(REWARD)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "SPARROW_PYTHON": sys.executable}
    options = {"cwd": lab.folder, "env": environment}
    hub = lab.hub()
    line = faulty_fleet.__file__, hub.actor_url, fault, "t"
    fleet = lab.enter_context(
        Process(lab.folder / "fleet.log", *line, program=sys.executable, **options)
    )
    lab.callback(fleet.stop)
    wait_for(lambda: len(hub.followers()) == 8, "the actors")

    flags = f"""train --hub {hub.trainer_url} --model {model} --prompts prompts.json --dir train
        --raw --reward rewards:score --task t --batch-size {BATCH} --group 4 --max-new-tokens 32
        --max-lag 0 --lr 1e-2 --precision fp32""".split()
    trainer = lab.enter_context(Process(lab.folder / "train.log", *flags, **options))
    assert trainer.process.wait(timeout=900) == 0, trainer.log

    log = [json.loads(line) for line in (lab.folder / "train/log.jsonl").read_text().splitlines()]
    assert [line["groups"] for line in log] == [BATCH] * STEPS
    trained_on = {name for line in log[2:] for name in line["logprob_gaps"]}
    assert trained_on <= set(faulty_fleet.HONEST)
    at_fault = sorted(name for name, each in hub.followers().items() if each["fault"])
    assert at_fault == faulty_fleet.FAULTY
    for name in faulty_fleet.FAULTY:
        assert f"actor {name} " in hub.log and f"actor {name} " in trainer.log
