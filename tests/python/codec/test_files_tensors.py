"""diff, apply, digest and inspect on every kind of tensor and safetensors file."""

import json
import os

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import reference_decoder as reference
from checkpoints import (
    entries_of,
    every_dtype,
    load,
    models,
    rebuild,
    save,
    save_raw,
    small_models,
    versions,
)
from command import digest, run, run_json
from reference_decoder import DTYPES, Tensor


def save_pair(folder, base, stepped):
    return save(folder / "base.safetensors", base), save(folder / "next.safetensors", stepped)


def inspect(folder):
    return {t["name"]: t for t in run_json("inspect", folder / "step.delta")["tensors"]}


@pytest.mark.parametrize("encoding", ["adaptive", "varint", "dense"])
def test_all_22_dtypes_round_trip(tmp_path, encoding):
    base, stepped = every_dtype(20_000)
    paths = save_pair(tmp_path, base, stepped)
    assert len(DTYPES) == 22 and load(paths[1]) == stepped
    assert load(rebuild(*paths, tmp_path, "--encoding", encoding)) == stepped
    for tensor in inspect(tmp_path).values():
        chosen = "conditioned" if DTYPES[tensor["dtype"]][1] else "varint"
        assert list(tensor["blocks"]) == [chosen if encoding == "adaptive" else encoding]


def test_the_safetensors_package_writes_what_is_read_and_reads_what_is_written(tmp_path):
    random = np.random.default_rng(0)
    names = ["bool", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", "c8"]
    base = {name: random.integers(0, 99, (7, 11)).astype(name) for name in names}
    stepped = {
        name: np.where(random.random((7, 11)) < 0.1, ~(a != 0), a) for name, a in base.items()
    }
    metadata = {"format": "np", "note": 'a "quoted"\n\0 π'}
    safetensors.numpy.save_file(base, tmp_path / "base")
    safetensors.numpy.save_file(stepped, tmp_path / "next", metadata)
    out = rebuild(tmp_path / "base", tmp_path / "next", tmp_path)
    assert load(out) == load(tmp_path / "next")
    with safetensors.safe_open(out, "np") as opened:
        assert opened.metadata() == metadata
    size = int.from_bytes(out.read_bytes()[:8], "little")
    header = json.loads(out.read_bytes()[8 : 8 + size])
    for name, array in stepped.items():
        assert (8 + size + header[name]["data_offsets"][0]) % array.itemsize == 0


def with_fields(entries, **fields):
    return {name: entry | fields for name, entry in entries.items()}


def backwards(mapping):
    return dict(reversed(mapping.items()))


SPELLINGS = {
    **{f"padded by {n}": lambda e, n=n: json.dumps(e) + " " * n for n in range(1, 8)},
    "whitespace": lambda e: " \n" + json.dumps(e, indent="\t").replace("\n", "\r\n") + "\n",
    "keys in any order": lambda e: backwards({k: backwards(v) for k, v in e.items()}),
    "unescaped names": lambda e: json.dumps(e, ensure_ascii=False),
    "null metadata": lambda e: e | {"__metadata__": None},
    "empty metadata": lambda e: {"__metadata__": {}} | e,
    "metadata": lambda e: e | {"__metadata__": {"z": "1", "a": "{[\\"}},
    "unknown fields": lambda e: with_fields(e, extra={"list": [1.5, None, True]}),
    "unknown huge numbers": lambda e: with_fields(e, crc=2**64 - 1, serial=-(10**30)),
}
ODD_TENSORS = {
    "byte": ("U8", (3,)),
    "unaligned": ("BF16", (40, 50)),
    "scalar": ("F32", ()),
    "empty": ("F16", (0,)),
    "empty too": ("I64", (3, 0, 2**40)),
    "": ("U8", (1, 1, 1, 1, 1, 1, 1, 1, 1)),
    '权重/../🐦 "\\\n\x1b[0m': ("F64", (5,)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_legal_oddities_change_neither_digest_nor_result(tmp_path, spelling):
    paths = tmp_path / "base", tmp_path / "next"
    for path, tensors in zip(paths, models(ODD_TENSORS, share=0.2), strict=True):
        data = b"".join(t.data for t in tensors.values())
        save_raw(path, SPELLINGS[spelling](entries_of(tensors)), data)
        assert load(path) == tensors
        assert digest(path) == reference.digest(tensors).hex()
    assert load(rebuild(*paths, tmp_path)) == tensors
    assert "\x1b" not in run("inspect", tmp_path / "step.delta").stdout


@pytest.mark.parametrize("empty", ["base", "next", "both"])
def test_files_with_no_tensor(tmp_path, empty):
    base, stepped = small_models()
    base, stepped = (base if empty == "next" else {}), (stepped if empty == "base" else {})
    assert load(rebuild(*save_pair(tmp_path, base, stepped), tmp_path)) == stepped
    assert list(inspect(tmp_path)) == list(stepped)


def test_the_digest_covers_names_dtypes_shapes_and_contents(tmp_path):
    first, second = (versions("U8", (reference.CHUNK,), seed)[0].data for seed in [1, 2])
    shape = (2, reference.CHUNK // 2)
    variants = [
        {"a": Tensor("BF16", shape, first + second)},
        {"b": Tensor("BF16", shape, first + second)},
        {"a": Tensor("F16", shape, first + second)},
        {"a": Tensor("BF16", shape[::-1], first + second)},
        {"a": Tensor("BF16", shape, second + first)},
        {"a": Tensor("BF16", shape, first + second[:-1] + bytes([second[-1] ^ 1]))},
        {"a": Tensor("BF16", shape, first + second), "b": Tensor("U8", (0,), b"")},
        {"a": Tensor("U8", (1,), b"\1"), "b": Tensor("U8", (1,), b"\2")},
        {"a": Tensor("U8", (1,), b"\2"), "b": Tensor("U8", (1,), b"\1")},
    ]
    assert len({digest(save(tmp_path / "model", v)) for v in variants}) == len(variants)


def test_a_delta_depends_on_neither_the_files_bytes_nor_kernel_nor_threads(tmp_path):
    base, stepped = models({"a": ("BF16", (1_200_000,)), "b": ("F8_E4M3", (999,))})
    deltas = set()
    for order, kernel, threads in [(dict, "best", 1), (backwards, "portable", 3)]:
        run(
            "diff",
            save(tmp_path / "base", order(base)),
            save(tmp_path / "next", order(stepped), order({"x": "1", "y": "2"})),
            *["-o", tmp_path / "delta", "--threads", threads],
            env=os.environ | {"SPARROW_KERNEL": kernel},
        )
        deltas.add((tmp_path / "delta").read_bytes())
    assert len(deltas) == 1


def test_tensors_appear_vanish_and_change_shape_or_dtype(tmp_path):
    base, stepped = models(dict.fromkeys(["kept", "gone", "shape", "dtype"], ("BF16", (60, 50))))
    stepped["new"] = stepped.pop("gone")
    stepped["shape"].shape = (50, 60)
    stepped["dtype"].dtype = "F16"
    assert load(rebuild(*save_pair(tmp_path, base, stepped), tmp_path)) == stepped
    found = {name: list(tensor["blocks"]) for name, tensor in inspect(tmp_path).items()}
    assert found == {"kept": ["conditioned"]} | {n: ["dense"] for n in ["new", "shape", "dtype"]}


def test_diff_and_inspect_count_exactly(tmp_path):
    base, stepped = small_models()
    changed = {
        name: sum(
            a != b
            for a, b in zip(*(m[name].units(0, t.length) for m in [base, stepped]), strict=True)
        )
        for name, t in base.items()
    }
    line = ["diff", *save_pair(tmp_path, base, stepped), "-o", tmp_path / "step.delta"]
    stats, size = run_json(*line), (tmp_path / "step.delta").stat().st_size
    assert (stats["changed"], stats["elements"]) == (sum(changed.values()), 20_350)
    assert (stats["delta_bytes"], stats["dense_bytes"]) == (size, 41_600)
    share = f"{100 * sum(changed.values()) / 20_350:.3f}%"
    assert run(*line).stdout.startswith(
        f"{share} changed, {size} bytes, ratio {41_600 / size:.1f}x"
    )
    assert run_json("inspect", tmp_path / "step.delta").items() >= stats.items()
    assert {name: tensor["changed"] for name, tensor in inspect(tmp_path).items()} == changed
    row = run("inspect", tmp_path / "step.delta").stdout.splitlines()[1].split()
    bytes_of_a = str(inspect(tmp_path)["a"]["bytes"])
    assert row == [f"{changed['a'] / 200:.3f}%", bytes_of_a, "conditioned", "BF16", "a"]


@pytest.mark.parametrize(
    ("dtype", "share", "advised"),
    [("F32", 1000, True), ("F32", 0.02, False), ("BF16", 1000, False)],
)
def test_fp32_masters_bring_advice(tmp_path, dtype, share, advised):
    paths = save_pair(tmp_path, *models({"w": (dtype, (5000,))}, share=share))
    assert ("serving dtype" in run("diff", *paths, "-o", tmp_path / "delta").stderr) == advised
