"""The pieces that four ranks read make up the saved checkpoint, with no element twice."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import sharded_models
import tiny
from command import ROOT
from pieces import assemble, assert_same

RANKS = range(sharded_models.RANKS)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {"PYTHONPATH": ROOT / "python", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # A process that has asked for a GPU cannot fork.
    settings["CUDA_VISIBLE_DEVICES"] = ""
    line = [sys.executable, sharded_models.__file__, folder]
    subprocess.run(line, env={**os.environ, **settings}, check=True, timeout=600)
    return folder


def report_of_every_rank(out, case):
    first, *others = (json.loads((out / f"{case}.{rank}.json").read_text()) for rank in RANKS)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("case", sharded_models.READABLE)
def test_the_shards_make_up_the_checkpoint(out, case, tmp_path):
    report = report_of_every_rank(out, case)
    pieces = [
        (key.split()[0], int(key.split()[1]), values)
        for rank in RANKS
        for key, values in load_file(out / f"{case}.{rank}.safetensors").items()
    ]
    table = [(name, torch.bfloat16, shape) for name, shape in report["shapes"]]
    model = sharded_models.READABLE[case][0]()
    assert_same(assemble(table, pieces), tiny.save(model, tmp_path))
    # An adapter's own small tensors are gathered, and nothing else.
    assert report["gathers"] == sum("lora_" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("columns", "lm_head.weight is sharded by columns"),
        ("partial", "sum is placed as (Partial(sum),)"),
        ("alone", "sharded over several ranks, which must all publish"),
        ("ia3", "cannot be merged shard by shard"),
    ],
)
def test_every_rank_refuses_what_cannot_work(out, case, message):
    assert message in report_of_every_rank(out, case)["error"]
