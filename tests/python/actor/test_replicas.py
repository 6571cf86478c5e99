"""`sparrow actor --replicas`, --wait-for-hub and --health, with real processes."""

import http.client
import json
import os
import shutil
import signal
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sparrowrl
import tiny
from cluster import Hub, Process, free_port, wait_for
from sparrowrl.engines._hosted.affinity import Affinity, blocks_of
from sparrowrl.engines._hosted.devices import share_devices

ENGINE = """
import json, os, pathlib, subprocess, time, sparrowrl
from clocks import ClockEngine

class Engine(ClockEngine):
    def __init__(self, folder):
        super().__init__(folder)
        if pathlib.Path("cannot-build").exists():
            raise OSError("no such GPU")
        self.worker = subprocess.Popen(["sleep", "600"])

    def activate(self, update):
        if pathlib.Path(f"tear-{os.getpid()}").exists():
            self.weights["time"][0] = 99
            raise RuntimeError("torn")
        for tensor in update.tensors.values():
            for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
                start, stop = (int(each, 16) for each in line.split()[0].split("-"))
                if start <= tensor.data_ptr() < stop:
                    self.inode = int(line.split()[4])
        super().activate(update)

    def generate(self, job):
        pathlib.Path(f"running-{job.prompt}-{os.getpid()}").touch()
        while pathlib.Path(f"hold-{job.prompt}").exists():
            time.sleep(0.01)
        about = {"pid": os.getpid(), "worker": self.worker.pid, "inode": self.inode}
        return [sparrowrl.Rollout(**vars(self.sample(job)) | {"fields": about})]
"""


class Host:
    """An actor of two replicas, whose engines obey files in its folder."""

    def __init__(self, folder, hub, run):
        self.folder, self.run, self.port = folder, run, free_port()
        (folder / "own.py").write_text(ENGINE)
        flags = "--engine", "own:Engine", "--replicas", 2, "--health", self.port, "--name", "host"
        self.actor = Process(
            folder / "actor.log", "actor", "--hub", hub.actor_url, *flags, cwd=folder
        )

    def hold(self, name):
        """Starts a job that stays in its engine. Returns its future and its replica's process."""
        (self.folder / f"hold-{name}").touch()
        future = self.run.generate(job(name))
        [mark] = wait_for(lambda: list(self.folder.glob(f"running-{name}-*")), name, 120)
        mark.unlink()
        return future, int(mark.name.rpartition("-")[2])

    def release(self, name, future):
        (self.folder / f"hold-{name}").unlink()
        [rollout] = future.result().rollouts
        assert rollout.completion_tokens == (future.result().version,)
        return {"version": future.result().version, **rollout.fields}

    def both(self):
        """What each replica says of itself, once both serve."""
        wait_for(lambda: health(self.port)[1].get("replicas") == 2, "two replicas", 120)
        held = {name: self.hold(name)[0] for name in "ab"}
        return [self.release(name, future) for name, future in held.items()]


@pytest.fixture
def host(hub, clock, start, tmp_path):
    # With one attempt, a job that a failure sent back to the hub would be dropped.
    with sparrowrl.Trainer(hub.trainer_url, clock, files={}, max_attempts=1, timeout=120) as run:
        made = Host(tmp_path, hub, run)
        with made.actor:
            yield made
        print(made.actor.log)


def job(prompt):
    return sparrowrl.Job(prompt=prompt, samples=1, max_new_tokens=4, seed=0)


def health(port, path="/readyz"):
    with (
        suppress(ConnectionError),
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection,
    ):
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, json.load(answer)
    return None, {}


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_replicas_share_one_copy_and_each_that_fails_is_replaced(hub, host, clock):
    first, second = host.both()
    assert first["pid"] != second["pid"]
    files = Path(f"/proc/{host.actor.process.pid}/fd").iterdir()
    held = {each.stat().st_ino for each in files if "memfd" in str(each.readlink())}
    assert first["inode"] == second["inode"] in held
    assert list(hub.followers()) == ["host"]
    clock.publish(host.run)
    assert [each["version"] for each in host.both()] == [1, 1]

    # Its job moves to the other replica, and it comes back with no new version to wait for.
    (lost, victim), (kept, survivor) = host.hold("lost"), host.hold("kept")
    os.kill(victim, signal.SIGKILL)
    assert host.release("kept", kept)["pid"] == survivor
    assert host.release("lost", lost)["version"] == 1
    [worker] = (each["worker"] for each in (first, second) if each["pid"] == victim)
    wait_for(lambda: not is_running(worker), "the replica's own worker to end")
    again = host.both()
    assert {each["pid"] for each in again} - {survivor, victim}
    assert [each["version"] for each in again] == [1, 1]

    # One whose update fails makes nothing more, and a replacement that cannot start is retried.
    (host.folder / f"tear-{survivor}").touch()
    (host.folder / "cannot-build").touch()
    clock.publish(host.run)
    assert host.release("after", host.hold("after")[0])["version"] == 2
    host.actor.wait_for_log("OSError: no such GPU")
    assert health(host.port) == (200, {"state": "ready", "version": 2, "replicas": 1})
    (host.folder / "cannot-build").unlink()
    clock.publish(host.run)
    last = host.both()
    assert [each["version"] for each in last] == [3, 3]
    assert survivor not in [each["pid"] for each in last]
    assert host.actor.log.count("building an engine") == 1

    host.actor.kill()
    left = [each[kind] for each in last for kind in ("pid", "worker")]
    wait_for(lambda: not any(map(is_running, left)), "no process to keep a GPU")


def test_a_notice_of_preemption_hands_the_replicas_jobs_back(host, add_actor):
    future, replica = host.hold("job")
    host.actor.stop()
    assert not is_running(replica)
    add_actor(name="other")
    assert future.result().actor == "other"


def test_real_engines_serve_each_version_after_waiting_for_their_hub(start, tmp_path):
    folder, port, url = tmp_path / "hub", free_port(), tmp_path / "copied.url"
    with Hub(folder) as hub:
        hub.stop()
        flags = "--replicas", 2, "--health", port, "--wait-for-hub", 300, "--timeout", 1
        with Process(tmp_path / "actor.log", "actor", "--hub", f"@{url}", *flags) as actor:
            actor.wait_for_log("there is no URL in")
            shutil.copy(folder / "actor.url", url)
            assert health(port) == (
                503,
                {"state": "waiting for the hub", "version": None, "replicas": 0},
            )
            assert health(port, "/healthz")[0] == 200
            hub.start()
            model = tiny.make_model()
            with sparrowrl.Trainer(hub.trainer_url, model, tokenizer=tiny.make_tokenizer()) as run:
                for _ in range(3):
                    for future in [run.generate(job([token])) for token in range(1, 9)]:
                        [each] = future.result().rollouts
                        tokens = torch.tensor([*each.prompt_tokens, *each.completion_tokens])
                        own = sparrowrl.token_logprobs(
                            model(tokens[None]).logits[0, :-1], tokens[1:]
                        )
                        torch.testing.assert_close(
                            own, torch.tensor(each.logprobs), rtol=0, atol=1e-4
                        )
                    model.model.norm.weight.detach()[:8] *= 2
                    run.publish()
            assert health(port)[0] == 200
            hub.stop()
            wait_for(lambda: health(port)[0] == 503, "the lost hub to show")
            actor.stop()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_cancelled_job_stops_in_its_engine(hub, start, tmp_path, replicas):
    model = tiny.make_model(max_position_embeddings=10**7)
    flags = "--hub", hub.actor_url, "--replicas", replicas, "--name", "a"
    with (
        Process(tmp_path / "actor.log", "actor", *flags) as actor,
        sparrowrl.Trainer(hub.trainer_url, model, tokenizer=tiny.make_tokenizer()) as run,
    ):
        # With tied weights, a random model repeats its last token for ever.
        endless = run.generate(replace(job([7]), max_new_tokens=10**6, temperature=0))
        wait_for(lambda: hub.followers().get("a", {}).get("leases"), "the job to start", 120)
        assert endless.cancel()
        actor.wait_for_log("which the hub has taken back")
        assert run.generate(job([7])).result().rollouts
        assert "failed" not in actor.log


def test_waiting_for_a_hub_ends(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        hub.stop()
        options = {"wait_for_hub": 1.5, "connect_timeout": 0.2}
        with pytest.raises(sparrowrl.UnreachableError):
            sparrowrl.run_actor(hub.actor_url, **options)
    with pytest.raises(sparrowrl.FileError, match="missing"):
        sparrowrl.run_actor(f"@{tmp_path / 'missing'}", wait_for_hub=0.1)
    with pytest.raises(sparrowrl.InvalidError, match="URL"):
        sparrowrl.run_actor("sparrow://typo", wait_for_hub=3600)


def test_each_replica_gets_an_equal_share_of_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 6,GPU-a,1,0")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in share_devices(2)] == ["7,6", "GPU-a,1"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in share_devices(4)] == list("0123")
    with pytest.raises(sparrowrl.InvalidError, match="6 replicas need a GPU each"):
        share_devices(6)


@pytest.mark.parametrize(
    "form",
    [tuple, lambda n: "word".join(map(str, n)), lambda n: [{"content": str(each)} for each in n]],
)
def test_a_later_turn_finds_the_replica_of_its_own_conversation(form):
    shared, affinity = list(range(100)), Affinity()
    turns = [[*shared, *range(start, start + 100)] for start in (1000, 2000)]
    for replica, turn in enumerate(turns):
        affinity.note(blocks_of(form(turn)), replica)
    assert [affinity.best(blocks_of(form(turn + shared))) for turn in turns] == [0, 1]
    assert affinity.best(blocks_of(form(turns[0][::-1]))) is None
