"""Includes run one way, in the order of the architecture's tables, and calls make no circles."""

import graphlib
import re

import pytest

from command import ROOT

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def code_of(path):
    return re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.S)


@pytest.mark.parametrize(
    ("parent", "known_use"),
    [("", ("hub", "store", "storage.h")), ("hub/", ("serve", "mirror", "state.h"))],
)
def test_a_folder_includes_only_from_those_before_it(parent, known_use):
    layers = re.findall(rf"^\| `src/{parent}(\w+)/` \|", ARCHITECTURE, re.M)
    folder = ROOT / "src" / parent
    assert sorted(layers) == sorted(each.name for each in folder.iterdir() if each.is_dir())
    uses = {
        (layer, used, path.name)
        for layer in layers
        for path in (folder / layer).rglob("*.[ch]")
        for used in re.findall(rf'^#\s*include ["<]{parent}([^/">]+)', code_of(path), re.M)
        if used in [*layers, ".."] or parent
    }
    assert known_use in uses
    assert not [use for use in uses if use[1] not in layers[: layers.index(use[0]) + 1]]


@pytest.mark.parametrize("layer", ["protocol", "store", "delivery", "client", "hub"])
def test_no_files_call_each_other_in_a_circle(layer):
    sources = {path: code_of(path) for path in (ROOT / "src" / layer).rglob("*.c")}
    defined_in = {
        name: path
        for path, code in sources.items()
        for name in re.findall(r"^(?!static)\w[^;=(]*?\b(\w+)\([^;{]*\) \{$", code, re.M)
    }
    calls = {
        path: {defined_in[word] for word in re.findall(r"\w+", code) if word in defined_in} - {path}
        for path, code in sources.items()
    }
    assert set(defined_in.values()) == set(sources)
    graphlib.TopologicalSorter(calls).prepare()


@pytest.mark.parametrize(
    "pattern", ["protocol/*", "delivery/*", "ledger/*", "store/catalog.*", "store/retention.*"]
)
def test_a_core_has_no_sockets_clock_or_disk(pattern):
    paths = list((ROOT / "src").glob(pattern))
    effects = r"\b(?:clock_ms|(?:file|path|folder|blobs|store|conn|loop)_\w+)\("
    assert paths
    assert [
        (path.name, found) for path in paths for found in re.findall(effects, code_of(path))
    ] == []
