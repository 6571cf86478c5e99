"""run.generate(), through a real hub and real actors."""

import asyncio
import concurrent.futures
import itertools
import shutil
import threading
from dataclasses import replace

import pytest

import sparrowrl
from clocks import ClockEngine, prompts
from cluster import wait_for
from paused_reads import paused

PATIENCE = 60


def job(prompt="p"):
    return sparrowrl.Job(prompt=prompt, samples=1, max_new_tokens=1, seed=0)


class Wide(ClockEngine):
    capacity = 8


def test_threads_get_their_own_groups_beside_batches(run, clock, add_actor):
    add_actor(Wide)

    def ask(thread):
        futures = [run.generate(job(f"{thread}.{n}")) for n in range(50)]
        return [each.result(PATIENCE) for each in futures]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        asked = pool.map(ask, range(4))
        trained = []
        for batch in run.batches(prompts(12), size=2, group=1):
            trained += [group.prompt for group in batch]
            clock.publish(run)
    assert trained == prompts(12)
    groups = [group for each in asked for group in each]
    texts = [f"{thread}.{n} 0" for thread in range(4) for n in range(50)]
    assert [group.rollouts[0].text for group in groups] == texts
    assert sorted(group.index for group in groups) == list(range(200))
    assert all(group.rollouts[0].completion_tokens == (group.version,) for group in groups)


def test_a_job_does_not_wait_for_an_earlier_one_and_can_be_awaited(run, add_actor):
    may_end = threading.Event()

    class Stuck(Wide):
        def generate(self, job):
            assert job.prompt != "slow" or may_end.wait(PATIENCE)
            return super().generate(job)

    async def ask():
        return await asyncio.wrap_future(run.generate(job("quick")))

    add_actor(Stuck)
    slow = run.generate(job("slow"))
    assert asyncio.run(ask()).prompt == "quick" and not slow.done()
    may_end.set()
    assert slow.result(PATIENCE).prompt == "slow"


def test_a_job_asks_for_the_newest_version_or_one_within_its_lag(hub, run, clock):
    for _ in range(3):
        clock.publish(run)
    run.wait()
    for max_lag in (0, 2, 9):
        run.generate(job(), max_lag=max_lag)
    run.load_state_dict(run.state_dict())
    with pytest.raises(sparrowrl.InvalidError, match="publish"):
        run.generate(job())
    run.publish()
    run.generate(job(), max_lag=9)
    wanted = [3, 1, 0, 4]
    wait_for(lambda: [b["min_version"] for b in hub.status()["batches"]] == wanted, "the jobs")


def test_a_full_trainer_holds_callers_back_until_a_job_is_cancelled(hub, clock, add_actor):
    ran = []

    class Noting(ClockEngine):
        def generate(self, job):
            ran.append(job.prompt)
            return super().generate(job)

    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, max_open_jobs=2) as run:
        first, second = run.generate(job("first")), run.generate(job("second"))
        with pytest.raises(sparrowrl.WaitTimeoutError, match="no room for another job, with 2"):
            run.generate(job("third"), timeout=0.05)
        assert first.cancel() and concurrent.futures.wait([first], PATIENCE).done
        third = run.generate(job("third"), timeout=PATIENCE)
        wait_for(lambda: sum(b["dropped"] for b in hub.status()["batches"]), "the cancellation")
        add_actor(Noting)
        assert [each.result(PATIENCE).prompt for each in (second, third)] == ran
        assert ran == ["second", "third"]
        wait_for(lambda: not hub.status()["batches"], "the hub to let go of them")


def test_callbacks_can_ask_for_the_next_turn_which_stays_on_its_actor(hub, clock, add_actor):
    for name in "abc":
        add_actor(Wide, name=name)
    actors = {str(n): [] for n in range(6)}

    def go_on(future):
        name = future.result().prompt
        actors[name].append(future.result().actor)
        if len(actors[name]) < 5:
            run.generate(job(name), conversation=name).add_done_callback(go_on)

    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, max_open_jobs=6) as run:
        wait_for(lambda: [f["active"] for f in hub.followers().values()] == [0] * 3, "the actors")
        for name in actors:
            run.generate(job(name), conversation=name).add_done_callback(go_on)
        wait_for(lambda: sum(map(len, actors.values())) == 30, "all turns")
    # One that has fallen far behind the others passes a turn on.
    stayed = sum(a == b for each in actors.values() for a, b in itertools.pairwise(each))
    assert stayed >= 20


def test_a_bad_result_is_made_again_and_a_bad_job_is_dropped(hub, clock, add_actor):
    seen = []

    class Faulty(ClockEngine):
        def generate(self, job):
            seen.append(job.prompt)
            if job.prompt == "bad":
                raise ValueError("no such tool")
            spans = [(7 if len(seen) == 1 else 0, 0, 1)]
            return [replace(self.sample(job), spans=spans)]

    add_actor(Faulty)
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, max_attempts=2) as run:
        assert run.generate(job("good")).result(PATIENCE).version == 0
        with pytest.raises(sparrowrl.DroppedError, match="no such tool"):
            run.generate(job("bad")).result(PATIENCE)
    assert seen == ["good", "good", "bad", "bad"]


def test_ctrl_c_just_after_a_job_has_left_mixes_up_no_results(hub, run, add_actor, monkeypatch):
    call = run._handle.call

    def interrupted(verb, *arguments):
        call(verb, *arguments)
        if verb == "submit_singly":
            raise KeyboardInterrupt

    futures = {}
    for prompt in "ab":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(run._handle, "call", interrupted)
            run.generate(job("interrupted"))
        futures[prompt] = run.generate(job(prompt))
    add_actor()
    assert [each.result(PATIENCE).rollouts[0].text for each in futures.values()] == ["a 0", "b 0"]
    wait_for(lambda: not hub.status()["batches"], "the hub to let go of them all")


def test_a_failed_publish_fails_only_its_own_jobs_and_still_reaches_the_caller(
    hub, run, clock, add_actor
):
    older = run.generate(job())
    with paused(lambda: run.publish(behind=True)):
        clock.time[5] += 1
        newer = run.generate(job())
    assert "no version after 0" in str(newer.exception(PATIENCE))
    assert "the hub cannot tell" in hub.status()["bottleneck"]["why"]
    with pytest.raises(sparrowrl.InvalidError, match="time changed while"):
        run.wait()
    add_actor()
    assert older.result(PATIENCE).version == 0 and run.publish() == 1


def test_no_future_is_left_waiting(hub, clock):
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}) as run:
        run._singles._timeout = 0.5
        with pytest.raises(sparrowrl.WaitTimeoutError, match="no actor is ready"):
            run.generate(job()).result(PATIENCE)
        run._singles._timeout = PATIENCE
        replaced = run.generate(job())
        with sparrowrl.Trainer(hub.trainer_url, clock, files={}) as successor:
            assert isinstance(replaced.exception(PATIENCE), sparrowrl.DeniedError)
            closed = successor.generate(job())
    assert "closed" in str(closed.exception(PATIENCE))
    with pytest.raises(sparrowrl.InvalidError, match="closed"):
        successor.generate(job())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"job": "text"}, "takes a Job, not str"),
        ({"conversation": 7}, "named by a string"),
        ({"max_lag": -1}, "max_lag is an integer"),
        ({"timeout": float("nan")}, "a timeout is"),
    ],
)
def test_a_wrong_argument_is_named(run, arguments, words):
    with pytest.raises(sparrowrl.InvalidError, match=words):
        run.generate(**{"job": job()} | arguments)


def test_nothing_waits_for_versions_that_a_restored_hub_lacks(hub, run, clock, add_actor, tmp_path):
    run.wait()
    hub.stop()
    shutil.copytree(hub.folder, tmp_path / "backup")
    hub.start()
    for _ in range(5):
        clock.publish(run)
    run.wait()
    single = run.generate(job())
    hub.kill()
    shutil.rmtree(hub.folder)
    shutil.move(tmp_path / "backup", hub.folder)
    threading.Timer(0.3, hub.start).start()
    add_actor()
    # These ask for version 5, and the trainer's weights come back as version 1.
    batches = list(run.batches(prompts(3), size=1, group=1))
    assert [(g.prompt, g.version) for [g] in batches] == [(each, 1) for each in prompts(3)]
    assert "the hub has no version after" in str(single.exception(PATIENCE))
    assert run.generate(job(), max_lag=3).result(PATIENCE).rollouts[0].completion_tokens == (5,)
