"""What the tests of weight sync share: a model's steps as folders, and processes that end with a
test."""

import contextlib
import shutil
import subprocess

import pytest

import checkpoints
import command
from cluster import Follow, Hub, Process, wait_for
from proxy import Proxy

SIDE_FILES = {"config.json": b'{"model_type": "test"}'}
SMALL = {"a": ("BF16", (300, 200)), "b": ("F32", (300,)), "c": ("I64", (50,))}
LARGE = {"a": ("BF16", (2048, 1024)), "b": ("BF16", (2048, 1024))}


def save_steps(folder, specs, count, seed=0, share=0.02):
    return [
        checkpoints.save_folder(folder / f"step-{i}", tensors, shards=2, files=SIDE_FILES)
        for i, tensors in enumerate(checkpoints.models(specs, count, seed, share))
    ]


def save_unrelated(folder, specs, count):
    """Each delta is about as large as an anchor."""
    return [save_steps(folder / str(seed), specs, 1, seed)[0] for seed in range(count)]


def assert_same(folder, checkpoint):
    assert checkpoints.load(folder) == checkpoints.load(checkpoint)
    assert checkpoints.side_files(folder) == checkpoints.side_files(checkpoint)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def stored(hub, number, ending):
    return hub.folder / "versions" / f"{number:012}.{ending}"


class Lab(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def hub(self, *flags, name="run", steps=(), **options):
        hub = self.enter_context(Hub(self.folder / name, *flags, **options))
        for step in steps:
            hub.publish(step)
        return hub

    def follow(self, name, url, *flags, **options):
        return self.enter_context(Follow(self.folder / name, url, *flags, **options))

    def start(self, name, *arguments, **options):
        return self.enter_context(Process(self.folder / f"{name}.log", *arguments, **options))

    def proxy(self, port):
        return self.enter_context(Proxy(port))

    def assert_reaches(self, follower, number, checkpoint):
        follower.wait_for_version(number)
        assert_same(follower.current, checkpoint)

    def assert_exports(self, hub, number, checkpoint):
        out = self.folder / "exported"
        command.run("export", number, "-o", out, "--hub", hub.actor_url)
        assert_same(out, checkpoint)
        shutil.rmtree(out)


def wait_for_follower(hub, name, **fields):
    """Returns the follower's status, once it has these values."""

    def found():
        status = hub.followers().get(name, {})
        return status if status and fields.items() <= status.items() else None

    return wait_for(found, f"{name} to have {fields}")


@pytest.fixture
def lab(tmp_path):
    """Also checks that no log holds a token."""
    with Lab(tmp_path) as made:
        yield made
    tokens = [url.read_text()[10:42] for url in tmp_path.glob("*/*.url")]
    for log in tmp_path.glob("*.log"):
        assert not [token for token in tokens if token in log.read_text()], log


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Steps of 120 kB."""
    return save_steps(tmp_path_factory.mktemp("small"), SMALL, 12)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Steps of 8 MB."""
    return save_steps(tmp_path_factory.mktemp("large"), LARGE, 4)
