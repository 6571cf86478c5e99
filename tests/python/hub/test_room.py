"""A follower says what will not fit when its download begins, and not when it ends."""

import subprocess

import pytest

import command
from sync_lab import assert_same, save_steps, stored

MIB = 1 << 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """64 MiB."""
    specs = {f"t{index}": ("BF16", (2048, 1024)) for index in range(16)}
    return save_steps(tmp_path_factory.mktemp("model"), specs, 1)[0]


def follow_in_a_container(hub, folder, *, limit, used=0):
    """The command sees the files of a control group with this limit, in either version."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    script = f"""mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory &&
        echo {limit} | tee memory.max >memory/memory.limit_in_bytes &&
        echo anon {used} >memory.stat && echo total_rss {used} >memory/memory.stat"""
    if subprocess.run([*unshare, script], capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    line = [*unshare, f'{script} && exec "$@"', "-", command.SPARROW, "follow", "--dir", folder]
    line += ["--hub", hub.actor_url, "--until", "0"]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


def test_a_model_above_the_containers_limit_is_refused(lab, model):
    hub = lab.hub(steps=[model])
    done = follow_in_a_container(hub, lab.folder / "f", limit=60 * MIB)
    assert done.returncode == 1
    assert "the model takes 67.1 MB of RAM" in done.stderr
    assert "its container or control group allows 62.9 MB" in done.stderr


@pytest.mark.parametrize(("used", "warns"), [(0, False), (900 * MIB, True)])
def test_ram_that_others_hold_gives_a_warning(lab, model, used, warns):
    hub = lab.hub(steps=[model])
    done = follow_in_a_container(hub, lab.folder / "f", limit=1024 * MIB, used=used)
    assert done.returncode == 0
    assert ("may not fit in RAM" in done.stderr) == warns
    assert_same(lab.folder / "f" / "current", model)


def test_a_download_that_cannot_fit_is_refused_with_both_sizes(lab, model, small_disk):
    hub = lab.hub(steps=[model])
    assert stored(hub, 0, "anchor").stat().st_size > 32 * MIB
    said = command.failure("export", 0, "-o", small_disk / "out", "--hub", hub.actor_url)
    assert "No space left on device for a download of " in said
    assert f"there is room for 2.1 MB at {small_disk}" in said
    assert not list(small_disk.iterdir())


def test_follow_warns_that_its_two_models_may_not_fit(lab, small_disk):
    [model] = save_steps(lab.folder, {"t": ("BF16", (1024, 512))}, 1)
    hub = lab.hub(steps=[model])
    done = command.run("follow", "--dir", small_disk / "f", "--hub", hub.actor_url, "--until", 0)
    assert "may not fit on disk: it needs about 2.8 MB" in done.stderr
