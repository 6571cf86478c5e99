"""One copy of the weights, and nothing that grows with the number of versions."""

import contextlib
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np

import checkpoints
import command
from cluster import wait_for
from sync_lab import wait_for_follower

MIB = 1 << 20
TENSOR_ELEMENTS = 8 * MIB


def status_number(process, field):
    lines = Path(f"/proc/{process.process.pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1])


def write_model(path, tensor, model_mib):
    """Every tensor has the same contents, which the codec cannot know."""
    count, size = model_mib * MIB // tensor.nbytes, tensor.nbytes
    entry = {"dtype": "BF16", "shape": [tensor.size]}
    header = {f"t{i}": entry | {"data_offsets": [i * size, (i + 1) * size]} for i in range(count)}
    with checkpoints.save_raw(path, header).open("ab") as file:
        for _ in range(count):
            file.write(tensor)


def publish_and_measure(hub, path):
    """The peak is read while the child lives: the one that wait() tells includes the parent's."""
    line = [command.SPARROW, "publish", path, "--hub", hub.trainer_url, "--threads", "8"]
    peak = 0
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as publisher:
        status = Path(f"/proc/{publisher.pid}/status")
        while publisher.poll() is None:
            fields = dict(row.split(":", 1) for row in status.read_text().splitlines())
            peak = max(peak, int(fields.get("VmHWM", "0").split()[0]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                publisher.wait(0.01)
    assert publisher.returncode == 0
    return peak


def peaks_in_mib(lab, model_mib, dense):
    """Of a hub, a follower and each publisher, over a first version and a step."""
    random = np.random.default_rng(0)
    first = (random.normal(0, 0.02, TENSOR_ELEMENTS).astype("<f4").view("<u4") >> 16).astype("<u2")
    second = first ^ (random.random(TENSOR_ELEMENTS) < (1 if dense else 0.02))
    hub = lab.hub("--threads", 8)
    follower = lab.follow("f", hub.actor_url, "--threads", 8)
    path = lab.folder / "model.safetensors"
    peaks = {}
    for number, tensor in enumerate([first, second]):
        write_model(path, tensor, model_mib)
        peaks[f"publisher {number}"] = publish_and_measure(hub, path)
        said = f"version {number}: "
        wait_for(lambda said=said: said in follower.log, said, seconds=600)
    assert command.digest(follower.current) == command.digest(path)
    peaks |= {"hub": status_number(hub, "VmHWM"), "follower": status_number(follower, "VmHWM")}
    lab.close()
    for folder in (hub.folder / "versions", follower.folder):
        shutil.rmtree(folder)
    path.unlink()
    return {name: kib // 1024 for name, kib in peaks.items()}


def assert_one_copy(peaks, model_mib):
    print(f"\npeaks in MiB, for a model of {model_mib}: {peaks}")
    assert all(model_mib < peak <= 1.15 * model_mib + 128 for peak in peaks.values()), peaks


def test_each_process_holds_one_copy(lab):
    """At this size, a second copy is above the bound."""
    assert_one_copy(peaks_in_mib(lab, 192, dense=False), 192)


def usage(process):
    descriptors = len(list(Path(f"/proc/{process.process.pid}/fd").iterdir()))
    return descriptors, status_number(process, "Threads"), status_number(process, "VmRSS")


def test_usage_stays_flat_with_a_stalled_receiver(lab, small):
    hub = lab.hub()
    relay = lab.follow("relay", hub.actor_url, "--region", "r", "--relay", "127.0.0.1:0")
    stalled = [lab.follow(name, hub.actor_url, "--region", name) for name in "rs"]
    wait_for_follower(hub, "r", relay="relay")
    wait_for_follower(hub, "s", streams=8)
    for follower in stalled:
        follower.process.send_signal(signal.SIGSTOP)
    samples = []
    for number in range(64):
        hub.publish(small[number % len(small)], "--seed", small[(number - 1) % len(small)])
        relay.wait_for_version(number)
        samples.append([usage(hub), usage(relay)])
    # By then the relay keeps as many deltas as it may.
    early, late = np.median(samples[30:36], axis=0), np.median(samples[-6:], axis=0)
    assert (late - early <= [2, 0, 2048]).all(), (early, late)
    for follower in stalled:
        follower.process.send_signal(signal.SIGCONT)
        lab.assert_reaches(follower, 63, small[63 % len(small)])
