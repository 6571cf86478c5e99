import pytest
from bucket_lab import BucketLab

from s3_store import KEY_ID, SECRET, Store
from sync_lab import large, small  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: waits out real timeouts, or starts PyTorch ranks")


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture
def lab(tmp_path, store):
    """Also checks that no log holds a key or a link."""
    with BucketLab(tmp_path, store) as made:
        yield made
    for log in tmp_path.glob("*.log"):
        text = log.read_text()
        assert not [each for each in (KEY_ID, SECRET, "X-Amz", "session-token") if each in text]
