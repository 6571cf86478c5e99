import os

import pytest
from report import note

from cluster import Hub


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: has no meaning on a CPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and os.environ["KIT_DEVICE"] != "cuda":
        pytest.skip("it needs a GPU")


def pytest_terminal_summary(terminalreporter):
    stats = terminalreporter.stats
    kinds = [kind for kind in ("passed", "failed", "error", "skipped") if kind in stats]
    note(f"Tests: {', '.join(f'{len(stats[kind])} {kind}' for kind in kinds) or 'none'}.")


@pytest.fixture
def device():
    return os.environ["KIT_DEVICE"]


@pytest.fixture
def size():
    return os.environ["KIT_SIZE"]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub", "--http", "127.0.0.1:0") as running:
        yield running
