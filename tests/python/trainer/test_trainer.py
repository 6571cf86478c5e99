"""Trainer, through a real hub."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import sparrowrl
import tiny
from clocks import ClockEngine, prompts, true_versions
from cluster import wait_for
from command import ROOT
from sparrowrl._commands.train import losses


@pytest.mark.parametrize(
    ("max_lag", "publishes"),
    [(0, [1]), (1, [1]), (2, [1]), (1, [0, 0, 1]), (0, [0, 0, 1]), (1, [0]), (1, [0, 3])],
)
def test_the_lag_holds_however_often_the_loop_publishes(run, clock, add_actor, max_lag, publishes):
    add_actor(name="a")
    add_actor(name="b")
    digests, seen, newest = {0: run.wait().digest}, [], 0
    batches = run.batches(prompts(20), size=3, group=2, max_lag=max_lag)
    for batch, count in zip(batches, itertools.cycle(publishes)):
        assert min(true_versions(batch)) >= newest - max_lag
        for group in batch:
            assert (group.digest, len(group.rollouts)) == (digests[group.version], 2)
            assert group.actor in ("a", "b")
            assert group.rollouts[0].text.startswith(f"{group.prompt} ")
            seen.append((group.index, group.prompt))
        for _ in range(count):
            newest = clock.publish(run)
            digests[newest] = run.wait().digest
    assert seen == list(enumerate(prompts(20)))


def test_the_next_batch_is_generated_during_training(run, clock, add_actor):
    generated = threading.Semaphore(0)

    class Counting(ClockEngine):
        def generate(self, job):
            generated.release()
            return super().generate(job)

    add_actor(Counting)
    batches = run.batches(prompts(6), size=2, group=1, max_lag=1)
    next(batches)
    assert all(generated.acquire(timeout=60) for _ in range(4))
    clock.publish(run)
    assert [true_versions(batch) for batch in batches] == [{0}, {1}]


def test_seeds_belong_to_jobs_and_a_new_trainer_starts_on_its_own_weights(hub, clock, add_actor):
    def seeds(version, seed):
        clock.time[0] = version
        with sparrowrl.Trainer(hub.trainer_url, clock, files={}, seed=seed, timeout=60) as run:
            epochs = [next(run.batches(["same"] * 3, size=3, group=1)) for _ in range(2)]
        assert true_versions(epochs[0]) == {version}
        return [group.rollouts[0].text for group in itertools.chain(*epochs)]

    add_actor(name="a")
    first = seeds(0, seed=5)
    add_actor(name="b")
    assert seeds(1, seed=5) == first
    assert len({*first, *seeds(2, seed=6)}) == 12


def test_dropped_jobs_and_malformed_results_are_reported(run, add_actor, caplog):
    class Faulty(ClockEngine):
        def generate(self, job):
            group = super().generate(job)
            if job.prompt == "p1":
                raise RuntimeError("out of memory")
            if job.prompt == "p2":
                group[0] = replace(group[0], spans=[sparrowrl.Span(0, 0, 1)])
                object.__setattr__(group[0], "logprobs", [float("nan")])
            return group[:1] if job.prompt == "p3" else group

    add_actor(Faulty)
    first, second = run.batches(prompts(6), size=5, group=2)
    assert [group.index for group in (*first, *second)] == [0, 4, 5]
    reasons = {each.prompt: each.reason for each in first.dropped}
    assert "out of memory" in reasons.pop("p1")
    assert "actor 'a' sent malformed rollouts" in reasons.pop("p2")
    assert reasons == {
        "p3": 'given up after 3 attempts, the last of which ended as "failed": '
        "InvalidError: its result has 1 rollouts, not 2 on a"
    }
    assert caplog.text.count("dropped prompt") == 3


def test_it_says_so_while_no_actor_is_there(run, add_actor, caplog):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, run.batches(prompts(1), size=1, group=1))
        wait_for(lambda: "no actor is ready" in caplog.text, "the warning")
        add_actor()
        assert len(waiting.result()[0]) == 1


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 14400), ({"max_attempts": 5, "job_deadline": 7200}, 39600), ({"timeout": 90}, 90)],
)
def test_by_default_a_batch_is_awaited_until_a_job_that_hangs_is_dropped(
    hub, clock, monkeypatch, options, seconds
):
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, **options) as run:
        run.wait()
        hurried = SimpleNamespace(monotonic=itertools.count(step=3600).__next__)
        monkeypatch.setattr("sparrowrl._trainer.submissions.time", hurried)
        with pytest.raises(sparrowrl.WaitTimeoutError, match=f"after {seconds} seconds"):
            next(run.batches(prompts(1), size=1, group=1))


def test_leaving_a_loop_early_releases_its_batches(run, add_actor):
    add_actor()
    # Together they submit more batches than may be open at once.
    for _ in range(3):
        assert next(run.batches(itertools.repeat("p"), size=1, group=1, max_lag=100))


def test_bad_arguments_are_refused(hub, run, clock):
    for given, options in [("text", {}), (["p"], {"size": 0}), (["p"], {"max_lag": -1}), ([7], {})]:
        with pytest.raises(sparrowrl.InvalidError):
            list(run.batches(given, **{"size": 1, "group": 1, **options}))
    with pytest.raises(sparrowrl.InvalidError, match="give its tokenizer"):
        sparrowrl.Trainer(hub.trainer_url, tiny.make_model())
    assert clock.publish(run) == 1


def test_a_real_engine_needs_only_the_hub(hub, add_actor, tmp_path):
    model = type(tiny.make_model()).from_pretrained(tiny.make_folder(tmp_path / "m")).float()
    add_actor(engine=None)
    chat = [{"role": "user", "content": "hi"}]
    with sparrowrl.Trainer(hub.trainer_url, model, timeout=60) as run:
        for batch in run.batches(["1, 2,", chat], size=1, group=4, max_lag=0, max_new_tokens=4):
            [group] = batch
            theirs = torch.tensor([p for each in group.rollouts for p in each.logprobs])
            assert torch.allclose(
                losses.completion_logprobs(model, group.rollouts), theirs, atol=1e-4
            )
            model.model.norm.weight.detach()[:8] *= 2
            run.publish()


def test_the_examples_train_together(hub, start, tmp_path):
    actor = start(sys.executable, ROOT / "examples" / "actor.py", hub.actor_url)
    folder = tiny.make_folder(tmp_path / "model")
    trainer = start(sys.executable, ROOT / "examples" / "train.py", hub.trainer_url, folder, 2)
    output, errors = trainer.communicate(timeout=200)
    assert (trainer.returncode, output.count("reward")) == (0, 2), errors
    actor.terminate()
    assert actor.wait(60) == 0


def test_an_actor_with_a_wrong_token_gives_one_line(hub, start):
    rest = Path(hub.actor_url[1:]).read_text().strip().partition("@")[2]
    actor = start(sys.executable, ROOT / "examples" / "actor.py", f"sparrow://{'0' * 32}@{rest}")
    [line] = actor.communicate(timeout=60)[1].splitlines()
    assert "token" in line
    assert actor.returncode == 1
