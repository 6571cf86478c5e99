import shutil

import pytest

from places import ROOT, BareSystem


@pytest.fixture(scope="session")
def wheel():
    [built] = ROOT.glob("dist/sparrowrl-*.whl")
    return built


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    system = BareSystem(tmp_path_factory.mktemp("bare") / "root")
    yield system
    shutil.rmtree(system.folder)
