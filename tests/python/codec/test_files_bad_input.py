"""Bad input ends in exit status 1 and its cause, with no partial output and inputs untouched."""

import io
import json
import os
import pickle
import resource
import subprocess
import zipfile

import pytest

import delta_writer as writer
from checkpoints import INDEX, contents, save, save_folder, save_raw, small_models
from command import SPARROW, failure, run
from reference_decoder import Tensor

BASE, NEXT = small_models()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
SECOND_SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with base/, next/ and step.delta, inside a folder with nothing else."""
    folder = tmp_path / "work"
    save_folder(folder / "base", BASE, 2, {"config.json": b"{}"})
    save_folder(folder / "next", NEXT, 2, {"config.json": b"{}"})
    monkeypatch.chdir(folder)
    run("diff", "base", "next", "-o", "step.delta")
    return folder


def refusal(here, line, **options):
    before = contents(here.parent)
    message = failure(*line.split(), **options)
    assert contents(here.parent) == before
    assert message.startswith("sparrow: ") and message.count("\n") == 1
    assert "\x1b" not in message and ".sparrow-draft" not in message
    return message


def assert_checkpoint_refused(here, path, cause):
    for line in [
        "digest {}",
        "diff {} next -o out",
        "diff base {} -o out",
        "apply {} step.delta -o out",
    ]:
        message = refusal(here, line.format(path))
        assert cause in message and path in message


def test_a_base_that_differs_by_one_bit(here):
    shard = here / "base" / SECOND_SHARD
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    assert "wrong base" in refusal(here, "apply base step.delta -o out")


def test_a_base_whose_config_has_changed(here):
    (here / "base" / "config.json").write_text("{ }")
    assert "leaves config.json to its base" in refusal(here, "apply base step.delta -o out")


@pytest.fixture
def tiny_delta(here):
    for name, data in [("a", b"12345678"), ("b", b"12345679")]:
        save(here / name, {"w": Tensor("BF16", (4,), data)})
    run("diff", "a", "b", "-o", "step.delta")
    return (here / "step.delta").read_bytes()


def test_a_delta_cut_short_anywhere(here, tiny_delta):
    for size in range(len(tiny_delta)):
        (here / "step.delta").write_bytes(tiny_delta[:size])
        assert "step.delta: the delta is truncated" in refusal(here, "apply a step.delta -o out")


def test_a_bit_flipped_in_any_byte_of_a_delta(here, tiny_delta):
    for at, byte in enumerate(tiny_delta):
        flipped = bytes([byte ^ 1 << at % 8])
        (here / "step.delta").write_bytes(tiny_delta[:at] + flipped + tiny_delta[at + 1 :])
        assert "damaged" in refusal(here, "apply a step.delta -o out")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda delta: delta[:8] + b"\2" + delta[9:], "format version 2"),
        (lambda delta: delta + b"\n", "bytes follow its end"),
        (lambda delta: delta[:-40] + b"\0" * 4 + delta[-36:], "checksum is wrong"),
        (lambda _: LFS_POINTER, "git lfs pull"),
        (lambda _: b"\2\0\0\0\0\0\0\0{}", "not a Sparrow delta"),
    ],
)
def test_a_file_that_is_not_a_sound_delta(here, spoil, cause):
    (here / "step.delta").write_bytes(spoil((here / "step.delta").read_bytes()))
    for line in ["inspect step.delta", "apply base step.delta -o out"]:
        assert cause in refusal(here, line)


def zipped_pickle():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return out.getvalue()


STRANGERS = {
    "LFS pointer": (LFS_POINTER, "git lfs pull"),
    "zipped pickle": (zipped_pickle(), "pickle"),
    "bare pickle": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "pickle"),
    "GGUF": (b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
    "delta": (writer.PREAMBLE, "Sparrow delta"),
    "web page": (b"<!DOCTYPE html><title>404</title>", "not a safetensors file"),
    "nothing": (b"", "too few"),
    "zeros": (bytes(99), "damaged safetensors header"),
    "cut header that starts like a pickle": (b"\x80\2\0\0\0\0\0\0{", "truncated inside its header"),
}


@pytest.mark.parametrize("kind", STRANGERS)
def test_something_else_in_place_of_a_shard(here, kind):
    data, cause = STRANGERS[kind]
    (save_folder(here / "bad", BASE, 2) / SECOND_SHARD).write_bytes(data)
    assert_checkpoint_refused(here, "bad", cause)


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


HEADERS = {
    "broken JSON": ('{"a": {', "bad JSON"),
    "text after the JSON": (f'{{"a": {entry()}}} x', "bad JSON"),
    "a list": ("[]", "not an object"),
    "deep nesting": ('{"a":' + "[" * 9999, "limit"),
    "a duplicate name": (f'{{"a": {entry()}, "\\u0061": {entry()}}}', "duplicate"),
    "a NUL in a name": (f'{{"a\\u0000": {entry()}}}', "NUL"),
    "a long name": (f'{{"{"a" * 4097}": {entry()}}}', "limit"),
    "an unknown dtype": (f'{{"a\\u001b": {entry("Q4")}}}', "unknown dtype Q4"),
    "no shape": ('{"a": {"dtype": "U8", "data_offsets": [0, 4]}}', "lacks a valid"),
    "a negative shape": (f'{{"a": {entry(shape=[-2, -2])}}}', "lacks a valid"),
    "a fractional shape": (f'{{"a": {entry(shape=[4.0])}}}', "lacks a valid"),
    "a shape past 64 bits": (f'{{"a": {entry(shape=[2**64 + 4])}}}', "lacks a valid"),
    "a shape that wraps": (f'{{"a": {entry(shape=[2**62 + 1, 4])}}}', "limit"),
    "many dimensions": (f'{{"a": {entry(shape=[1] * 64 + [4])}}}', "limit"),
    "half a byte": (f'{{"a": {entry("F4", [7])}}}', "whole number of bytes"),
    "a wrong size": (f'{{"a": {entry("U16")}}}', "do not fit"),
    "an overlap": (f'{{"a": {entry()}, "b": {entry()}}}', "overlaps"),
    "a gap": (f'{{"a": {entry(shape=[3], offsets=[1, 4])}}}', "gap"),
    "missing data": (f'{{"a": {entry(shape=[9], offsets=[0, 9])}}}', "5 bytes are missing"),
    "spare data": ("{}", "belong to no tensor"),
    "a number in metadata": (f'{{"__metadata__": {{"n": 1}}, "a": {entry()}}}', "not a string"),
}


@pytest.mark.parametrize("fault", HEADERS)
def test_a_damaged_safetensors_header(here, fault):
    header, cause = HEADERS[fault]
    save_raw(here / "bad.safetensors", header, b"1234")
    assert_checkpoint_refused(here, "bad.safetensors", cause)


def remap(folder, **changes):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map | changes}))


def leave_only(folder, *names):
    for path in list(folder.iterdir()):
        path.unlink()
    for name in names:
        (folder / name).write_bytes(zipped_pickle())


FOLDERS = {
    "a missing shard": (lambda f: (f / SECOND_SHARD).unlink(), f"{SECOND_SHARD} is missing"),
    "a missing index": (lambda f: (f / INDEX).unlink(), f"no {INDEX}"),
    "a cut index": (lambda f: os.truncate(f / INDEX, 30), "bad JSON"),
    "an empty index": (lambda f: (f / INDEX).write_text("{}"), "no weight_map"),
    "an index in UTF-16": (lambda f: (f / INDEX).write_text("{}", "utf-16"), "save it as UTF-8"),
    "an index that leads out": (lambda f: remap(f, b=f"../base/{SECOND_SHARD}"), "not a file in"),
    "a lost tensor": (lambda f: remap(f, lost=SECOND_SHARD), '"lost", which no shard holds'),
    "a tensor in two shards": (lambda f: save(f / SECOND_SHARD, BASE), "appears twice"),
    "a dangling link": (lambda f: (f / "vocab.json").symlink_to("nowhere"), "vocab.json"),
    "only a pickle": (lambda f: leave_only(f, "pytorch_model.bin"), "pickle"),
    "rival files": (lambda f: leave_only(f, "a.safetensors", "b.safetensors"), "name one file"),
    "nothing": (leave_only, "no .safetensors file"),
}


@pytest.mark.parametrize("fault", FOLDERS)
def test_a_broken_folder(here, fault):
    spoil, cause = FOLDERS[fault]
    spoil(save_folder(here / "bad", BASE, 2))
    assert_checkpoint_refused(here, "bad", cause)


def test_paths_that_are_no_checkpoint(here):
    os.mkfifo("pipe")
    assert_checkpoint_refused(here, "pipe", "not a regular file")
    assert_checkpoint_refused(here, "absent", "No such file")
    assert_checkpoint_refused(here, f"base/{INDEX}", "name the folder")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"diff base next -o base/{SECOND_SHARD}", "is an input"),
        (f"diff base next -o next/../next/{INDEX}", "is an input"),
        ("diff base next -o next/config.json", "is an input"),
        ("diff base next -o next", "is a folder"),
        ("diff base next -o absent/step.delta", "no folder absent"),
        ("diff base next -o pipe", "not a file or folder"),
        ("diff base next -o link", "symbolic link"),
        ("apply base step.delta -o folder-link/", "symbolic link"),
        ("apply base step.delta -o base", "not empty"),
        ("apply base step.delta -o file", "the result is a folder"),
        ("apply file step.delta -o file", "is an input"),
        ("apply file step.delta -o step.delta", "is an input"),
        ("apply file step.delta -o empty", "the result is a file"),
    ],
)
def test_an_output_that_would_destroy_something(here, line, cause):
    os.mkfifo("pipe")
    (here / "empty").mkdir()
    (here / "link").symlink_to(save(here / "file", BASE))
    (here / "folder-link").symlink_to("empty")
    assert cause in refusal(here, line)


WRITERS = ["diff base next --encoding dense", "apply base step.delta", "apply file step.delta"]


@pytest.mark.parametrize("line", WRITERS)
def test_a_write_that_fails_keeps_the_old_output(here, line):
    save(here / "file", BASE)
    if line != "apply base step.delta":
        (here / "out").write_text("the last good one")
    limit = (20_000, 20_000)
    message = refusal(
        here, f"{line} -o out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert "cannot write out" in message and "File too large" in message


@pytest.mark.parametrize("line", WRITERS)
def test_a_full_disk(here, line):
    save(here / "file", BASE)
    (here / "disk").mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=16k tmpfs disk"
    if subprocess.run([*mounted, mount], capture_output=True).returncode:
        pytest.skip("mounting is not allowed here; the test with a file size limit stands in")
    script = f'{mount} && "$0" {line} -o disk/out; echo $?; ls -A disk'
    done = subprocess.run([*mounted, script, SPARROW], capture_output=True, text=True, timeout=60)
    assert done.stdout == "1\n"
    assert "cannot write disk/out" in done.stderr and "No space left" in done.stderr


def test_a_delta_does_not_replace_other_weights(here):
    save(here / "precious.safetensors", BASE)
    assert "holds weights" in refusal(here, "diff base next -o precious.safetensors")
    run("diff", "next", "base", "-o", "step.delta")


def test_files_and_folders_are_not_taken_for_each_other(here):
    save(here / "lone.safetensors", BASE)
    assert "is a folder" in refusal(here, "diff base next -o new/")
    assert "is a folder" in refusal(here, "apply lone.safetensors step.delta -o new/")
    assert "a delta is expected" in refusal(here, "apply base next -o new")


def test_a_hubs_secrets_do_not_travel_with_a_model(here):
    url = f"sparrow://{'a' * 32}@host:1/{'b' * 64}"
    (here / "next" / "launch.sh").write_text(f"export SPARROW_HUB={url}\n")
    (here / "next" / "trainer.url").write_text(url, encoding="utf-16")
    (here / "next" / "README.md").write_text("A URL is sparrow://TOKEN@HOST:PORT/FINGERPRINT.")
    assert run("diff", "base", "next", "-o", "step.delta").stderr.count("a secret") == 2
    run("apply", "base", "step.delta", "-o", "out")
    names = {path.name for path in (here / "out").iterdir()}
    assert "README.md" in names and not names & {"launch.sh", "trainer.url"}

    (here / "next" / "hub.pem").write_text("a key")
    assert "also a hub's folder" in refusal(here, "diff base next -o other.delta")
