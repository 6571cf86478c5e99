"""Chains of deltas, and the ways in which other systems' chains have gone wrong."""

import os
import shutil

import numpy as np
import pytest

from checkpoints import (
    contents,
    load,
    models,
    rebuild,
    save,
    save_folder,
    side_files,
    small_models,
)
from command import digest, failure, run, run_json, write_anchor
from reference_decoder import Tensor


def diff_in_turn(folder, checkpoints):
    deltas = [folder / f"{i}.delta" for i in range(1, len(checkpoints))]
    for i, delta in enumerate(deltas):
        run("diff", checkpoints[i], checkpoints[i + 1], "-o", delta)
    return deltas


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_every_prefix_of_a_chain_whose_layout_changes(tmp_path, kind):
    steps = small_models(6)
    del steps[3]["b"]
    steps.append(steps[0])  # a rollback
    shards, configs = [1, 1, 1, 2, 3, 3, 3], [b"0", b"0", b"0", b"0", b"1", b"2", b"2"]
    folders = [
        save_folder(tmp_path / f"v{i}", step, shards[i], {"config.json": configs[i]})
        for i, step in enumerate(steps)
    ]
    deltas = diff_in_turn(tmp_path, folders)
    base = folders[0] if kind == "folder" else folders[0] / "model.safetensors"
    for count in range(1, len(steps)):
        out = tmp_path / f"out{count}"
        assert run_json("apply", base, *deltas[:count], "-o", out) == {
            "digest": digest(folders[count])
        }
        assert load(out) == steps[count] and out.is_dir() == (kind == "folder")
        if kind == "folder":
            assert contents(out).keys() == contents(folders[count]).keys()
            assert side_files(out) == side_files(folders[count])
    assert not list(tmp_path.glob(".*"))


def test_publishing_every_third_step_is_exact(tmp_path):
    steps = small_models(10)[::3]
    paths = [save(tmp_path / f"v{i}", step) for i, step in enumerate(steps)]
    run("apply", paths[0], *diff_in_turn(tmp_path, paths), "-o", tmp_path / "out")
    assert load(tmp_path / "out") == steps[-1]


def test_an_empty_delta_is_exact(tmp_path):
    base = save(tmp_path / "base", small_models()[0])
    assert load(rebuild(base, base, tmp_path)) == load(base)
    assert run_json("inspect", tmp_path / "step.delta")["changed"] == 0


@pytest.mark.parametrize("encoding", ["adaptive", "varint"])
@pytest.mark.parametrize("dtype", ["BF16", "F32", "I64"])
def test_a_change_to_any_one_byte_of_a_value_is_exact(tmp_path, dtype, encoding):
    base = models({"w": (dtype, (1000,))})[0]
    data, width = bytearray(base["w"].data), base["w"].width
    for byte in range(width):
        data[100 * byte * width + byte] ^= 0x80
    stepped = {"w": Tensor(dtype, (1000,), bytes(data))}
    paths = save(tmp_path / "base", base), save(tmp_path / "next", stepped)
    assert load(rebuild(*paths, tmp_path, "--encoding", encoding)) == stepped
    assert run_json("inspect", tmp_path / "step.delta")["changed"] == width


def test_nans_infinities_and_signed_zeros_are_values_like_any_other(tmp_path):
    special = np.array([0x0000, 0x8000, 0x7F80, 0xFF80, 0x7FC0, 0x7FC1, 0xFFFF, 0x3F80], "<u2")
    base = {"w": Tensor("BF16", (64,), special.repeat(8).tobytes())}
    stepped = {"w": Tensor("BF16", (64,), np.tile(special, 8).tobytes())}
    assert (
        load(rebuild(save(tmp_path / "a", base), save(tmp_path / "b", stepped), tmp_path))
        == stepped
    )
    assert run_json("inspect", tmp_path / "step.delta")["changed"] == 56


def test_an_anchor_holds_the_frozen_tensors_and_needs_nothing_of_its_base(tmp_path):
    steps = small_models(3)
    steps[1]["c"] = steps[2]["c"] = steps[0]["c"]
    files = {"config.json": b"{}"}
    folders = [save_folder(tmp_path / f"v{i}", step, files=files) for i, step in enumerate(steps)]
    write_anchor(folders[1], tmp_path / "anchor")
    assert run_json("inspect", tmp_path / "anchor")["base"] is None
    deltas = diff_in_turn(tmp_path, folders)
    chains = {
        save_folder(tmp_path / "empty", {}): [tmp_path / "anchor", deltas[1]],
        folders[0]: [*deltas, tmp_path / "anchor", deltas[1]],
    }
    for base, chain in chains.items():
        run("apply", base, *chain, "-o", tmp_path / "out")
        assert load(tmp_path / "out") == steps[2] and side_files(tmp_path / "out") == files
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize("order", [[1], [1, 0], [0, 2], [0, 0], [0, 1, 2, 2]])
def test_a_pruned_repeated_or_shuffled_chain_is_refused_before_any_write(tmp_path, order):
    paths = [save(tmp_path / f"v{i}", step) for i, step in enumerate(small_models(4))]
    deltas = diff_in_turn(tmp_path, paths)
    os.utime(tmp_path, (0, 0))
    message = failure("apply", paths[0], *(deltas[i] for i in order), "-o", tmp_path / "out")
    assert "wrong base" in message and sum(digest(path) in message for path in paths) == 2
    assert tmp_path.stat().st_mtime == 0
