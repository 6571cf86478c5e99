"""Small checkpoints for tests of the command: made without Sparrow, read back by safetensors."""

import json
import math

import numpy as np
import safetensors

from command import digest, run
from reference_decoder import DTYPES, Tensor

INDEX = "model.safetensors.index.json"


def rounded(masters, dtype):
    """Cuts fp32 masters down to a float type's bits, flushing what is too small to zero."""
    bits, (lowest, highest) = DTYPES[dtype]
    patterns = masters.astype("<f4").view("<u4").astype(np.int64)
    rebias = (128 - 2 ** (highest - lowest)) << 23
    magnitude = np.maximum(patterns % 2**31 - rebias, 0) >> (23 - lowest)
    return (patterns >> 31 << (highest + 1) | magnitude).astype(f"<u{bits // 8}").tobytes()


def versions(dtype, shape, seed=0, count=2, share=0.02):
    """A tensor before and after small steps, each of which changes about `share` of it."""
    random = np.random.default_rng(seed)
    bits, exponent = DTYPES[dtype]
    elements = math.prod(shape)
    if exponent:
        spread = 0.02 if bits > 8 else 5
        moves = random.normal(0, 0.15 * share * spread / 2 ** exponent[0], (count, elements))
        masters = random.normal(0, spread, elements) + moves.cumsum(0)
        return [Tensor(dtype, shape, rounded(row, dtype)) for row in masters]
    size = elements * bits // 8
    flips = (random.random((count, size)) < share * min(8 / bits, 1)).astype(np.uint8)
    start = random.integers(0, 2 if dtype == "BOOL" else 256, size, np.uint8)
    return [
        Tensor(dtype, shape, (start ^ row).tobytes()) for row in np.bitwise_xor.accumulate(flips)
    ]


def models(specs, count=2, seed=0, share=0.02):
    """Versions of a model whose `specs` map names to a dtype and a shape."""
    each = [versions(*spec, [seed, i], count, share) for i, spec in enumerate(specs.values())]
    return [{name: t[step] for name, t in zip(specs, each, strict=True)} for step in range(count)]


def small_models(count=2):
    specs = {"a": ("BF16", (100, 200)), "b": ("F32", (300,)), "c": ("I64", (50,))}
    return models(specs, count)


def quantized_models(count=2):
    """Each step moves a few codes by one, and rescales a row."""
    random = np.random.default_rng(0)
    codes, found = np.round(random.normal(0, 30, (100, 600))), []
    for step, scales in enumerate(versions("BF16", (100, 1), count=count)):
        codes += random.choice([-1, 0, 1], codes.shape, p=[0.001, 0.998, 0.001])
        codes[step] = np.round(codes[step] * 0.9)
        weight = Tensor("I8", codes.shape, codes.clip(-127, 127).astype(np.int8).tobytes())
        found.append({"up.weight": weight, "up.weight_scale": scales})
    return found


def every_dtype(elements, count=2):
    return models(
        {dtype.lower(): (dtype, (elements // 4, 4)) for dtype in DTYPES}, count, share=0.05
    )


def entries_of(tensors):
    entries, offset = {}, 0
    for name, t in tensors.items():
        ends = [offset, offset + len(t.data)]
        entries[name] = {"dtype": t.dtype, "shape": list(t.shape), "data_offsets": ends}
        offset = ends[1]
    return entries


def save_raw(path, header, data=b""):
    text = header if isinstance(header, str) else json.dumps(header)
    path.write_bytes(len(text.encode()).to_bytes(8, "little") + text.encode() + data)
    return path


def save(path, tensors, metadata=None):
    header = entries_of(tensors) | ({"__metadata__": metadata} if metadata else {})
    return save_raw(path, header, b"".join(t.data for t in tensors.values()))


def save_folder(folder, tensors, shards=1, files=None):
    """`shards` is their number, or their names. Tensors take turns among them."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(shards, int):
        numbered = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        shards = numbered if shards > 1 else ["model.safetensors"]
    weight_map = {name: shards[i % len(shards)] for i, name in enumerate(tensors)}
    for shard in shards:
        held = {name: t for name, t in tensors.items() if weight_map[name] == shard}
        save(folder / shard, held, {"format": "pt"})
    if len(shards) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for name, contents in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def load(path):
    """Every tensor of a file, or of all the files in a folder."""
    return {
        name: Tensor(t["dtype"], tuple(t["shape"]), bytes(t["data"]))
        for file in (path.glob("*.safetensors") if path.is_dir() else [path])
        for name, t in safetensors.deserialize(file.read_bytes())
    }


def contents(folder):
    """Everything under a folder, hidden or not; None stands for what is not a regular file."""
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def side_files(folder):
    found = contents(folder).items() if folder.is_dir() else []
    return {name: data for name, data in found if data is not None and ".safetensors" not in name}


def rebuild(base, following, folder, *options):
    """Runs diff and apply in `folder`, checks the digest, and returns the result's path."""
    delta, out = folder / "step.delta", folder / "rebuilt"
    run("diff", base, following, "-o", delta, *options)
    assert run("apply", base, delta, "-o", out).stdout.strip() == digest(following) == digest(out)
    return out
