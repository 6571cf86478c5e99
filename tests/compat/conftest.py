import subprocess
from pathlib import Path

import pytest

from releases import NEW, OLD
from sync_lab import lab, small  # noqa: F401


@pytest.fixture(params=[OLD, NEW], ids=lambda release: f"{release.name}-hub")
def hub_release(request):
    return request.param


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """C programs built against the old release. Each start decides which library they load."""
    folder = tmp_path_factory.mktemp("programs")
    sources = {
        "actor": OLD.root / "examples" / "actor.c",
        "trainer": OLD.root / "tests" / "soak" / "job_trainer.c",
        "part": Path(__file__).with_name("part.c"),
    }
    flags = [f"-I{OLD.root}/include", f"-L{OLD.root}/build", "-lsparrow"]
    for name, source in sources.items():
        subprocess.run(["cc", source, "-o", folder / name, *flags], check=True, timeout=120)
    return folder
