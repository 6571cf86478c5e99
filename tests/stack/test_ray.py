"""A fleet on a real local Ray cluster, in a network namespace that has only loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sparrowrl
from clocks import make_clock, prompts, true_versions
from cluster import Hub, wait_for
from command import ROOT

ON_THE_CPU = {"num_cpus": 1}

ENGINE = """
import os, time
from dataclasses import replace
from pathlib import Path
from clocks import ClockEngine

class Engine(ClockEngine):
    def __init__(self, folder, *, marks):
        super().__init__(folder)
        self.marks = Path(marks)
        (self.marks / f"built-{os.getpid()}").touch()

    def generate(self, job):
        held = self.marks / f"held-{job.prompt}"
        if job.fields.get("hold") and not held.is_symlink():
            held.symlink_to(str(os.getpid()))
            time.sleep(3600)
        return [replace(each, fields={"process": os.getpid()}) for each in super().generate(job)]

    def close(self):
        (self.marks / f"closed-{os.getpid()}").touch()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Ray has no authentication: run this under tools/loopback-only"
    home = tmp_path_factory.mktemp("home")
    (home / "marked.py").write_text(ENGINE)
    # Without this file Ray asks clouds' metadata services where it is, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    folders = (home, ROOT / "python", ROOT / "tests" / "helpers")
    # Ray's sockets need a shorter path than pytest's.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short:
        patch.setenv("HOME", str(home))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # This makes the node's address 127.0.0.1, with no search for a route to the internet.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        small = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
        # The workers inherit this, as they do from a script's `ray start &`.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray.init(address="local", include_dashboard=False, _temp_dir=short, **small)
        signal.signal(signal.SIGINT, previous)
        yield
        ray.shutdown()


@pytest.fixture
def own_hub(tmp_path):
    with Hub(tmp_path / "hub") as running:
        yield running


def processes(marks, kind):
    return {int(path.name.partition("-")[2]) for path in marks.glob(f"{kind}-[0-9]*")}


def holder(marks, prompt):
    link = marks / f"held-{prompt}"
    wait_for(link.is_symlink, "an actor to start the job", 300)
    return int(link.readlink().name)


def test_bad_arguments_are_refused_and_start_no_cluster(monkeypatch):
    script = """if True:
        import pytest, ray
        from sparrowrl import InvalidError
        from sparrowrl.integrations.ray import Fleet
        for options, words in [
            ({"size": 0}, "size is an integer"),
            ({"size": 1, "regoin": "x"}, "no option regoin"),
            ({"size": 1, "rollout": print}, "by name"),
            ({"size": 1}, "call ray.init"),
        ]:
            with pytest.raises(InvalidError, match=words):
                Fleet("@absent", **options)
        assert not ray.is_initialized()
    """
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_killed_worker_is_replaced_and_closing_is_clean(cluster, own_hub, tmp_path, caplog):
    from sparrowrl.integrations.ray import Fleet

    clock = make_clock()
    engine = {"engine": "marked:Engine", "engine_options": {"marks": str(tmp_path)}}
    with (
        sparrowrl.Trainer(own_hub.trainer_url, clock, files={}, timeout=300, lease=2) as run,
        Fleet(own_hub.actor_url, size=2, ray_options=ON_THE_CPU, **engine) as fleet,
        ThreadPoolExecutor(1) as pool,
    ):

        def all_at(version):
            active = {name: each["active"] for name, each in own_hub.followers().items()}
            return active == {"ray-0": version, "ray-1": version}

        wait_for(lambda: all_at(0), "both actors", 300)
        rows = [{"prompt": "doomed", "hold": True}]
        batch = pool.submit(next, run.batches(rows, size=1, group=1))
        killed = holder(tmp_path, "doomed")
        os.kill(killed, signal.SIGKILL)
        [group] = batch.result()
        assert group.rollouts[0].fields["process"] != killed

        clock.publish(run)
        wait_for(lambda: all_at(1), "the replacement", 300)
        assert true_versions(next(run.batches(prompts(8), size=8, group=1, max_lag=0))) == {1}
        assert caplog.text.count("replacing it") == 1
        with pytest.raises(sparrowrl.WaitTimeoutError):
            fleet.wait(timeout=0)

        fleet.close()
        fleet.wait(timeout=0)
        assert len(processes(tmp_path, "built")) == 3
        assert processes(tmp_path, "closed") == processes(tmp_path, "built") - {killed}
        wait_for(lambda: not own_hub.followers(), "the actors to be gone")


def test_a_wrong_token_ends_the_fleet(cluster, own_hub):
    from sparrowrl.integrations.ray import Fleet

    rest = Path(own_hub.actor_url[1:]).read_text().strip().partition("@")[2]
    url = f"sparrow://{'0' * 32}@{rest}"
    with (
        Fleet(url, size=1, engine="clocks:ClockEngine", ray_options=ON_THE_CPU) as fleet,
        pytest.raises(sparrowrl.DeniedError, match="token"),
    ):
        fleet.wait(timeout=300)
