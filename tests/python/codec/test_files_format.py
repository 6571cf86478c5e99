"""The C code agrees with docs/internals/format.md, as the reference decoder reads it."""

import json
from random import Random

import pytest

import delta_writer as writer
import reference_decoder as reference
from checkpoints import INDEX, every_dtype, load, models, quantized_models, save, side_files
from command import ROOT, digest, run

GOLDEN = ROOT / "tests" / "golden" / "delta-1"
DIGESTS = json.loads((GOLDEN / "digests.json").read_text())

INTEGER_DIGESTS = json.loads((GOLDEN.with_name("delta-integer-1") / "digests.json").read_text())


def folder_of(name):
    return GOLDEN if name in DIGESTS else GOLDEN.with_name("delta-integer-1")


def decode_golden(name):
    delta = (folder_of(name) / f"{name}.delta").read_bytes()
    base = folder_of(name) / "base"
    return reference.Decoder(delta, load(base), side_files(base))


@pytest.mark.parametrize("kernel", ["portable", "best"])
@pytest.mark.parametrize("name", DIGESTS | INTEGER_DIGESTS)
def test_both_decoders_agree_on_a_golden_file(tmp_path, monkeypatch, name, kernel):
    monkeypatch.setenv("SPARROW_KERNEL", kernel)
    expected, out = decode_golden(name), tmp_path / "out"
    folder = folder_of(name)
    printed = run("apply", folder / "base", folder / f"{name}.delta", "-o", out).stdout
    assert printed.strip() == digest(out) == (DIGESTS | INTEGER_DIGESTS)[name]
    assert load(out) == expected.tensors
    lone = "lone file" in expected.seen
    assert side_files(out) == (side_files(folder / "base") if lone else expected.files)
    assert {path.name for path in out.glob("*.safetensors")} == set(expected.shards)
    if len(expected.shards) > 1:
        assert json.loads((out / INDEX).read_text())["weight_map"] == expected.shard_of


def test_the_golden_files_use_the_whole_format():
    seen = set().union(*(decode_golden(name).seen for name in DIGESTS | INTEGER_DIGESTS))
    floats = [dtype for dtype, (_, exponent) in reference.DTYPES.items() if exponent]
    assert seen >= {
        *reference.ENCODINGS,
        *(("dense", dtype) for dtype in reference.DTYPES),
        *(("varint", dtype) for dtype in ["F4", "F6_E2M3", "BF16", "F32", "I64"]),
        *(("conditioned", dtype) for dtype in floats),
        *(f"{count} classes" for count in range(1, 9)),
        *["plain list", "sparse list", "steady list", "list of zeros"],
        *(("integer", dtype) for dtype in ["I8", "U8", "F4", "I16", "I32"]),
        *["earlier run", "last run"],
        *["escape", "class with no change"],
        *["zstd plane", "raw plane", "stated place", "stated length"],
        *["anchor", "has a base", "lone file", "folder", "included file", "file from the base"],
    }


@pytest.mark.parametrize("encoding", ["adaptive", "varint", "dense"])
def test_the_reference_reads_what_the_encoder_writes_today(tmp_path, encoding):
    base, stepped = every_dtype(2000)
    # The second of these is longer than one block.
    large = models({"bf16": ("BF16", (50_000,)), "u64": ("U64", (2**17 + 5,))}, share=0.01)
    base, stepped = base | large[0], stepped | large[1]
    paths = save(tmp_path / "base", base), save(tmp_path / "next", stepped)
    run("diff", *paths, "-o", tmp_path / "delta", "--encoding", encoding)
    assert reference.Decoder((tmp_path / "delta").read_bytes(), base, {}).tensors == stepped


def test_only_integers_with_a_scale_get_their_own_encoding_and_it_halves_their_delta(tmp_path):
    def coded(base, stepped):
        paths = save(tmp_path / "base", base), save(tmp_path / "next", stepped)
        run("diff", *paths, "-o", tmp_path / "delta")
        decoded = reference.Decoder((tmp_path / "delta").read_bytes(), base, {})
        assert decoded.tensors == stepped
        report = json.loads(run("inspect", "--json", tmp_path / "delta").stdout)
        return decoded.seen, report["tensors"][0]["bytes"]

    seen, size = coded(*quantized_models())
    unscaled, more = coded(*({"up.weight": each["up.weight"]} for each in quantized_models()))
    assert {"integer", "earlier run"} <= seen and "integer" not in unscaled
    assert size < more / 2


@pytest.mark.parametrize("seed", range(5))
def test_the_decoder_takes_any_valid_choice_of_cuts_edges_and_parameters(tmp_path, seed):
    base, stepped = every_dtype(600)
    (tmp_path / "delta").write_bytes(
        writer.PREAMBLE
        + writer.header(stepped, reference.digest(base))
        + writer.cut_at_random(base, stepped, Random(seed))
        + writer.record(3, reference.digest(stepped))
    )
    run("apply", save(tmp_path / "base", base), tmp_path / "delta", "-o", tmp_path / "out")
    assert load(tmp_path / "out") == stepped
