"""Writes pairs of sharded BF16 model folders in the shapes of real models."""

import json
import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Shapes = dict[str, tuple[int, ...]]
Tile = NDArray[np.uint16]

ELEMENT_BYTES = 2
SHARD_BYTES = 4 * 10**9
# The weights repeat after this many. It is prime, so the repeats miss the codec's grid of blocks.
TILE_ELEMENTS = 16_777_213
# Together these change about 1% of the weights.
WEIGHT_DEVIATION, STEP_DEVIATION = 0.02, 3e-7
VOCABULARY, HEAD_SIZE, KEY_VALUE_HEADS = 151_936, 128, 8


@dataclass(frozen=True)
class Qwen3:
    layers: int
    hidden: int
    intermediate: int
    heads: int

    def shapes(self) -> Shapes:
        hidden, queries, keys = self.hidden, self.heads * HEAD_SIZE, KEY_VALUE_HEADS * HEAD_SIZE
        layer: Shapes = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "self_attn.q_norm": (HEAD_SIZE,),
            "self_attn.k_norm": (HEAD_SIZE,),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate, hidden),
            "mlp.up_proj": (self.intermediate, hidden),
            "mlp.down_proj": (hidden, self.intermediate),
        }
        shapes: Shapes = {"model.embed_tokens.weight": (VOCABULARY, hidden)}
        for number in range(self.layers):
            shapes |= {f"model.layers.{number}.{name}.weight": layer[name] for name in layer}
        return shapes | {"model.norm.weight": (hidden,)}

    @property
    def size(self) -> int:
        return sum(map(size_of, self.shapes().values()))


MODELS = {
    "Qwen3-0.6B": Qwen3(layers=28, hidden=1024, intermediate=3072, heads=16),
    "Qwen3-1.7B": Qwen3(layers=28, hidden=2048, intermediate=6144, heads=16),
    "Qwen3-4B": Qwen3(layers=36, hidden=2560, intermediate=9728, heads=32),
}


def size_of(shape: tuple[int, ...]) -> int:
    return math.prod(shape) * ELEMENT_BYTES


def round_to_bf16(masters: NDArray[np.float32]) -> Tile:
    bits = masters.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def write_pair(model: Qwen3, base: Path, following: Path) -> None:
    """Rounds fp32 masters before and after a small step."""
    generator = np.random.default_rng(0)
    masters = WEIGHT_DEVIATION * generator.standard_normal(TILE_ELEMENTS, dtype=np.float32)
    write_model(base, model.shapes(), round_to_bf16(masters))
    masters += STEP_DEVIATION * generator.standard_normal(TILE_ELEMENTS, dtype=np.float32)
    write_model(following, model.shapes(), round_to_bf16(masters))


def split_into_shards(shapes: Shapes) -> list[Shapes]:
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if sum(map(size_of, shards[-1].values())) + size_of(shape) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    return shards


def write_model(folder: Path, shapes: Shapes, tile: Tile) -> None:
    folder.mkdir()
    shards = split_into_shards(shapes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / file_name, shard, tile)
        weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": {"total_size": sum(map(size_of, shapes.values()))}}
    text = json.dumps({**index, "weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(text)


def shard_header(shapes: Shapes) -> bytes:
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size + size_of(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        size = offsets[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_shard(path: Path, shapes: Shapes, tile: Tile) -> None:
    size = sum(map(size_of, shapes.values()))
    with path.open("wb") as out:
        out.write(shard_header(shapes))
        for done in range(0, size, tile.nbytes):
            out.write(tile[: (size - done) // ELEMENT_BYTES].data)
        # Otherwise the kernel would write it back while Sparrow is being timed.
        out.flush()
        os.fsync(out.fileno())
