"""Rewards side by side, their failures, and evaluations, through a real hub."""

import asyncio
import itertools
import sqlite3
import sys
import threading
import time

import pytest

from clocks import ClockEngine, prompts, true_versions
from cluster import wait_for
from sparrowrl import CancelledError, InvalidError, Reward, WaitTimeoutError


def rewards_of(batch):
    return [[each.reward for each in group.rollouts] for group in batch]


class Crowd:
    """A reward whose calls end only once `size` of them run at once."""

    def __init__(self, size):
        self.barrier, self.lock = threading.Barrier(size, timeout=30), threading.Lock()
        self.running = self.most = 0

    def __call__(self, group, rollout):
        with self.lock:
            self.running += 1
            self.most = max(self.most, self.running)
        self.barrier.wait()
        time.sleep(0.01)
        with self.lock:
            self.running -= 1
        return group.index


def test_plain_rewards_run_side_by_side_up_to_their_limit(run, add_actor):
    add_actor()
    crowd = Crowd(3)
    [batch] = run.batches(prompts(3), size=3, group=4, reward=Reward(crowd, concurrency=3))
    assert (rewards_of(batch), crowd.most) == ([[0] * 4, [1] * 4, [2] * 4], 3)


def test_async_rewards_run_128_at_once_and_always_on_one_loop(run, add_actor):
    add_actor()
    running, counts, loops = set(), [], set()

    async def score(group, rollout):
        loops.add(asyncio.get_running_loop())
        running.add(call := object())
        counts.append(len(running))
        while max(counts) < 128:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        running.remove(call)
        return 1

    [batch] = run.batches(prompts(64), size=64, group=8, reward=score)
    assert (rewards_of(batch), max(counts), len(counts)) == ([[1] * 8] * 64, 128, 512)
    assert rewards_of(run.evaluate(prompts(1), temperature=1, reward=score).result()) == [[1]]
    assert len(loops) == 1


def test_a_reward_of_the_first_release_stays_on_the_callers_thread(run, add_actor):
    add_actor()
    database = sqlite3.connect(":memory:")  # It refuses other threads.

    async def other(*_):
        return 10

    def score(group, _):
        return database.execute("select ?", [group.index]).fetchone()[0]

    [batch] = run.batches(prompts(3), size=3, group=1, reward=[score, Reward(other, weight=-0.5)])
    assert rewards_of(batch) == [[-5], [-4], [-3]]
    assert batch.groups[2].scores == {"score": [2], "other": [10]}


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_group_is_rewarded_before_the_rest_of_its_batch_has_come(run, add_actor, concurrency):
    seen = []

    class Waiting(ClockEngine):
        capacity = 2

        def generate(self, job):
            wait_for(lambda: job.prompt == "p1" or seen, "the other group's reward", 30)
            return super().generate(job)

    add_actor(Waiting)
    reward = Reward(lambda group, _: seen.append(group.index) or 0, concurrency=concurrency)
    [batch] = run.batches(prompts(2), size=2, group=1, reward=reward)
    assert (seen, [group.index for group in batch]) == ([1, 0], [0, 1])


def test_the_next_batch_is_rewarded_while_the_caller_trains(run, add_actor):
    add_actor()
    seen = []

    async def score(group, _):
        seen.append(group.index)
        return 0

    for _ in run.batches(prompts(4), size=2, group=1, reward=score):
        wait_for(lambda: len(seen) == 4, "the next batch's rewards")
    assert sorted(seen) == [0, 1, 2, 3]


def raising(*_):
    raise ConnectionError("no judge")


def hanging(*_):
    while True:
        try:
            time.sleep(30)
        except Exception:
            continue
        return 5


async def hanging_async(*_):
    await asyncio.sleep(30)


async def exiting(*_):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "concurrency", "error", "words"),
    [
        (raising, 1, ConnectionError, "no judge"),
        (raising, 2, ConnectionError, "no judge"),
        (hanging, 1, WaitTimeoutError, "took over 0.1 s"),
        (hanging, 2, WaitTimeoutError, "took over 0.1 s"),
        (hanging_async, None, WaitTimeoutError, "took over 0.1 s"),
        (exiting, None, InvalidError, "SystemExit"),
        (lambda *_: float("nan"), 2, InvalidError, "not a finite number"),
    ],
)
def test_a_failure_raises_drops_the_group_or_counts_as_a_number(
    run, add_actor, function, concurrency, error, words
):
    add_actor()

    def batch(choice):
        reward = Reward(function, concurrency=concurrency, timeout=0.1, on_failure=choice, weight=2)
        return next(run.batches(prompts(1), size=1, group=1, reward=reward))

    with pytest.raises(error, match=words):
        batch("raise")
    [dropped] = batch("drop").dropped
    assert words in dropped.reason
    scored = batch(-1)
    assert (rewards_of(scored), scored.reward_failures) == ([[-2]], 1)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_call_is_tried_again_as_often_as_asked(run, add_actor, concurrency):
    add_actor()

    def attempt(retries):
        calls = itertools.count()
        reward = Reward(
            lambda *_: 7 / (next(calls) == 2),
            concurrency=concurrency,
            retries=retries,
            on_failure=0,
        )
        return rewards_of(next(run.batches(prompts(1), size=1, group=1, reward=reward)))

    assert (attempt(1), attempt(2)) == ([[0]], [[7]])


@pytest.mark.parametrize(
    "options",
    [
        {"weight": float("inf")},
        {"concurrency": 0},
        {"timeout": 0},
        {"retries": -1},
        {"on_failure": "skip"},
    ],
)
def test_a_wrong_option_of_a_reward_is_named(options):
    with pytest.raises(InvalidError, match=f"a reward's {next(iter(options))} is"):
        Reward(raising, **options)


def test_the_status_and_the_batch_tell_the_time_for_rewards_apart(run, add_actor, hub):
    add_actor()

    def score(*_):
        wait_for(lambda: hub.status()["phase"] == "rewards", "the phase")
        time.sleep(0.1)
        return 0.25

    batches = run.batches(prompts(1), size=1, group=1, reward=score)
    assert next(batches).reward_seconds >= 0.1
    status = wait_for(
        lambda: (now := hub.status())["reward"] and now["phase"] == "training" and now, "the reward"
    )
    assert status["reward"] == {"step": 1, "value": 0.25}
    assert status["total_seconds"]["rewards"] >= 0.1


def test_stop_ends_a_wait_for_rewards(run, add_actor):
    add_actor()
    stop = threading.Event()

    async def score(*_):
        stop.set()
        await asyncio.sleep(30)

    with pytest.raises(CancelledError):
        next(run.batches(prompts(1), size=1, group=1, reward=score, stop=stop))


def test_stop_interrupts_a_plain_reward_that_hangs(run, add_actor, monkeypatch):
    monkeypatch.setattr("sparrowrl._trainer.rewards._STOP_GRACE_SECONDS", 0.1)
    add_actor()
    stop = threading.Event()

    def hang(*_):
        stop.set()
        time.sleep(30)

    reward = Reward(hang, on_failure=0.0)
    with pytest.raises(CancelledError, match="while the reward hang ran"):
        next(run.batches(prompts(1), size=1, group=1, reward=reward, stop=stop))


def test_a_plain_rewards_time_counts_while_rollouts_are_still_coming(run, add_actor):
    add_actor()
    batch = next(run.batches(prompts(8), size=8, group=1, reward=lambda *_: time.sleep(0.05) or 1))
    assert batch.reward_seconds >= 8 * 0.05


def texts(batch):
    return [each.text for group in batch for each in group.rollouts]


def test_a_calls_own_seed_gives_the_same_samples_whatever_came_before(run, add_actor):
    add_actor()
    first, plain, again, other = (
        texts(next(run.batches(prompts(2), size=2, group=1, seed=seed))) for seed in (5, None, 5, 6)
    )
    assert first == again
    assert len({*first, *plain, *other}) == 6


def test_an_evaluation_has_one_version_and_training_goes_on_beside_it(run, add_actor, clock):
    may_sample, may_score = threading.Event(), threading.Event()

    class Slow(ClockEngine):
        capacity, in_flight = 4, True

        def generate(self, job):
            assert job.prompt != "held" or may_sample.wait(30)
            return super().generate(job)

    add_actor(Slow)
    clock.publish(run)
    state = run.state_dict()
    reward = Reward(lambda *_: may_score.wait(30), concurrency=2)
    evaluation = run.evaluate(["held", "out"], temperature=1, reward=reward)
    assert run.state_dict() == state
    batches = run.batches(prompts(8), size=2, group=1, max_lag=0)
    assert true_versions(next(batches)) == {1}
    threading.Timer(0.3, may_sample.set).start()
    assert clock.publish(run) == 2
    assert may_sample.is_set()
    assert true_versions(next(batches)) == {2}
    assert not evaluation.done()
    may_score.set()
    wait_for(evaluation.done, "the evaluation")
    assert true_versions(evaluation.result()) == {evaluation.version.number} == {1}
    assert rewards_of(evaluation.result()) == [[1], [1]]
    assert texts(run.evaluate(["held", "out"], temperature=1).result()) == texts(
        evaluation.result()
    )


def test_an_engine_that_lacks_an_option_fails_the_job_and_names_it(run, add_actor):
    add_actor()
    batch = next(run.batches(prompts(1), size=1, group=1, top_p=0.5, stop_strings=["x"]))
    assert "job_options lack stop_strings, top_p" in batch.dropped[0].reason


def test_a_rows_tools_and_template_arguments_reach_the_engine(run, add_actor):
    jobs = []

    class Noting(ClockEngine):
        job_options = ("tools", "chat_template_kwargs")

        def generate(self, job):
            jobs.append((job.tools, job.chat_template_kwargs))
            return super().generate(job)

    add_actor(Noting)
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    rows = [
        {"prompt": chat, "tools": [{"name": "own"}], "chat_template_kwargs": {"b": 2}},
        {"prompt": chat, "tools": "the user's own field"},
    ]
    [batch] = run.batches(
        rows, size=2, group=1, tools=[{"name": "all"}], chat_template_kwargs={"a": 1}
    )
    assert jobs == [(({"name": "own"},), {"a": 1, "b": 2}), (({"name": "all"},), {"a": 1})]
    assert batch.groups[0].prompt == ({"role": "user", "content": "Hi"},)
    assert batch.groups[0].fields["tools"] == [{"name": "own"}]
