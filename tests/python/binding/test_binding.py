"""The binding itself: files, errors, the GIL, signals, and the life of a handle."""

import ctypes
import gc
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import command
import sparrowrl
from cluster import wait_for
from sparrowrl._binding import abi


@pytest.fixture
def steps(tmp_path):
    """Three checkpoints, each one element away from the last."""
    weight = torch.arange(1000).bfloat16()
    paths = [tmp_path / f"{index}.safetensors" for index in range(3)]
    for index, path in enumerate(paths):
        weight[index] = -1
        save_file({"w": weight}, path)
    return paths


def test_files_round_trip_and_agree_with_the_command(steps, tmp_path):
    deltas = [tmp_path / "1.delta", tmp_path / "2.delta"]
    stats = sparrowrl.diff(steps[0], steps[1], deltas[0])
    sparrowrl.diff(steps[1], steps[2], deltas[1], encoding="varint", threads=2)
    assert (stats.elements, stats.changed, stats.dense_bytes) == (1000, 1, 2000)
    assert stats.delta_bytes == deltas[0].stat().st_size
    assert stats.digest == sparrowrl.digest(steps[1]) == command.digest(steps[1])
    out = tmp_path / "out.safetensors"
    assert sparrowrl.apply(steps[0], deltas, out) == command.digest(steps[2])
    assert torch.equal(load_file(out)["w"], load_file(steps[2])["w"])


def test_an_anchor_needs_no_base(steps, tmp_path):
    sparrowrl.diff(None, steps[0], tmp_path / "anchor")
    assert sparrowrl.apply(None, tmp_path / "anchor", tmp_path / "out") == command.digest(steps[0])


def test_failures_are_typed(steps, tmp_path):
    delta, out = tmp_path / "delta", tmp_path / "out.safetensors"
    sparrowrl.diff(steps[0], steps[1], delta)
    with pytest.raises(sparrowrl.MismatchError):
        sparrowrl.apply(steps[2], delta, out)
    with pytest.raises(sparrowrl.FormatError):
        sparrowrl.apply(steps[0], steps[1], out)
    with pytest.raises(sparrowrl.FileError, match="absent"):
        sparrowrl.digest(tmp_path / "absent")
    with pytest.raises(sparrowrl.InvalidError, match="adaptive, varint, dense"):
        sparrowrl.diff(steps[0], steps[1], out, encoding="zip")
    with pytest.raises(sparrowrl.InvalidError, match="threads"):
        sparrowrl.digest(steps[0], threads=-1)
    with pytest.raises(sparrowrl.InvalidError, match="NUL"):
        sparrowrl.digest(f"{steps[0]}\0.old")
    assert not out.exists()


def test_checkpoints_need_no_torch(python, hub, steps):
    script = """if True:
        import sys, sparrowrl
        with sparrowrl.Publisher(sys.argv[1]) as publisher:
            publisher.publish(sys.argv[2])
            assert publisher.wait().digest == sparrowrl.digest(sys.argv[2])
        print(sorted({"torch", "transformers", "numpy"} & set(sys.modules)))
    """
    assert python(script, hub.trainer_url, steps[0]).communicate(timeout=60) == ("[]\n", "")


def test_a_call_releases_the_gil(hub, steps):
    """One unsliced C wait can end well only if Python code runs meanwhile, to publish."""
    with (
        sparrowrl.Follower(hub.actor_url) as follower,
        sparrowrl.Publisher(hub.trainer_url) as publisher,
        ThreadPoolExecutor(1) as pool,
    ):
        update = ctypes.POINTER(abi.spw_update)()
        waiting = pool.submit(follower._handle.call, "begin_update", 30_000, update)
        wait_for(lambda: follower._handle._users, "the call")
        time.sleep(0.2)  # to let it enter the call
        publisher.publish(steps[0])
        waiting.result()
        assert update.contents.version.contents.number == 0


def test_ctrl_c_ends_a_wait(python, hub):
    script = """if True:
        import sys, sparrowrl
        with sparrowrl.Follower(sys.argv[1]) as follower:
            print("waiting", flush=True)
            with follower.update():
                pass
    """
    process = python(script, hub.actor_url)
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def write_holes(path, size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    return path


def test_ctrl_c_cancels_a_file_call_and_leaves_nothing(python, tmp_path):
    holes = write_holes(tmp_path / "holes.safetensors", 200 * 2**30)
    script = "import sys, sparrowrl; sparrowrl.diff(None, *sys.argv[1:])"
    process = python(script, holes, tmp_path / "out.delta")
    wait_for(
        lambda: len(list(Path(f"/proc/{process.pid}/task").iterdir())) > 1, "the work's thread"
    )
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert list(tmp_path.iterdir()) == [holes]


def test_ctrl_c_cancels_the_reading_of_a_checkpoint(python, hub, steps):
    script = """if True:
        import signal, sys, threading, sparrowrl
        from sparrowrl._binding import interruptible

        class InterruptsFirst(threading.Event):
            def is_set(self):
                signal.raise_signal(signal.SIGINT)
                return self.wait(60)

        with sparrowrl.Publisher(sys.argv[1]) as publisher:
            interruptible.Event = InterruptsFirst
            try:
                publisher.publish(sys.argv[2])
            except KeyboardInterrupt:
                interruptible.Event = threading.Event
                print(publisher.wait(), publisher.publish(sys.argv[2]))
    """
    assert python(script, hub.trainer_url, steps[0]).communicate(timeout=90) == ("None 0\n", "")


def test_a_followers_seed_is_not_taken_for_a_random_one(hub):
    with pytest.raises(sparrowrl.InvalidError, match="checkpoint's path"):
        sparrowrl.run_actor(hub.actor_url, seed=0)


def test_a_wait_is_bounded(hub):
    with (
        sparrowrl.Follower(hub.actor_url) as follower,
        pytest.raises(sparrowrl.WaitTimeoutError, match="a new version"),
        follower.update(timeout=0.25),
    ):
        pass


@pytest.mark.parametrize("client", [sparrowrl.Publisher, sparrowrl.Follower])
def test_opening_reports_a_wrong_token_and_an_unreachable_hub(client, hub):
    url = Path(hub.trainer_url[1:]).read_text().strip()
    secret, _, rest = url.removeprefix("sparrow://").partition("@")
    with pytest.raises(sparrowrl.DeniedError, match="token"):
        client(url.replace(secret, "0" * len(secret)))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(sparrowrl.UnreachableError, match=address) as raised:
            client(url.replace(rest.partition("/")[0], address), connect_timeout=0.2)
    assert secret not in str(raised.value)


def test_the_librarys_log_goes_to_logging(hub, caplog):
    with sparrowrl.Follower(hub.actor_url):
        hub.stop()
        wait_for(lambda: "lost the hub" in caplog.text, "the log line")
    assert {record.name for record in caplog.records} == {"sparrowrl"}


def test_nothing_works_after_close(hub, steps):
    publisher, follower = sparrowrl.Publisher(hub.trainer_url), sparrowrl.Follower(hub.actor_url)
    for client in (publisher, follower, publisher, follower):
        client.close()
    for use in (publisher.wait, lambda: publisher.publish(steps[0]), lambda: follower.staged):
        with pytest.raises(sparrowrl.InvalidError, match="is closed"):
            use()


def test_close_ends_a_wait_on_another_thread(hub):
    follower = sparrowrl.Follower(hub.actor_url)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(follower.update(timeout=60).__enter__)
        wait_for(lambda: follower._handle._users, "the wait")
        follower.close()
        with pytest.raises(sparrowrl.InvalidError, match="is closed"):
            waiting.result()


def test_a_forgotten_follower_is_freed(hub):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    before = threads()
    follower = sparrowrl.Follower(hub.actor_url)
    its_threads = threads() - before
    assert its_threads
    del follower
    gc.collect()
    wait_for(lambda: not its_threads & threads(), "its threads to end")


def test_exit_and_fork_are_clean_with_clients_open(python, hub):
    script = """if True:
        import os, sys, threading, warnings, sparrowrl
        publisher, follower = sparrowrl.Publisher(sys.argv[1]), sparrowrl.Follower(sys.argv[2])
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        if os.fork() == 0:
            try:
                follower.staged
            except sparrowrl.InvalidError:
                follower.close()
                sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), follower.staged)

        def wait():
            try:
                follower.update().__enter__()
            except sparrowrl.InvalidError:
                pass
        threading.Thread(target=wait, daemon=True).start()
    """
    process = python(script, hub.trainer_url, hub.actor_url)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (0, "7 None\n")
    assert errors == "a publisher was never closed, so its last version may be lost\n"
