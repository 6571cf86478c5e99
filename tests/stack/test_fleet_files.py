"""Each file of examples/fleet: its own tool checks it, and its commands run an actor for real."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from fleet_images import BUILT, FLEET, TASK

import sparrowrl
import tiny
from cluster import Hub, Process, free_port, wait_for
from command import ROOT, SPARROW

JOB = sparrowrl.Job(prompt="a", samples=1, max_new_tokens=2, seed=0)
PACKAGES = sysconfig.get_path("purelib")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use tools/loopback-only"
    monkeypatch.setenv("HOME", str(tmp_path))
    with Hub(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def url(hub):
    return (hub.folder / "actor.url").read_text().strip()


@pytest.fixture
def run(hub):
    options = {"tokenizer": tiny.make_tokenizer(), "timeout": 180}
    with sparrowrl.Trainer(hub.trainer_url, tiny.make_model(), **options) as opened:
        yield opened


def output_of(*line, **options):
    line = list(map(str, line))
    ended = subprocess.run(
        line, check=True, stdout=subprocess.PIPE, text=True, timeout=120, **options
    )
    return ended.stdout


@contextmanager
def contained(image, line, log, secrets, **variables):
    """Runs `line` as a container's first process. Yields it, and that process's id here."""
    root = BUILT / image
    for name in ("lent", "run/sparrow"):
        (root / name).mkdir(exist_ok=True)
    mounts = {"/dev": "dev", PACKAGES: "lent", secrets: "run/sparrow"}
    script = "".join(
        f"mount --rbind {shlex.join([str(a), str(root / b)])}; " for a, b in mounts.items()
    )
    isolated = (
        "--pid",
        "--kill-child",
        f"--mount-proc={root}/proc",
        "sh",
        "-ec",
        script + 'exec "$@"',
    )
    variables |= {
        "HOME": "/root",
        "PATH": "/usr/local/bin:/usr/sbin:/usr/bin",
        "PYTHONPATH": "/lent",
    }
    inside = "-", "chroot", root, *line
    with Process(log, *isolated, *inside, program="unshare", env=variables) as running:
        children = Path(f"/proc/{running.process.pid}/task/{running.process.pid}/children")
        try:
            yield running, int(wait_for(children.read_text, "the container to start"))
        finally:
            print(running.log)


def assert_secret(url, *texts):
    """It is on no command line of this machine, and in none of `texts`."""
    lines = []
    for each in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            lines.append(each.read_text(errors="replace"))
    token = url.removeprefix("sparrow://").partition("@")[0]
    assert not [text for text in (*lines, *texts) if token in text]


def status_of(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as answer:
        return answer.status


@pytest.mark.parametrize("started_by", ["docker", "kubernetes"])
def test_the_image_waits_for_its_secret_works_and_leaves_on_sigterm(
    hub, url, run, tmp_path, started_by
):
    config = json.loads((BUILT / "docker.json").read_text())
    pod = yaml.safe_load((FLEET / "kubernetes.yaml").read_text())["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert container["volumeMounts"][0]["mountPath"] == "/run/sparrow"
    probes = {name: each["httpGet"] for name, each in container.items() if name.endswith("Probe")}
    arguments = container["args"] if started_by == "kubernetes" else config["Cmd"] or []
    line = *config["Entrypoint"], *arguments, "--engine=transformers"
    (secrets := tmp_path / "secrets").mkdir()
    with contained("docker", line, tmp_path / "actor.log", secrets) as (actor, first):
        wait_for(lambda: status_of(**probes["startupProbe"]), "the startup probe")
        output_of(
            "chroot",
            BUILT / "docker",
            *config["Healthcheck"]["Test"][1:],
            env={"PATH": "/usr/sbin:/usr/bin"},
        )
        assert not status_of(**probes["readinessProbe"])
        (secrets / "actor.url").write_text(url)
        assert run.generate(JOB).result().version == 0
        assert [status_of(**each) for each in probes.values()] == [200] * 3
        assert_secret(url, actor.log, json.dumps(config))
        os.kill(first, signal.SIGTERM)
        assert actor.process.wait(pod["terminationGracePeriodSeconds"]) == 0
        assert actor.log.endswith("stopped\n")
    assert not list((BUILT / "docker/src").glob("build")) + list(
        (BUILT / "docker/src").rglob("*.url")
    )


def test_a_kubernetes_api_server_takes_the_manifest_and_its_secret(hub, tmp_path):
    programs, (api, store, peers) = ROOT / "build/kubernetes/bin", (free_port() for _ in range(3))
    output_of("openssl", "genrsa", "-out", tmp_path / "key")
    (tmp_path / "tokens").write_text("test,tester,1,system:masters\n")
    etcd = f"""--data-dir={tmp_path}/etcd --listen-peer-urls=http://127.0.0.1:{peers}
        --listen-client-urls=http://127.0.0.1:{store} --advertise-client-urls=http://127.0.0.1:{store}"""
    # It refuses to advertise loopback, and never uses the address that it is given here.
    server = f"""--etcd-servers=http://127.0.0.1:{store} --cert-dir={tmp_path} --secure-port={api}
        --bind-address=127.0.0.1 --advertise-address=192.0.2.1 --endpoint-reconciler-type=none
        --service-account-issuer=test --service-account-key-file={tmp_path}/key
        --service-account-signing-key-file={tmp_path}/key --token-auth-file={tmp_path}/tokens"""

    def kubectl(*line):
        access = f"--server=https://127.0.0.1:{api}", "--token=test", "--insecure-skip-tls-verify"
        with suppress(subprocess.CalledProcessError):
            return output_of(programs / "kubectl", *access, *line, cwd=hub.folder)

    with (
        Process(tmp_path / "etcd.log", *etcd.split(), program=programs / "etcd"),
        Process(tmp_path / "api.log", *server.split(), program=programs / "kube-apiserver"),
    ):
        wait_for(lambda: kubectl("get", "namespace", "default"), "the API server", 120)
        assert kubectl("create", "secret", "generic", "sparrow-hub", "--from-file=actor.url")
        manifest = FLEET / "kubernetes.yaml"
        assert kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", manifest)
        stored = json.loads(kubectl("get", "deployment", "sparrow-actor", "-o", "json"))
        secret = stored["spec"]["template"]["spec"]["volumes"][0]["secret"]
        assert secret["defaultMode"] == 0o400
        held = json.loads(kubectl("get", "secret", secret["secretName"], "-o", "json"))
        assert list(held["data"]) == ["actor.url"]


def test_skypilot_reads_the_task_and_hides_its_secret(url):
    script = (
        "import os, sys, sky, yaml\n"
        "config = yaml.safe_load(open(sys.argv[1]))\n"
        "secrets = [('SPARROW_HUB', os.environ['URL'])]\n"
        "task = sky.Task.from_yaml_config(config, secrets_overrides=secrets)\n"
        "[resources] = task.resources\n"
        "print(resources.use_spot, task.secrets, task.envs)\n"
    )
    python = ROOT / "build/skypilot-venv/bin/python"
    variables = os.environ | {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "URL": url}
    shown = output_of(python, "-c", script, FLEET / "skypilot.yaml", cwd=BUILT, env=variables)
    assert shown.startswith("True {'SPARROW_HUB'")
    assert_secret(url, shown)


# Each cloud's path, the header that it requires, and its answers before and after a notice.
NOTICES = {
    "aws": (
        "/latest/meta-data/spot/instance-action",
        "X-aws-ec2-metadata-token: t",
        None,
        '{"action": "terminate"}',
    ),
    "google": (
        "/computeMetadata/v1/instance/preempted",
        "Metadata-Flavor: Google",
        "FALSE",
        "TRUE",
    ),
    "azure": (
        "/metadata/scheduledevents?api-version=2020-07-01",
        "Metadata: true",
        '{"Events": []}',
        '{"Events": [{"EventType": "Preempt"}]}',
    ),
}


@pytest.mark.parametrize("cloud", NOTICES)
def test_the_skypilot_task_passes_a_notice_on_and_does_not_end_its_job(url, run, tmp_path, cloud):
    path, header, *answers = NOTICES[cloud]
    noticed = threading.Event()

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            is_right = self.path == path and header in str(self.headers)
            self.answer(answers[noticed.is_set()] if is_right else None)

        def do_PUT(self):
            self.answer("t" if cloud == "aws" else None)

        def answer(self, text):
            self.send_response_only(200 if text else 404)
            self.end_headers()
            self.wfile.write((text or "").encode())

    with HTTPServer(("127.0.0.1", 0), Metadata) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        variables = {
            "SPARROW_HUB": url,
            "ENGINE": "transformers",
            "METADATA": f"http://127.0.0.1:{server.server_port}",
            "SKYPILOT_NUM_GPUS_PER_NODE": "1",
        }
        line = "bash", "-c", TASK["run"]
        task, _ = stack.enter_context(
            contained("skypilot", line, tmp_path / "log", tmp_path, **variables)
        )
        assert run.generate(JOB).result().version == 0
        assert_secret(url, task.log)
        assert "stopped" not in task.log
        noticed.set()
        task.wait_for_log("stopped")
        with pytest.raises(subprocess.TimeoutExpired):
            task.process.wait(5)


SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:1
PartitionName=spot Nodes=ALL Default=YES PriorityTier=1 GraceTime=5
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def test_slurm_runs_the_script_and_requeues_it_after_a_preemption(
    hub, url, run, tmp_path, monkeypatch
):
    settings = SLURM.format(host=socket.gethostname().partition(".")[0], folder=tmp_path)
    (tmp_path / "slurm.conf").write_text(settings)
    (tmp_path / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{SPARROW.parent}:/usr/sbin", prepend=os.pathsep)
    monkeypatch.setenv("SPARROW_PYTHON", sys.executable)
    monkeypatch.chdir(tmp_path)
    # Slurm resolves no IPv4 address unless the machine has one besides 127.0.0.1.
    output_of("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    with (
        Process(tmp_path / "controller.log", "-D", program="slurmctld") as controller,
        Process(tmp_path / "node.log", "-D", program="slurmd") as node,
    ):
        try:
            wait_for(lambda: "idle" in output_of("sinfo"), "Slurm's node")
            script = FLEET / "slurm.sh", hub.folder / "actor.url", "--engine", "transformers"
            output_of("sbatch", "--array=1-1", "--output=actor.log", *script)
            assert run.generate(JOB).result().actor.endswith("-1")
            assert_secret(url, output_of("scontrol", "show", "job"))
            output_of("sbatch", "--partition=urgent", "--gpus=1", "--mem=1G", "--wrap", "touch ran")
            wait_for((tmp_path / "ran").exists, "the urgent job", 120)
            assert " stopped\n" in (tmp_path / "actor.log").read_text()
            assert "Restarts=1" in output_of("scontrol", "show", "job", "1")
        finally:
            subprocess.run(["scancel", "--user=root"], timeout=60)
            print(
                controller.log, node.log, *(each.read_text() for each in tmp_path.glob("actor.log"))
            )
            wait_for(lambda: not output_of("squeue", "--noheader"), "the jobs to end")
