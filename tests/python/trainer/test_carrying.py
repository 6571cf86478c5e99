"""Batches of the first groups to finish, through a real hub and real actors."""

import itertools
import random
import statistics
import threading
import time

import pytest

import sparrowrl
from clocks import ClockEngine, prompts
from cluster import wait_for


def indices(groups):
    return [each.index for each in groups]


class Flying(ClockEngine):
    capacity = 64
    in_flight = True

    def generate(self, job):
        made = super().generate(job)
        self.dawdle(job)
        return made


class Tailed(Flying):
    def dawdle(self, job):
        time.sleep(job.fields["length"] / 1000)


def tailed_rows(count):
    draw = random.Random(1)
    return [{"prompt": "", "length": min(draw.lognormvariate(2, 1.4), 400)} for _ in range(count)]


@pytest.fixture
def run(hub, clock):
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, timeout=60, in_flight=True) as opened:
        yield opened


def test_a_slow_group_is_carried_over_until_it_would_expire(run, clock, add_actor):
    may_end = threading.Event()

    class Stuck(Flying):
        def dawdle(self, job):
            assert job.prompt != "p0" or may_end.wait(60)

    add_actor(Stuck)
    batches = run.batches(prompts(12), size=2, group=1, max_lag=3, mean_lag=1)
    for _ in range(3):
        assert 0 not in indices(next(batches))
        clock.publish(run)
    threading.Timer(0.3, may_end.set).start()
    waited = next(batches)
    assert may_end.is_set() and 0 in indices(waited) and len(waited) == 2


@pytest.mark.parametrize(("mean_lag", "versions_a_batch"), [(0, 1), (1, 1), (2, 2)])
def test_each_prompt_comes_once_within_the_lag_and_long_ones_as_often(
    run, clock, add_actor, mean_lag, versions_a_batch
):
    add_actor(Tailed)
    rows, groups, lags, newest = tailed_rows(122), [], [], 0
    for batch in run.batches(rows, size=8, group=1, max_lag=4, mean_lag=mean_lag):
        assert len(batch) == min(8, len(rows) - len(groups))
        groups += batch
        lags += [newest - group.version for group in batch]
        for _ in range(versions_a_batch):
            newest = clock.publish(run)
    assert sorted(indices(groups)) == list(range(len(rows)))
    assert max(lags) <= 4 and statistics.mean(lags) <= mean_lag * versions_a_batch
    assert (indices(groups) == sorted(indices(groups))) == (mean_lag == 0)


def test_a_resume_repeats_what_was_carried_over_and_nothing_else(run, clock, add_actor):
    add_actor(Tailed)
    rows, seen = tailed_rows(80), []
    for _ in range(4):
        batches = run.batches(rows, size=8, group=1, max_lag=4, mean_lag=2)
        for batch in itertools.islice(batches, 3):
            seen += indices(batch)
            clock.publish(run)
        run.load_state_dict(run.state_dict())
    assert sorted(seen) == list(range(80))


def test_rejected_and_refused_groups_are_replaced(run, clock, add_actor):
    add_actor(Tailed)
    judged, kept, newest, refused = [], [], 0, []

    def keep(group):
        judged.append(group.index)
        return group.index % 3 == 0

    options = {"size": 4, "group": 1, "max_lag": 3, "mean_lag": 1, "keep": keep}
    for batch in run.batches(tailed_rows(96), reward=lambda *_: 1.0, **options):
        if not refused:
            refused.append(batch.groups[0].index)
            run.refuse(batch.groups[0], "a flaw")
            continue
        assert all(newest - g.version <= 3 and g.rollouts[0].reward == 1 for g in batch)
        kept.append(indices(batch))
        newest = clock.publish(run)
    assert sorted(judged) == sorted([*range(96), *refused])
    assert sorted(itertools.chain(*kept)) == list(range(0, 96, 3))
    assert [len(each) for each in kept if each] == [4] * 8


def test_the_hub_lets_go_of_consumed_groups_though_nothing_is_published(hub, run, add_actor):
    add_actor()
    batches = run.batches(prompts(99), size=2, group=1, max_lag=2, mean_lag=1)
    list(itertools.islice(batches, 20))
    wait_for(lambda: sum(each["done"] for each in hub.status()["batches"]) in range(1, 9), "that")


def test_a_mean_above_the_bound_is_refused(run):
    with pytest.raises(sparrowrl.InvalidError, match="mean_lag is an integer from 0 to 1, not 2"):
        run.batches(prompts(1), size=1, group=1, mean_lag=2)
