"""Deltas with right checksums and wrong contents stay in their folder, and within the limits."""

import resource
from random import Random

import pytest

import delta_writer as writer
from checkpoints import contents, load, save_folder
from command import failure, run
from reference_decoder import Tensor, blob, digest, varint

BASE = {"v": Tensor("U8", (4,), b"abcd"), "w": Tensor("BF16", (4,), b"12345678")}
NEXT = BASE | {"w": Tensor("BF16", (4,), b"12345679")}


def header(tensors=NEXT, **options):
    return writer.header(tensors, digest(BASE), **options)


def block(name="w", first=0, length=4, encoding="varint"):
    return writer.block(BASE, NEXT, name, first, length, encoding)


def with_block(data):
    """A delta whose block for "w" has these bytes."""
    return [HEADER, writer.segment(block("v"), (data, block()[1])), TRAILER]


def with_payload(encoding, changed, payload):
    return with_block(writer.block_head(encoding, 1, 0, 4) + varint(changed) + blob(payload))


def with_integers(bits):
    """A delta whose block for "v" has one change, coded in these bits."""
    data = writer.block_head("integer", 0, 0, 4) + varint(1) + blob(writer.to_bytes(bits))
    return [HEADER, writer.segment((data, block("v")[1]), block()), TRAILER]


def with_header(**options):
    return [header(**options), SEGMENT, TRAILER]


def with_tensor(dtype, shape):
    return with_header(tensors=NEXT | {"x": Tensor(dtype, shape, b"")})


HEADER, TRAILER = header(), writer.record(3, digest(NEXT))
SEGMENT = writer.segment(block("v"), block())


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))


def apply(tmp_path, records, runner=failure):
    folder = tmp_path / "work"
    base = save_folder(folder / "base", BASE)
    (folder / "delta").write_bytes(writer.PREAMBLE + b"".join(records))
    line = ["apply", base, folder / "delta", "-o", folder / "out", "--threads", 1]
    before = contents(tmp_path)
    message = runner(*line, preexec_fn=limit_memory)
    assert runner is run or contents(tmp_path) == before
    return message


def test_the_delta_that_the_others_spoil_is_sound(tmp_path):
    records = with_header(shards=["a.safetensors", "b.safetensors"], files={"a.json": b"{}"})
    apply(tmp_path, records, run)
    assert load(tmp_path / "work" / "out") == NEXT


ESCAPES = ["../x", "../../x", "{tmp}/x", "a/x", "./x", ".x", "additional_chat_templates/../../x"]


@pytest.mark.parametrize("name", [*ESCAPES, "additional_chat_templates/x"])
def test_a_shard_cannot_leave_the_folder(tmp_path, name):
    shard = name.format(tmp=tmp_path) + ".safetensors"
    assert "is not the name of" in apply(tmp_path, with_header(shards=[shard]))


@pytest.mark.parametrize(
    "name",
    [
        *[*ESCAPES, "", ".", "..", "model.safetensors", "model.safetensors.index.json", "a.bin"],
        *["additional_chat_templates" + end for end in ["", "/", "/..", "/a/b"]],
    ],
)
def test_a_side_file_cannot_leave_the_folder_or_pose_as_weights(tmp_path, name):
    files = {name.format(tmp=tmp_path): b"x"}
    assert "cannot be the name of" in apply(tmp_path, with_header(files=files))


FAULTS = {
    "a NUL in a name": (with_header(files={"a\0/../x": b""}), "header is damaged"),
    "a long name": (with_header(files={"a" * 999: b""}), "header is damaged"),
    "a shard twice": (with_header(shards=["a.safetensors"] * 2), "listed twice"),
    "a shard with no tensor": (
        with_header(shards=[f"{name}.safetensors" for name in ["a", "b", "model"]]),
        "holds no tensor",
    ),
    "many shards": (with_header(shards=[f"{i}.safetensors" for i in range(4097)]), "limit"),
    "metadata that adds a tensor": (with_header(metadata='{},"x":{}'), "bad JSON"),
    "a huge side file": (with_header(files={"a": (b"", 2**40)}), "limit"),
    "a side file that outgrows its size": (with_header(files={"a": (bytes(999), 9)}), "damaged"),
    "many side files": (with_header(files={str(i): b"" for i in range(1025)}), "limit"),
    "a huge table": ([writer.record(1, b"\0" + varint(2**40) + writer.packed(b""))], "damaged"),
    "a huge record": ([b"\1\xff\xff\xff\xff" + bytes(99)], "size is impossible"),
    "a tensor above the limit": (with_tensor("U8", (2**32, 2**32)), "limit"),
    "a huge tensor with no blocks": (with_tensor("U8", (2**43,)), 'all of tensor "x" is missing'),
    "an unknown dtype": (with_tensor("F2", (0,)), "newer Sparrow"),
    "no header": ([SEGMENT, TRAILER], "out of order"),
    "two headers": ([HEADER, HEADER, SEGMENT, TRAILER], "out of order"),
    "a segment twice": ([HEADER, SEGMENT, SEGMENT, TRAILER], "given twice"),
    "a hole": (with_block(block(length=3)[0]), 'part of tensor "w" is missing'),
    "an unknown encoding": (with_block(b"\5"), "newer Sparrow"),
    "a block of no tensor": (with_block(writer.block_head("same", 2, 0, 4)), "does not fit"),
    "a block past the end": (with_block(writer.block_head("same", 1, 1, 4)), "does not fit"),
    "a block that wraps": (with_block(writer.block_head("same", 1, 2**64 - 1, 4)), "does not fit"),
    "too many changes": (with_payload("varint", 5, bytes(15)), "does not fit"),
    "a change past the end": (with_payload("varint", 1, b"79\4"), "varint block is damaged"),
    "an endless code": (with_payload("conditioned", 1, bytes(99)), "conditioned block is damaged"),
    "floats as integers": (with_payload("integer", 1, b"\0"), "does not fit"),
    "a run beyond the changes": (
        with_integers([1, *writer.rice(1, 0)]),
        "integer block is damaged",
    ),
    "a run past the end": (
        with_integers([0, *writer.coded_changes([0, 0, 0, 0, 1], 1, Random(0))]),
        "integer block is damaged",
    ),
    "a plane that outgrows its block": (
        with_payload("dense", 4, 2 * blob(writer.packed(bytes(2**21))[4:])),
        "dense block is damaged",
    ),
    "a change with no base": ([writer.header(NEXT), SEGMENT, TRAILER], "base that lacks it"),
    "a wrong value": (with_payload("varint", 1, b"77\3"), "came out wrong"),
    "a wrong digest": ([HEADER, SEGMENT, writer.record(3, bytes(16))], "the delta promises"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_crafted_delta_is_refused_with_its_cause(tmp_path, fault):
    records, cause = FAULTS[fault]
    assert cause in apply(tmp_path, records)


def test_a_shard_that_could_not_be_read_back_is_not_written(tmp_path):
    many = dict.fromkeys((f"x{i}" for i in range(30_000)), Tensor("U8", (0,) * 64, b""))
    assert "could not be read back" in apply(tmp_path, with_header(tensors=NEXT | many))
