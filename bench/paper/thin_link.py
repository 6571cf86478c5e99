"""The 8B run at 30 Mbit/s in miniature, with its projections in bf16, FP8 and INT8."""

import json
import struct
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from emulation import MEMORY_FOLDER, Scale, Weights, emulate, write_weights
from lab import BUILD, PATIENCE, LabError, check_machine
from outcome import Outcome, summarise
from page import table
from safetensors.torch import load_file
from setups import Case, read_setup
from simulated_runs import Planner, at_rate

from sparrowrl._weights import Reader

MBIT_PER_SECOND, STEPS = 30, 10
# Qwen3-8B's: all but its embeddings, head and norms.
QUANTIZED_SHARE, ROW = 0.85, 4096
FORMATS = ("none", "fp8", "int8")
DTYPES = {torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3", torch.int8: "I8"}


def quantize_file(source: Path, name: str) -> Path:
    """Lays the tensors out in the order of their names, as the emulated trainer expects."""
    weight = load_file(source)["weight"]
    kept = len(weight) - round(len(weight) * QUANTIZED_SHARE / ROW) * ROW
    split = {"embed": weight[:kept], "layers.0.up_proj.weight": weight[kept:].view(-1, ROW)}
    with Reader().open(split, quantize=name) as read:
        contents = {each.name: bytearray() for each in read.table}
        for tensor, _, values in read.pieces():
            contents[tensor] += np.asarray(values.view(torch.uint8)).tobytes()
    header, size = {}, 0
    for each in read.table:
        offsets = [size, size := size + len(contents[each.name])]
        header[each.name] = {
            "dtype": DTYPES[each.dtype],
            "shape": each.shape,
            "data_offsets": offsets,
        }
    text, target = json.dumps(header).encode(), source.with_stem(f"{source.stem}-{name}")
    target.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *contents.values()]))
    return target


def in_format(plain: Weights, name: str) -> Weights:
    if name == "none":
        return plain
    paths = (quantize_file(each, name) for each in (plain.even, plain.odd, plain.base))
    return Weights(plain.elements, *paths)


def simulated(name: str) -> str:
    scenario = at_rate(MBIT_PER_SECOND)
    scenario["model"]["quantize"] = name
    found = Planner(BUILD / "sparrow").run(scenario, sparrow={})["sparrow"]
    return f"{found['gap']:.1%} ({found['delta_bytes'] / 1e6:.1f} MB)"


def main() -> None:
    check_machine()
    thin = replace(read_setup("8b").at(MBIT_PER_SECOND), steps=STEPS)
    scale, all_started = Scale.fitting(thin), threading.Barrier(1 + len(FORMATS), timeout=PATIENCE)

    def run(case: Case, weights: Weights) -> Outcome:
        def when_ready() -> None:
            all_started.wait()

        return summarise(emulate(case, weights, scale, when_ready), case.work.prompts)

    with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder:
        plain = write_weights(Path(folder, "weights"), thin.work, scale)
        weights = [plain, *(in_format(plain, name) for name in FORMATS)]
        with ThreadPoolExecutor(len(weights)) as pool:
            ideal, *outcomes = pool.map(run, [thin.ideal(), *[thin] * len(FORMATS)], weights)
    rows = [
        [name, simulated(name), f"{each.gap_to(ideal):.1%} ({each.delta_bytes / 1e6:.1f} MB)"]
        for name, each in zip(FORMATS, outcomes, strict=True)
    ]
    print(table(["`quantize`", "Gap to ideal (delta), simulated", "Emulated"], rows))


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
