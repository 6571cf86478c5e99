"""Trainer and run_actor, through a real hub."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sparrowrl
import tiny
from cluster import wait_for
from command import ROOT
from sparrowrl._train import losses


class Clock(torch.nn.Module):
    """Its first weight is the version's number, so a rollout can prove which one made it."""

    def __init__(self):
        super().__init__()
        self.time = torch.nn.Parameter(torch.zeros(1000), requires_grad=False)

    def publish(self, run):
        self.time[0] += 1
        return run.publish()


class ClockEngine:
    def __init__(self, folder):
        self.weights = {}

    def write_tensor(self, name, tensor):
        self.weights[name] = tensor.clone()

    def write_patch(self, name, flat_indices, new_values):
        self.weights[name].index_copy_(0, flat_indices, new_values)

    def generate(self, jobs):
        return [[self.sample(job)] * job.samples for job in jobs]

    def sample(self, job):
        return sparrowrl.Rollout(
            prompt_tokens=[1],
            completion_tokens=[int(self.weights["time"][0])],
            logprobs=[-0.5],
            text=f"{job.prompt} {job.seed}",
            finish_reason="stop",
        )


def prompts(count):
    return [f"p{index}" for index in range(count)]


def true_versions(batch):
    """Checks each group's version against the weights that really made it."""
    assert all(group.rollouts[0].completion_tokens == (group.version,) for group in batch)
    return {group.version for group in batch}


@pytest.fixture
def add_actor(hub):
    stop, running = threading.Event(), []
    with ThreadPoolExecutor(4) as pool:

        def add(engine=ClockEngine, name="a"):
            options = {"engine": engine, "name": name, "stop": stop}
            running.append(pool.submit(sparrowrl.run_actor, hub.actor_url, **options))

        yield add
        stop.set()
    for actor in running:
        actor.result()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def run(hub, clock):
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, timeout=60) as opened:
        yield opened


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
        def generate(self, jobs):
            generated.release()
            return super().generate(jobs)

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
        def generate(self, jobs):
            [group] = super().generate(jobs)
            if jobs[0].prompt == "p1":
                raise RuntimeError("out of memory")
            if jobs[0].prompt == "p2":
                object.__setattr__(group[0], "logprobs", [float("nan")])
            return [group[:1] if jobs[0].prompt == "p3" else group]

    add_actor(Faulty)
    first, second = run.batches(prompts(6), size=5, group=2)
    assert [group.index for group in (*first, *second)] == [0, 4, 5]
    reasons = {each.prompt: each.reason for each in first.dropped}
    assert "out of memory" in reasons.pop("p1")
    assert "actor 'a' sent malformed rollouts" in reasons.pop("p2")
    assert reasons == {"p3": "actor 'a' sent 1 rollouts, not 2"}
    assert caplog.text.count("dropped prompt") == 3


def test_it_says_so_while_no_actor_is_there(run, add_actor, caplog):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, run.batches(prompts(1), size=1, group=1))
        wait_for(lambda: "no actor is ready" in caplog.text, "the warning")
        add_actor()
        assert len(waiting.result()[0]) == 1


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


def test_a_failed_update_takes_the_actor_out_of_service_until_it_heals(
    run, clock, add_actor, caplog
):
    class CannotPatch(ClockEngine):
        def write_patch(self, name, flat_indices, new_values):
            self.weights[name].fill_(99)
            raise RuntimeError("the loader broke")

    add_actor(CannotPatch)
    for version, batch in enumerate(run.batches(prompts(10), size=2, group=1, max_lag=0)):
        assert true_versions(batch) == {version}
        assert not batch.dropped
        clock.publish(run)
    assert "version 4: RuntimeError: the loader broke; out of service" in caplog.text


def test_an_engine_that_never_loads_ends_the_actor(hub, run):
    def build(folder):
        raise RuntimeError("no GPU")

    with pytest.raises(sparrowrl.SparrowError, match="version 0: RuntimeError: no GPU"):
        sparrowrl.run_actor(hub.actor_url, engine=build)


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


def test_sigterm_hands_a_running_job_back(hub, clock, python, add_actor):
    script = """if True:
        import sys, time, sparrowrl
        class Stuck:
            def write_tensor(self, name, tensor): pass
            def generate(self, jobs):
                print("generating", flush=True)
                time.sleep(3600)
        sparrowrl.run_actor(sys.argv[1], engine=lambda folder: Stuck())
    """
    stuck = python(script, hub.actor_url)
    # A failure would drop the job, and a lost lease would outlast the wait.
    options = {"max_attempts": 1, "lease": 3600, "timeout": 100}
    with (
        sparrowrl.Trainer(hub.trainer_url, clock, files={}, **options) as run,
        ThreadPoolExecutor(1) as pool,
    ):
        waiting = pool.submit(list, run.batches(["p"], size=1, group=1))
        assert stuck.stdout.readline() == "generating\n"
        stuck.send_signal(signal.SIGTERM)
        assert stuck.wait(60) == 0
        add_actor(name="heir")
        assert [group.actor for group in waiting.result()[0]] == ["heir"]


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
