"""run_actor and what it promises to engines and rollout functions, through a real hub."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import sparrowrl
import tiny
from clocks import ClockEngine, prompts, true_versions
from cluster import wait_for
from sparrowrl import Rollout, Sampler, Span
from sparrowrl._actor import job_runner
from sparrowrl._weights import serving_tensors


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as opened:
        yield opened


@pytest.fixture
def open_run(hub, clock):
    return lambda **options: sparrowrl.Trainer(
        hub.trainer_url, clock, files={}, timeout=60, **options
    )


def one_batch(run, count=1, **options):
    return next(run.batches(prompts(count), size=count, group=1, **options))


class Held(ClockEngine):
    """Its jobs wait until they are let go, and it keeps a record of its updates."""

    capacity = 2

    def __init__(self):
        super().__init__(None)
        self.started, self.go, self.calls = threading.Event(), threading.Event(), []

    def stage(self, update):
        assert all(patch.whole[0] == update.version.number for patch in update.patches.values())
        self.calls.append(f"stage {update.version.number}")

    def activate(self, update):
        super().activate(update)
        self.calls.append(f"activate {update.version.number}")

    def generate(self, job):
        self.started.set()
        assert self.go.wait(60)
        return super().generate(job)

    def await_call(self, call):
        wait_for(lambda: call in self.calls, call)


def test_an_engine_runs_as_many_jobs_at_once_as_its_capacity(run, add_actor):
    together, slots = threading.Barrier(5, timeout=60), threading.Semaphore(5)

    class Wide(ClockEngine):
        capacity = 5

        def generate(self, job):
            assert slots.acquire(blocking=False)
            together.wait()
            slots.release()
            return super().generate(job)

    add_actor(Wide)
    assert len(one_batch(run, 20)) == 20


@pytest.mark.parametrize(("run_opts_in", "engine_can"), [(False, True), (True, False)])
def test_it_stages_while_it_generates_and_drains_before_it_activates(
    open_run, clock, add_actor, pool, run_opts_in, engine_can
):
    engine = Held()
    engine.in_flight = engine_can
    add_actor(lambda folder: engine)
    with open_run(in_flight=run_opts_in) as run:
        batch = pool.submit(one_batch, run, max_lag=2)
        assert engine.started.wait(60)
        for version in (1, 2):
            clock.publish(run)
            engine.await_call(f"stage {version}")
        engine.go.set()
        assert true_versions(batch.result()) == {0}
        assert true_versions(one_batch(run, max_lag=0)) == {2}
    assert engine.calls == ["stage 0", "activate 0", "stage 1", "stage 2", "activate 2"]


def test_in_flight_tokens_of_no_stated_version_count_as_the_older(
    hub, open_run, clock, add_actor, pool
):
    engine = Held()
    engine.in_flight = True

    def two_calls(job, sampler):
        return sampler.generate(replace(job, samples=1)) + sampler.generate(replace(job, samples=1))

    add_actor(lambda folder: engine, rollout=two_calls)
    with open_run(in_flight=True) as run:
        batch = pool.submit(next, run.batches(["p"], size=1, group=2))
        assert engine.started.wait(60)
        clock.publish(run)
        engine.await_call("activate 1")
        wait_for(lambda: hub.followers()["a"]["active"] == 1, "the hub to hear of it")
        engine.go.set()
        [group] = batch.result()
    assert [each.completion_tokens for each in group.rollouts] == [(1,), (1,)]
    assert [each.spans for each in group.rollouts] == [(Span(0, 0, 1),), (Span(1, 0, 1),)]


@pytest.mark.parametrize("step", ["stage", "activate"])
def test_a_failed_update_takes_the_actor_out_of_service_until_it_heals(
    run, clock, add_actor, caplog, step
):
    open_engines = set()

    class CannotPatch(ClockEngine):
        def __init__(self, folder):
            assert not open_engines
            super().__init__(folder)
            open_engines.add(self)

        def close(self):
            open_engines.remove(self)

    def broken(self, update):
        if update.patches:
            self.weights["time"].fill_(99)
            raise RuntimeError("the loader broke")
        getattr(ClockEngine, step)(self, update)

    setattr(CannotPatch, step, broken)
    add_actor(CannotPatch)
    for version, batch in enumerate(run.batches(prompts(10), size=2, group=1, max_lag=0)):
        assert true_versions(batch) == {version}
        assert not batch.dropped
        clock.publish(run)
    assert "version 4: RuntimeError: the loader broke; out of service" in caplog.text


def test_an_engine_that_loses_its_weights_is_replaced_with_no_new_version(
    open_run, clock, add_actor, caplog
):
    engines = []

    class Restarting(ClockEngine):
        def generate(self, job):
            if self is engines[0]:
                self.weights["time"].zero_()
                raise sparrowrl.EngineLostError("its worker restarted")
            return super().generate(job)

    # The loss may cost a job one attempt, and no more.
    with open_run(max_attempts=2) as run:
        clock.publish(run)
        add_actor(lambda folder: engines.append(Restarting(folder)) or engines[-1])
        batch = one_batch(run, 1, max_lag=0)
    assert (len(batch), true_versions(batch), len(engines)) == (1, {1}, 2)
    assert "its worker restarted; out of service" in caplog.text


def test_an_engine_that_hangs_is_replaced(open_run, add_actor, monkeypatch, caplog):
    monkeypatch.setattr(job_runner, "_HUNG_SECONDS", 0)
    hanging = Held()
    hanging.close = hanging.go.set
    engines = [ClockEngine(None), hanging]
    add_actor(lambda folder: engines.pop())
    with open_run(job_deadline=1, max_attempts=100) as run:
        assert len(one_batch(run)) == 1
    assert "it hangs on job 0" in caplog.text


def test_a_stuck_rollout_function_holds_up_no_later_version(open_run, clock, add_actor, pool):
    stuck, freed, late = threading.Event(), threading.Event(), []

    def rollout(job, sampler):
        if not stuck.is_set():
            stuck.set()
            freed.wait(60)
            late.append(pool.submit(sampler.generate, job).exception())
        return sampler.generate(job)

    add_actor(rollout=rollout)
    with open_run(job_deadline=1, max_attempts=100) as run:
        assert len(one_batch(run)) == 1
        clock.publish(run)
        assert true_versions(one_batch(run, max_lag=0)) == {1}
        assert not late
        freed.set()
        assert isinstance(wait_for(lambda: late, "the late call")[0], sparrowrl.CancelledError)


def test_a_rollout_functions_faults_cost_only_their_jobs(open_run, add_actor, caplog):
    def rollout(job, sampler):
        if job.prompt == "p0":
            sys.exit("a tool gave up")
        return ["text"] if job.prompt == "p1" else sampler.generate(job)

    add_actor(rollout=rollout)
    with open_run(max_attempts=1) as run:
        batch = one_batch(run, 3)
    assert [group.prompt for group in batch] == ["p2"]
    assert "SystemExit: a tool gave up" in batch.dropped[0].reason
    assert "must return a list of sparrowrl.Rollout" in batch.dropped[1].reason
    assert f"a tool gave up ({__file__}:" in caplog.text


def test_calls_never_overlap_in_an_engine_of_one_job(run, add_actor):
    alone, waiting = threading.Lock(), threading.Barrier(4, timeout=60)

    class Unsafe(ClockEngine):
        def generate(self, job):
            assert alone.acquire(blocking=False)
            threading.Event().wait(0.02)
            alone.release()
            return super().generate(job)

    def rollout(job, sampler):
        def sample(_):
            waiting.wait()
            return sampler.generate(replace(job, samples=1))[0]

        with ThreadPoolExecutor(job.samples) as threads:
            return list(threads.map(sample, range(job.samples)))

    add_actor(Unsafe, rollout=rollout)
    assert len(next(run.batches(["p"], size=1, group=4))) == 1


def test_joined_turns_mask_what_the_model_did_not_make():
    def turn(prompt, completion, spans):
        logprobs = [-token / 10 for token in completion]
        return Rollout(
            prompt_tokens=prompt,
            completion_tokens=completion,
            logprobs=logprobs,
            text=str(completion),
            finish_reason="stop",
            spans=spans,
        )

    first = turn([1], [2, 3], [(7, 0, 2)])
    second = turn([1, 2, 3, 4], [5, 6], [(7, 0, 1), (8, 1, 2)])
    third = turn([1, 2, 3, 4, 5, 6, 7, 8], [9], [(9, 0, 1)])
    assert Sampler.join([first, second, third]) == Rollout(
        prompt_tokens=[1],
        completion_tokens=[2, 3, 4, 5, 6, 7, 8, 9],
        logprobs=[-0.2, -0.3, 0, -0.5, -0.6, 0, 0, -0.9],
        loss_mask=[1, 1, 0, 1, 1, 0, 0, 1],
        spans=[(7, 0, 4), (8, 4, 5), (9, 5, 8)],
        text="[9]",
        finish_reason="stop",
    )
    with pytest.raises(sparrowrl.InvalidError, match="turn 2 must begin with every token"):
        Sampler.join([first, turn([1, 23, 4], [5], [(7, 0, 1)])])
    with pytest.raises(sparrowrl.InvalidError, match="one or more"):
        Sampler.join([])


def test_an_engine_that_never_loads_ends_the_actor(hub, run):
    def build(folder):
        raise RuntimeError("no GPU")

    with pytest.raises(sparrowrl.SparrowError, match="version 0: RuntimeError: no GPU"):
        sparrowrl.run_actor(hub.actor_url, engine=build)
    with pytest.raises(sparrowrl.SparrowError, match="capacity must be from 1 to 1024, not 0"):
        sparrowrl.run_actor(hub.actor_url, engine=type("None", (ClockEngine,), {"capacity": 0}))


def test_new_files_rebuild_the_engine(hub, clock, add_actor):
    configs = []

    def build(folder):
        configs.append((folder / "config.json").read_bytes())
        return ClockEngine(folder)

    add_actor(build)
    for config in (b"1", b"1", b"2"):
        with sparrowrl.Trainer(hub.trainer_url, clock, files={"config.json": config}) as run:
            assert next(run.batches(["p"], size=1, group=1))
    assert configs == [b"1", b"2"]


def test_sigterm_hands_a_running_job_back(hub, clock, python, add_actor, pool):
    script = """if True:
        import sys, time, sparrowrl
        class Stuck(sparrowrl.Engine):
            def activate(self, update): pass
            def generate(self, job):
                print("generating", flush=True)
                time.sleep(3600)
        sparrowrl.run_actor(sys.argv[1], engine=lambda folder: Stuck())
    """
    stuck = python(script, hub.actor_url)
    # A failure would drop the job, and a lost lease would outlast the wait.
    options = {"max_attempts": 1, "lease": 3600, "timeout": 100}
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, **options) as run:
        batch = pool.submit(one_batch, run)
        assert stuck.stdout.readline() == "generating\n"
        stuck.send_signal(signal.SIGTERM)
        assert stuck.wait(60) == 0
        add_actor(name="heir")
        assert [group.actor for group in batch.result()] == ["heir"]


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("qwen3", "layers.0.self_attn.k_proj"),
        ("llama", "layers.1.mlp.up_proj"),
        ("qwen3_moe", "layers.0.mlp.experts.gate_up_proj"),
        ("lora", "layers.0.self_attn.o_proj.lora_B"),
    ],
)
def test_a_change_to_one_part_alone_gives_what_a_cold_start_gives(
    hub, add_actor, tmp_path, family, part
):
    """The prompt and the seed never change, so a prefix kept across versions would show too."""
    model = tiny.add_lora(tiny.make_model()) if family == "lora" else tiny.make_model(family)
    [changing] = [each.detach() for name, each in model.named_parameters() if part in name]
    job = sparrowrl.Job(prompt="1, 2, 3, 4,", samples=4, max_new_tokens=4, seed=1)
    add_actor(engine=None, rollout=lambda _, sampler: sampler.generate(job))
    files, seen = sparrowrl.side_files(model, tiny.make_tokenizer()), set()
    with sparrowrl.Trainer(hub.trainer_url, model, files=files, timeout=60) as run:
        # The last rows are the "up" half of the last experts. All of them go as whole tensors.
        for rows in (slice(0), slice(-1, None), slice(-2, -1), slice(None)):
            changing[..., rows, :] += 0.25 * torch.ones(changing.shape[-1]).cumsum(0).sin()
            run.publish()
            [group] = next(run.batches(["p"], size=1, group=4, max_lag=0))
            cold = tiny.make_engine(tmp_path, model).generate(job)
            assert [r.logprobs for r in group.rollouts] == [r.logprobs for r in cold]
            seen.add(tuple(r.logprobs for r in cold))
    assert len(seen) == 4


def test_a_model_that_lacks_a_tensor_never_serves(hub):
    model = tiny.make_model()
    tensors = {each.name: each.cast() for each in serving_tensors(model)}
    del tensors["model.norm.weight"]
    with sparrowrl.Publisher(hub.trainer_url) as publisher:
        publisher.publish(tensors, files=sparrowrl.side_files(model, tiny.make_tokenizer()))
    with pytest.raises(sparrowrl.SparrowError, match=r"never written: model\.norm\.weight"):
        sparrowrl.run_actor(hub.actor_url)
