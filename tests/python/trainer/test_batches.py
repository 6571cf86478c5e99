"""Rewards, rejected groups, resuming and the logprob gap, through a real hub."""

import itertools
import json
import math
import threading
from dataclasses import replace

import pytest
import torch

import sparrowrl
from clocks import ClockEngine, prompts, true_versions
from cluster import wait_for
from command import ROOT


def indices(groups):
    return [each.index for each in groups]


def test_a_row_keeps_its_fields_and_the_trainer_rewards_what_the_actor_did_not(run, add_actor):
    class Scoring(ClockEngine):
        def generate(self, job):
            plain = self.sample(job)
            return [plain, replace(plain, reward=-1.0, fields={"saw": job.fields["answer"]})]

    add_actor(Scoring)
    rows = [{"prompt": "a", "answer": 3}, {"prompt": [5, 6], "answer": 4}]
    [batch] = run.batches(rows, size=2, group=2, reward=lambda group, _: group.fields["answer"])
    assert [group.prompt for group in batch] == ["a", (5, 6)]
    assert [[each.reward for each in group.rollouts] for group in batch] == [[3, -1], [4, -1]]
    assert [group.rollouts[1].fields for group in batch] == [{"saw": 3}, {"saw": 4}]
    rollout = batch.groups[0].rollouts[0]
    assert (rollout.loss_mask, rollout.spans) == ((1,), ((0, 0, 1),))


@pytest.mark.parametrize("value", [math.nan, None, "1"])
def test_a_reward_that_is_no_number_is_refused_and_consumes_nothing(run, add_actor, value):
    add_actor()
    with pytest.raises(sparrowrl.InvalidError, match="reward for prompt 0"):
        next(run.batches(prompts(2), size=2, group=1, reward=lambda *_: value))
    run.load_state_dict(run.state_dict())
    assert indices(next(run.batches(prompts(2), size=2, group=1))) == [0, 1]


def test_stop_ends_a_wait_and_consumes_nothing(run, add_actor):
    stop = threading.Event()
    threading.Timer(0.3, stop.set).start()
    with pytest.raises(sparrowrl.CancelledError):
        next(run.batches(prompts(4), size=2, group=1, stop=stop))
    add_actor()
    run.load_state_dict(run.state_dict())
    assert indices(next(run.batches(prompts(4), size=2, group=1))) == [0, 1]


def test_a_long_wait_on_a_busy_actor_is_not_silent(run, add_actor, caplog, monkeypatch):
    class Slow(ClockEngine):
        def generate(self, job):
            wait_for(lambda: "sparrow status tells why" in caplog.text, "the reminder")
            return super().generate(job)

    monkeypatch.setattr("sparrowrl._trainer.submissions._REMINDER_EVERY_SECONDS", 0.1)
    caplog.set_level("INFO", "sparrowrl")
    add_actor(Slow)
    assert indices(next(run.batches(prompts(1), size=1, group=1))) == [0]


def test_a_row_without_a_prompt_lists_its_columns(run):
    with pytest.raises(sparrowrl.InvalidError, match=r"prompt 1: .*only 'question'"):
        next(run.batches(["a", {"question": "b"}], size=2, group=1))


def test_each_turn_may_reach_the_token_limit_but_not_pass_it(run, add_actor):
    class Turns(ClockEngine):
        def generate(self, job):
            mask = job.fields["mask"]
            tokens = {"completion_tokens": [0] * len(mask), "logprobs": [-1.0] * len(mask)}
            return [replace(self.sample(job), loss_mask=mask, **tokens)]

    add_actor(Turns)
    rows = [{"prompt": "", "mask": mask} for mask in ([1, 1, 0, 0, 0, 1, 1], [0, 1, 1, 1])]
    [batch] = run.batches(rows, size=2, group=1, max_new_tokens=2)
    assert indices(batch) == [0]
    assert "3 tokens, above 2" in batch.dropped[0].reason


@pytest.mark.parametrize("max_lag", [0, 1])
def test_rejected_groups_are_replaced_and_each_prompt_is_judged_once(
    run, clock, add_actor, max_lag
):
    judged, batches = [], []

    def keep(group):
        judged.append(group.index)
        return group.index % 3 == 0

    add_actor()
    passing = run.batches(prompts(100), size=4, group=1, max_lag=max_lag, keep=keep)
    for version, batch in enumerate(passing):
        assert min(true_versions(batch), default=version) >= version - max_lag
        batches.append(batch)
        clock.publish(run)
    assert sorted(judged) == list(range(100))
    assert sorted(indices(itertools.chain(*batches))) == list(range(0, 100, 3))
    assert sum(len(batch.rejected) for batch in batches) == 66
    # Only the batches that were under way as the prompts ran out can be short.
    assert [len(batch) for batch in batches[:6]] == [4] * 6


def test_rejecting_everything_gives_a_short_batch_rather_than_no_end(run, add_actor, caplog):
    add_actor()
    batches = run.batches(itertools.repeat("p"), size=2, group=1, max_lag=0, keep=lambda _: False)
    sizes = [(len(each), len(each.rejected)) for each in itertools.islice(batches, 3)]
    assert sizes == [(0, 32)] * 3
    assert "a short batch" in caplog.text


def test_a_batch_ends_when_groups_are_kept_again_after_a_long_drought(run, add_actor):
    add_actor()
    batches = run.batches(
        itertools.repeat("p"), size=1, group=1, max_lag=0, keep=lambda group: group.index >= 81
    )
    sizes = [(len(each), len(each.rejected)) for each in itertools.islice(batches, 6)]
    assert sizes == [(0, 16)] * 5 + [(1, 1)]


@pytest.mark.parametrize("keep", [None, lambda group: group.index % 2])
def test_a_resume_consumes_each_prompt_once_with_its_own_seed(hub, clock, add_actor, keep):
    def train(state, count):
        with sparrowrl.Trainer(hub.trainer_url, clock, files={}, seed=0 if state else 9) as run:
            if state:
                run.load_state_dict(json.loads(state))
            texts = []
            for batch in itertools.islice(
                run.batches(prompts(30), size=3, group=1, keep=keep), count
            ):
                texts += [group.rollouts[0].text for group in (*batch, *batch.rejected)]
                # An evaluation in between must not move the position.
                assert next(run.batches(["held out"], size=1, group=1))
                run.publish()
            return texts, json.dumps(run.state_dict()), run.wait().step

    add_actor()
    whole, _, _ = train(None, None)
    first, state, step = train(None, 2)
    second, state, next_step = train(state, 1)
    rest, _, _ = train(state, None)
    assert sorted(first + second + rest) == sorted(whole)
    assert (len(whole), step, next_step) == (30, 2, 3)


def test_a_state_from_between_two_passes_starts_the_second(run, add_actor):
    def texts():
        return [
            each.groups[0].rollouts[0].text for each in run.batches(["a", "b"], size=1, group=1)
        ]

    add_actor()
    first, state, second = texts(), run.state_dict(), texts()
    run.load_state_dict(state)
    assert texts() == second != first


def test_a_rollback_gives_no_rollout_of_the_abandoned_weights(run, clock, add_actor):
    add_actor()
    batches = run.batches(prompts(20), size=2, group=1, max_lag=2)
    next(batches)
    state = run.state_dict()
    for _ in range(3):
        clock.publish(run)
        next(batches)
    run.load_state_dict(state)
    clock.time[0] = 0
    with pytest.raises(sparrowrl.InvalidError, match="call batches"):
        next(batches)
    batch = next(run.batches(prompts(20), size=2, group=1, max_lag=2))
    found = [(group.index, group.version, *group.rollouts[0].completion_tokens) for group in batch]
    assert (found, run.wait().step) == ([(2, 4, 0), (3, 4, 0)], 0)


@pytest.mark.parametrize("others", [prompts(20)[::-1], prompts(1)])
def test_other_prompts_than_the_saved_ones_are_refused(run, add_actor, others):
    add_actor()
    next(run.batches(prompts(20), size=2, group=1))
    run.load_state_dict(run.state_dict())
    with pytest.raises(sparrowrl.InvalidError, match="not those that the loaded state had read"):
        next(run.batches(others, size=2, group=1))
    assert indices(next(run.batches(prompts(20), size=2, group=1))) == [2, 3]


def test_the_golden_state_resumes(run, add_actor):
    add_actor()
    run.load_state_dict(json.loads((ROOT / "tests/golden/trainer-state-1.json").read_text()))
    batch = next(run.batches(prompts(20), size=2, group=1))
    assert [group.rollouts[0].text for group in batch] == [
        "p2 7548011143354477047",
        "p3 181077146385108350",
    ]
    assert run.wait().step == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2"),
        ({"step": -1}, "step is -1"),
        ({"unconsumed": [0]}, "unconsumed is"),
        ({"fingerprint": None}, "fingerprint is None"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(run, change, message):
    before = run.state_dict()
    with pytest.raises(sparrowrl.FormatError, match=message):
        run.load_state_dict(before | change)
    assert run.state_dict() == before


def scored(actor, gap, *, version=0, tokens=40):
    rollout = sparrowrl.Rollout(
        prompt_tokens=[1],
        completion_tokens=[1] * (tokens + 1),
        logprobs=[-2.0] * tokens + [0.0],
        loss_mask=[1] * tokens + [0],
        text="",
        finish_reason="stop",
    )
    group = sparrowrl.Group(
        index=0, prompt="", fields={}, rollouts=[rollout], version=version, digest="", actor=actor
    )
    ours = [-2.0 + gap * (-1) ** position for position in range(tokens)] + [-50.0]
    return group, rollout, torch.tensor(ours)


def test_the_gap_is_a_mean_over_each_actors_own_tokens(run):
    gaps = run.logprob_gaps(
        [scored("a", 0.25, tokens=3), scored("a", 0.5, tokens=1), scored("b", 0)]
    )
    assert gaps == {"a": 0.3125, "b": 0}


@pytest.mark.parametrize(
    ("fleet", "suspects"),
    [
        ([scored("a", 0.01), scored("b", 0.012), scored("c", 0.2)], ["c"]),
        ([scored("a", 0.002), scored("b", 0.06)], []),
        ([scored("a", 0.16), scored("b", 0.2)], []),
        ([scored("a", 0.01, version=1), scored("lagging", 0.2)], []),
        ([scored("a", 0.01), scored("few", 0.2, tokens=3)], []),
        ([scored("alone", 1.0)], ["alone"]),
    ],
)
def test_only_an_actor_that_stands_out_gets_a_warning(run, caplog, fleet, suspects):
    run.logprob_gaps(fleet)
    assert [record.args[0] for record in caplog.records] == suspects
