"""The deltas of a recorded step when its projections are served in 8 bits."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from commands import output_of
from steps import versions_in
from tables import section

FORMATS = ("bf16", "fp8", "int8")
# The most that the projections' delta may be, as a share of bf16's.
TARGETS = {"fp8": 1 / 8, "int8": 1 / 15}


@dataclass(frozen=True)
class Served:
    """For the projections and their scales, but for `whole_bytes`."""

    changed: int
    elements: int
    delta_bytes: int
    anchor_bytes: int
    whole_bytes: int


def save_as(source: Path, name: str, target: Path) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    from sparrowrl._weights import Reader

    with Reader().open(load_file(source), quantize=None if name == "bf16" else name) as read:
        tensors = {each.name: torch.empty(each.shape, dtype=each.dtype) for each in read.table}
        for tensor, offset, values in read.pieces():
            tensors[tensor].view(-1)[offset : offset + len(values)] = values
    save_file(tensors, target)


def unrelated(folder: Path) -> Path:
    import torch
    from safetensors.torch import save_file

    save_file({"other": torch.zeros(1)}, path := folder / "other.safetensors")
    return path


def measure(sparrow: Path, case: Path, name: str, scratch: Path) -> Served:
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        folder = Path(temporary)
        for source, target in zip(versions_in(case), versions_in(folder), strict=True):
            save_as(source, name, target)
        base, following = versions_in(folder)
        output_of(sparrow, "diff", base, following, "-o", folder / "step")
        # With no tensor in common, a delta is an anchor's size.
        output_of(sparrow, "diff", unrelated(folder), following, "-o", folder / "anchor")
        step, anchor = (
            json.loads(output_of(sparrow, "inspect", "--json", folder / file))
            for file in ("step", "anchor")
        )
    ours, whole = ([t for t in each["tensors"] if "_proj." in t["name"]] for each in (step, anchor))
    return Served(
        changed=sum(each["changed"] for each in ours),
        elements=sum(math.prod(each["shape"]) for each in ours),
        delta_bytes=sum(each["bytes"] for each in ours),
        anchor_bytes=sum(each["bytes"] for each in whole),
        whole_bytes=step["delta_bytes"],
    )


def quantized_table(sparrow: Path, cases: list[Path], scratch: Path) -> str:
    rows = []
    for case in cases:
        found = {name: measure(sparrow, case, name, scratch) for name in FORMATS}
        plain = found["bf16"]
        for name, each in found.items():
            share = each.delta_bytes / plain.delta_bytes
            verdict = "" if share <= TARGETS.get(name, 1) else ", **missed**"
            rows.append(
                [
                    case.name,
                    name,
                    f"{each.changed / each.elements:.3%}",
                    f"{8 * each.delta_bytes / each.changed:.1f}",
                    f"{each.delta_bytes / 1e3:.0f} (1/{1 / share:.1f}{verdict})",
                    f"{each.anchor_bytes / plain.anchor_bytes:.2f}",
                    f"{each.whole_bytes / 1e3:.0f}",
                ]
            )
    method = "All but the last column are for the projections and their scales."
    header = [
        "Case",
        "Format",
        "Changed",
        "Bits a change",
        "Delta, kB",
        "Anchor",
        "Whole delta, kB",
    ]
    return section("Quantized weights", method, header, rows)
