"""The Python trainer and actor of each release work with the other's, and the old examples run on
today's package."""

import json
import sys

import pytest

import sparrowrl
import tiny
from releases import NEW, OLD

EXAMPLES = OLD.root / "examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_folder(tmp_path_factory.mktemp("qwen3"), max_position_embeddings=256)


def finish(process):
    assert process.process.wait(timeout=600) == 0, process.log
    return process.log


def test_an_old_training_run_is_resumed_by_todays_trainer(lab, model):
    """Each trainer has an actor of the other release, which runs the old example's task."""
    prompts, folder = lab.folder / "prompts.json", lab.folder / "train"
    prompts.write_text(json.dumps([{"prompt": "Guess:", "secret": n} for n in range(8)]))
    flags = f"""--model {model} --prompts {prompts} --dir {folder} --raw --batch-size 2 --group 2
        --max-new-tokens 3 --max-lag 0 --precision fp32""".split()
    hub = NEW.hub(lab)
    for trainer, actor, steps in [(OLD, NEW, 2), (NEW, OLD, 4)]:
        task = "--name", actor.name, "--rollout", f"{EXAMPLES}/two_turns.py:rollout"
        acting = actor.start(lab, actor.name, actor.sparrow, "actor", "--hub", hub.actor_url, *task)
        line = "train", "--hub", hub.trainer_url, "--steps", steps, *flags
        finish(trainer.start(lab, f"train-{steps}", trainer.sparrow, *line))
        acting.stop()
    line = "export", 2, "--dir", folder, "--model", model, "-o", lab.folder / "exported"
    finish(NEW.start(lab, "export", NEW.sparrow, *line))

    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in log] == [1, 2, 3, 4]
    assert [list(line["logprob_gaps"]) for line in log] == [["new"], ["new"], ["old"], ["old"]]
    assert all(gap < 1e-4 for line in log for gap in line["logprob_gaps"].values())
    assert log[1]["digest"] == sparrowrl.digest(lab.folder / "exported")
    assert log[-1]["digest"] == hub.status()["version"]["digest"]


def test_the_old_training_examples_run_on_todays_package_and_the_old_hub(lab, model):
    hub = OLD.hub(lab)
    NEW.start(lab, "actor", sys.executable, EXAMPLES / "actor.py", hub.actor_url)
    line = EXAMPLES / "train.py", hub.trainer_url, model, 2
    assert "version 2: reward" in finish(NEW.start(lab, "train", sys.executable, *line))
    assert hub.status()["accepted"] == 8


def test_the_old_weight_sync_example_runs_on_todays_package(lab):
    hub = NEW.hub(lab)
    line = EXAMPLES / "sync_weights.py", hub.trainer_url, hub.actor_url
    assert finish(NEW.start(lab, "sync", sys.executable, *line)).count("exact: True") == 3


SHORT_GROUPS = """
def rollout(job, sampler):
    return sampler.generate(job)[1:]
"""


def test_an_old_actors_bad_results_are_refused(lab, model, hub_release):
    """The old hub cannot run a refused job again, so there it is dropped, as it was."""
    (lab.folder / "short.py").write_text(SHORT_GROUPS)
    hub = hub_release.hub(lab)
    flags = "--hub", hub.actor_url, "--name", "old", "--rollout", f"{lab.folder}/short.py:rollout"
    OLD.start(lab, "old", OLD.sparrow, "actor", *flags)
    weights, files = (
        tiny.make_model(),
        sparrowrl.side_files(tiny.make_model(), tiny.make_tokenizer()),
    )
    with sparrowrl.Trainer(hub.trainer_url, weights, files=files, timeout=120) as run:
        [batch] = run.batches(["a"], size=1, group=2, max_new_tokens=2)
    assert not batch.groups and "actor 'old' sent 1 rollouts, not 2" in batch.dropped[0].reason
    assert hub.status()["accepted"] == (3 if hub_release is NEW else 1)


def test_single_jobs_run_on_an_old_hub_and_actor(lab):
    hub = OLD.hub(lab)
    weights, tokenizer = tiny.make_model(), tiny.make_tokenizer()
    job = sparrowrl.Job(prompt="a", samples=2, max_new_tokens=2, seed=0)
    with sparrowrl.Trainer(hub.trainer_url, weights, tokenizer=tokenizer, timeout=300) as run:
        first, cancelled, last = (run.generate(job, conversation="c") for _ in range(3))
        assert cancelled.cancel()
        OLD.start(lab, "old", OLD.sparrow, "actor", "--hub", hub.actor_url)
        assert first.result().rollouts == last.result().rollouts


def test_a_trainer_with_a_task_is_told_to_upgrade_an_old_hub(lab):
    with pytest.raises(sparrowrl.SparrowError, match="install"):
        sparrowrl.Trainer(OLD.hub(lab).trainer_url, tiny.make_model(), files={}, task="t")


def test_an_old_actor_fails_a_job_with_an_option_that_it_lacks(lab):
    hub = NEW.hub(lab)
    OLD.start(lab, "old", OLD.sparrow, "actor", "--hub", hub.actor_url)
    weights, tokenizer = tiny.make_model(), tiny.make_tokenizer()
    with sparrowrl.Trainer(hub.trainer_url, weights, tokenizer=tokenizer, timeout=300) as run:
        plain, truncated = (
            next(run.batches(["a"], size=1, group=1, max_new_tokens=2, top_k=k)) for k in (0, 5)
        )
    assert (len(plain), len(truncated)) == (1, 0)
    assert "upgrade Sparrow on the actors" in truncated.dropped[0].reason
