"""Actors whose results cannot be trained on, through a real hub."""

import json
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

import sparrowrl
from clocks import ClockEngine, prompts
from cluster import wait_for
from sparrowrl._actor import job_runner
from sparrowrl._trainer.logprob_gaps import GapJudge, Gaps
from sparrowrl._trainer.ranks import Ranks

CONFIG = {"config.json": json.dumps({"text_config": {"vocab_size": 100}}).encode()}
FAULTS = {
    "3 rollouts, not 4": lambda rollouts: rollouts[1:],
    "token 100, but the model has only 100": lambda rollouts: [
        replace(each, completion_tokens=[100]) for each in rollouts
    ],
    "token 777, but": lambda rollouts: [replace(each, prompt_tokens=[777]) for each in rollouts],
    "a logprob of -100": lambda rollouts: [replace(each, logprobs=[-100.0]) for each in rollouts],
}


def spoiled_by(spoil):
    class Spoiled(ClockEngine):
        def generate(self, job):
            return spoil(super().generate(job))

    return Spoiled


@pytest.fixture
def run(hub, clock):
    with sparrowrl.Trainer(hub.trainer_url, clock, files=CONFIG, timeout=60) as opened:
        yield opened


def await_ready(hub, count):
    wait_for(
        lambda: sum(each["active"] is not None for each in hub.followers().values()) == count,
        "the actors",
    )


def indices(batch):
    return [group.index for group in batch]


@pytest.mark.parametrize("found", FAULTS)
def test_a_bad_result_is_made_again_and_its_actor_is_named(
    hub, run, add_actor, caplog, monkeypatch, found
):
    # As with an actor of the first release, or in another language.
    monkeypatch.setattr(job_runner, "check_result", lambda *_: None)
    add_actor(name="good")
    add_actor(spoiled_by(FAULTS[found]), name="bad")
    await_ready(hub, 2)
    batches = list(run.batches(prompts(24), size=8, group=4))
    assert [index for batch in batches for index in indices(batch)] == list(range(24))
    assert {group.actor for batch in batches for group in batch} == {"good"}
    assert f"actor 'bad' sent {found}" in caplog.text
    assert "actor bad is suspended" in hub.log
    bad = hub.followers()["bad"]
    assert bad["refused"]["refused-by-trainer"] > 0
    assert (bad["fault"]["reason"], found in bad["fault"]["why"]) == ("refused", True)


@pytest.mark.parametrize("found", FAULTS)
def test_an_actor_fails_a_job_rather_than_send_a_bad_result(hub, run, add_actor, found):
    add_actor(spoiled_by(FAULTS[found]), name="bad")
    [batch] = run.batches(prompts(1), size=1, group=4)
    assert f"its result has {found}" in batch.dropped[0].reason
    assert hub.status()["accepted"] == 0
    assert hub.followers()["bad"]["fault"]["reason"] == "failing"
    assert "actor bad is rested" in hub.log


def test_a_batch_with_a_refused_group_comes_again_and_is_not_yet_consumed(
    hub, run, clock, add_actor
):
    add_actor(name="a")
    add_actor(name="b")
    await_ready(hub, 2)
    batches = run.batches(prompts(8), size=4, group=1)
    first = next(batches)
    consumed = run.state_dict()
    victim = first.groups[1]
    run.refuse(victim, "a rude word")
    assert run.has_refused and run.state_dict() != consumed
    with pytest.raises(sparrowrl.InvalidError, match="take their batch again"):
        run.publish()

    again = next(batches)
    assert indices(again) == [0, 1, 2, 3] and again.groups[1].actor != victim.actor
    assert all(again.groups[at] is first.groups[at] for at in (0, 2, 3))
    assert not run.has_refused and run.state_dict() == consumed
    with pytest.raises(sparrowrl.InvalidError, match="yielded last"):
        run.refuse(victim, "it again")
    assert "a rude word" in hub.followers()[victim.actor]["fault"]["why"]
    clock.publish(run)
    assert indices(next(batches)) == [4, 5, 6, 7]


def test_a_resume_after_a_refusal_repeats_the_batch_and_three_refusals_drop_it(run, add_actor):
    add_actor()
    batches = run.batches(prompts(4), size=2, group=1)
    next(batches)
    run.refuse(next(batches).groups[0], "a fault")
    run.load_state_dict(run.state_dict())
    batches = run.batches(prompts(4), size=2, group=1)
    for _ in range(3):
        batch = next(batches)
        assert indices(batch) == [2, 3]
        run.refuse(batch.groups[0], "a fault")
    batch = next(batches)
    assert indices(batch) == [3] and "sent a fault" in batch.dropped[0].reason


class Long(ClockEngine):
    def sample(self, job):
        return replace(super().sample(job), completion_tokens=[1] * 200, logprobs=[-1.0] * 200)


def score(run, batch, gap_of):
    scored = [(g, r, [-1 - gap_of(g)] * 200) for g in batch for r in g.rollouts]
    return run.logprob_gaps(scored, refuse=True)


def test_only_a_gap_that_stands_out_from_the_batch_is_refused(hub, run, add_actor):
    for name in ("a", "b", "odd"):
        add_actor(Long, name=name)
    await_ready(hub, 3)
    batches, draws = run.batches(prompts(12), size=12, group=2), random.Random(0)
    batch = next(batches)
    assert {group.actor for group in batch} == {"a", "b", "odd"}
    harmless = [
        lambda _: 2.0,
        lambda group: 0.09 if group.actor == "odd" else 0.001,
        lambda group: 0.25 if group.actor == "odd" else 0.1,
        *[lambda _: 0.1 * math.exp(draws.gauss(0, 0.4))] * 50,
    ]
    for gap_of in harmless:
        score(run, batch, gap_of)
        assert not run.has_refused
    score(run, batch, lambda group: 0.3 if group.actor == "odd" else 0.03)
    assert run.has_refused
    again = next(batches)
    assert indices(again) == list(range(12)) and {group.actor for group in again} == {"a", "b"}
    assert "logprobs that are 0.3 a token" in hub.followers()["odd"]["fault"]["why"]


def judged(judge, quantized=False, **gaps):
    """Each keyword is an actor, with the lag and the gap of each of its groups."""
    scored = []
    for actor, groups in gaps.items():
        for lag, gap in groups:
            group = SimpleNamespace(index=len(scored), actor=actor, version=9 - lag)
            rollout = SimpleNamespace(logprobs=[-1.0] * 64, loss_mask=[1] * 64)
            scored.append((group, rollout, [-1 - gap] * 64))
    return set(judge.judge(Gaps(scored, Ranks(None, 1), 9, quantized=quantized)))


def test_a_plainly_wrong_actor_is_refused_in_a_small_batch_and_in_one_that_it_fills():
    judge = GapJudge()
    assert judged(judge, good=[(0, 0.02)], bad=[(0, 5)] * 3) == {"bad"}
    assert judged(judge, good=[(0, 0.02)] * 4) == set()
    # It made the next batch before it was suspended, and nobody else has yet had that lag.
    assert judged(judge, bad=[(1, 5)] * 4) == {"bad"}
    assert judged(judge, good=[(1, 0.04)] * 4) == set()
    assert judged(judge, late=[(1, 0.9)] * 4) == {"late"}
    assert judged(judge, bad=[(2, 0.2)]) == set()
    assert judged(judge, other=[(3, 0.6)] * 4) == set()


def test_in_8_bits_an_actor_that_rounds_its_activations_too_is_not_refused():
    fleet = {"weights_only": [(0, 0.03)] * 8, "both": [(0, 0.2)] * 8}
    assert judged(GapJudge(), **fleet) == {"both"}
    assert judged(GapJudge(), quantized=True, **fleet) == set()
    assert judged(GapJudge(), quantized=True, **fleet, bad=[(0, 2)] * 4) == {"bad"}


def with_tool(job, sampler):
    return sampler.generate(job)


def test_jobs_go_only_to_actors_with_the_task(hub, clock, add_actor, caplog):
    task = f"{__name__}:with_tool"
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, task=task, timeout=60) as run:
        add_actor(name="plain")
        add_actor(name="tool", rollout=with_tool)
        add_actor(name="named", task=task)
        await_ready(hub, 3)
        [batch] = run.batches(prompts(12), size=12, group=1)
        assert {group.actor for group in batch} == {"tool", "named"}
        assert hub.followers()["plain"]["fault"]["reason"] == "other-task"
    assert (
        f"actor plain gets no jobs: its task is (none), and the trainer's is {task}" in caplog.text
    )


def test_a_mixed_fleet_is_reported_if_the_trainer_names_no_task(hub, run, add_actor, caplog):
    add_actor(name="plain")
    list(run.batches(prompts(1), size=1, group=1))
    assert not hub.status()["mixed_tasks"]
    add_actor(name="tool", rollout=with_tool)
    wait_for(lambda: "the actors run different tasks" in caplog.text, "the trainer's warning")
    assert hub.status()["mixed_tasks"]


def test_a_task_that_no_actor_runs_is_given_as_the_cause(hub, run, clock, add_actor):
    add_actor(name="plain")
    list(run.batches(prompts(1), size=1, group=1))
    assert "is not active" not in hub.log
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, task="typo", timeout=3) as other:
        with pytest.raises(sparrowrl.WaitTimeoutError, match="no actor is ready"):
            next(other.batches(prompts(1), size=1, group=1))
        assert hub.status()["total_seconds"]["no-actors"] > 1
