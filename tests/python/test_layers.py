"""Includes run one way, through the folders of src/ in the order of the architecture's table."""

import re

from command import ROOT

LAYERS = re.findall(r"^\| `src/(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)


def test_a_folder_includes_only_from_those_before_it():
    assert sorted(LAYERS) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    uses = {
        (layer, used, path.name)
        for layer in LAYERS
        for path in (ROOT / "src" / layer).rglob("*.[ch]")
        for used in re.findall(r'^#\s*include ["<]([^/">]+)/', path.read_text(), re.M)
        if used in [*LAYERS, ".."]
    }
    assert ("hub", "store", "state.h") in uses
    assert not [use for use in uses if use[1] not in LAYERS[: LAYERS.index(use[0]) + 1]]
