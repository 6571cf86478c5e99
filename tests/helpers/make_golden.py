"""Makes the golden files: python tests/helpers/make_golden.py NEW_FOLDER

Those in tests/golden/delta-1/ stand for deltas that users have kept, so they are never made again:
add to them. Each NAME.delta applies to the folder base/, and digests.json has the results' digests.
"""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

import delta_writer as writer
from checkpoints import every_dtype, models, save, save_folder, versions
from command import run, write_anchor
from reference_decoder import Tensor, digest

FILES = {"config.json": b'{"layers": 1}\n', "tokenizer.json": b'{"vocab": ["a", "b"]}\n'}


def make_models():
    """Every dtype, and a tensor that spans two chunks and has changes of the largest sizes."""
    base, stepped = every_dtype(400)
    odd = {"long": ("BF16", (20001,)), "empty": ("F16", (0, 3)), "größe": ("F32", ())}
    for model, more in zip([base, stepped], models(odd, seed=1), strict=True):
        model.update(more)
    for name, at in [("long", 32769), ("long", 40001), ("f32", 3), ("f8_e5m2", 7)]:
        data = bytearray(stepped[name].data)
        data[at] = base[name].data[at] ^ 0x80
        stepped[name].data = bytes(data)
    stepped["u8"] = base["u8"]
    return base, stepped


def make_reshaped(stepped):
    reshaped = {name: stepped[name] for name in ["bf16", "empty", "f4"]}
    reshaped["f16"] = Tensor("F16", (400,), stepped["f16"].data)
    reshaped["i32"] = Tensor("U32", stepped["i32"].shape, stepped["i32"].data)
    reshaped["new"] = versions("BF16", (2000,), seed=2)[0]
    return reshaped


def make_steady(base):
    """Some weights all move by the same number of values."""
    long = base["long"]
    units = [int.from_bytes(long.data[at : at + 2], "little") for at in range(0, len(long.data), 2)]
    moved = (unit + 3 * (at % 50 == 0) for at, unit in enumerate(units))
    data = b"".join(unit.to_bytes(2, "little") for unit in moved)
    return base | {"long": Tensor(long.dtype, long.shape, data)}


def make(golden, scratch):
    base, stepped = make_models()
    reshaped, steady = make_reshaped(stepped), make_steady(base)
    save_folder(golden / "base", base, files=FILES)
    new_files = {
        "config.json": b"{}",
        "additional_chat_templates/tools.jinja": b"{{ x }}",
        "e": b"",
    }
    sources = {
        "adaptive": (save_folder(scratch / "stepped", stepped, files=FILES), stepped),
        "varint": (save(scratch / "stepped.safetensors", stepped), stepped),
        "steady": (save(scratch / "steady.safetensors", steady), steady),
        "reshaped": (save_folder(scratch / "reshaped", reshaped, 2, FILES | new_files), reshaped),
    }
    digests = {}
    for name, (source, tensors) in sources.items():
        encoding = "varint" if name == "varint" else "adaptive"
        run("diff", golden / "base", source, "-o", golden / f"{name}.delta", "--encoding", encoding)
        digests[name] = digest(tensors).hex()

    small = {name: tensor for name, tensor in stepped.items() if name != "long"}
    write_anchor(save_folder(scratch / "small", small, files=FILES), golden / "anchor.delta")
    digests["anchor"] = digest(small).hex()

    segments = writer.cut_at_random(base, stepped, Random(1))
    header, trailer = writer.header(stepped, digest(base)), writer.record(3, digest(stepped))
    (golden / "cuts.delta").write_bytes(writer.PREAMBLE + header + segments + trailer)
    digests["cuts"] = digest(stepped).hex()
    (golden / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        make(Path(sys.argv[1]), Path(folder))
