"""Trainers on several ranks, under the real torchrun with gloo."""

import json
import os
import subprocess
import sys

import pytest

import command
import sparrowrl
from cluster import Hub, free_port

FOUR = range(4)


def torchrun(ranks, script, *arguments):
    line = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    line += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    line += [command.ROOT / "tests" / "helpers" / script, *arguments]
    settings = {
        "PYTHONPATH": command.ROOT / "python",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }
    with subprocess.Popen(
        line, env={**os.environ, **settings}, stderr=subprocess.PIPE, text=True
    ) as agent:
        try:
            _, log = agent.communicate(timeout=600)
        finally:
            # It ends its ranks on SIGTERM, and would orphan them on SIGKILL.
            agent.terminate()
    return agent.returncode, log


def noted(out, case, ranks):
    return [json.loads((out / f"{case}.{rank}.json").read_text()) for rank in ranks]


def noted_alike(out, case, ranks):
    first, *others = noted(out, case, ranks)
    assert others == [first] * len(others)
    return first


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """What four ranks have noted, of which one was killed at the end."""
    out = tmp_path_factory.mktemp("publishers")
    with Hub(out / "hub") as hub:
        _, log = torchrun(4, "torchrun_publishers.py", hub.trainer_url, out)
        assert (out / "killed.0.json").exists(), log
        yield out, hub


def exact_version(out, case):
    number, digest, share_changed = noted_alike(out, case, FOUR)
    assert digest == command.digest(out / f"{case}.safetensors")
    return number, digest, share_changed


@pytest.mark.parametrize("way", ["ddp", "fsdp", "hsdp", "compiled"])
def test_a_trainer_finds_its_ranks_and_publishes_the_checkpoint(published, way):
    out, _ = published
    number, digest, _ = exact_version(out, f"{way}-start")
    assert digest == command.digest(out / "ddp-start.safetensors")
    after, _, share_changed = exact_version(out, f"{way}-step")
    assert after == number + 1
    assert 0 < share_changed < 0.1


def test_shards_are_read_while_fsdp2_gathers_them(published):
    assert 0 < exact_version(published[0], "behind")[2] < 0.1


def test_a_change_on_one_rank_during_the_read_reaches_all_and_commits_nothing(published):
    out, _ = published
    told = noted(out, "changed", FOUR)
    assert told.pop(1).startswith("InvalidError: 1.weight changed while")
    assert all(each.startswith("RefusedError") for each in told)
    assert exact_version(out, "after-changed")[0] == exact_version(out, "behind")[0] + 1
    assert all(each.startswith("RefusedError") for each in noted(out, "awaited", FOUR))


def test_uneven_shards_are_quantized_as_the_whole_is(published):
    sharded, whole = noted_alike(published[0], "quantized", FOUR)
    assert sharded == whole


def test_a_group_need_not_be_the_world(published):
    out, _ = published
    assert noted_alike(out, "pair", [2, 3]) == command.digest(out / "ddp-start.safetensors")


def test_a_rank_that_cannot_connect_stops_all(published):
    *others, own = noted(published[0], "open", FOUR)
    kind, message = own.split(": ", 1)
    assert kind == "InvalidError"
    assert others == [f"{kind}: on rank 3: {message}"] * 3


@pytest.mark.parametrize(
    ("case", "before", "cause"),
    [
        ("argument", "before-failures", "step is an integer from 0"),
        ("reading", "after-argument", "MemoryError: no room"),
        ("collective", "after-reading", "wrong is new, repeated"),
        ("steps", "after-collective", "the parts disagree about"),
    ],
)
def test_one_ranks_failure_reaches_all_and_commits_nothing(published, case, before, cause):
    out, _ = published
    assert all(cause in told for told in noted(out, case, FOUR))
    number, _, share_changed = exact_version(out, f"after-{case}")
    assert number == exact_version(out, before)[0] + 1
    assert 0 < share_changed < 0.1


def test_a_killed_rank_commits_nothing_and_the_others_are_told(published):
    out, hub = published
    for told in noted(out, "killed", [0, 1, 3]):
        assert told.startswith("UnreachableError: another rank of the trainer is gone")
    number, digest, _ = exact_version(out, "after-steps")
    newest = hub.status()["version"]
    assert (newest["number"], newest["digest"]) == (number, digest)
    hub.publish(out / "ddp-start.safetensors")
    assert hub.status()["version"]["number"] == number + 1


class DigestEngine(sparrowrl.Engine):
    """Its rollouts name the weights that it was last given."""

    def __init__(self, folder):
        assert (folder / "tokenizer.json").exists()

    def activate(self, update):
        self.digest = update.version.digest

    def generate(self, job):
        return [
            sparrowrl.Rollout(
                prompt_tokens=[1],
                completion_tokens=[2, 3 + sample, 256],
                logprobs=[-0.5] * 3,
                text=self.digest,
                finish_reason="stop",
            )
            for sample in range(job.samples)
        ]


def test_fsdp2_trains_on_rollouts_and_resumes_on_other_numbers_of_ranks(hub, add_actor, tmp_path):
    add_actor(DigestEngine)
    last, prompts = None, []
    for ranks in (2, 3, 1):
        status, log = torchrun(ranks, "torchrun_trainer.py", hub.trainer_url, tmp_path)
        assert status == 0, log
        told = noted_alike(tmp_path, f"on-{ranks}", range(ranks))
        first, *steps = told["versions"]
        for version in told["versions"]:
            assert version["digest"] == command.digest(tmp_path / f"version-{version['number']}")
        if last:
            assert first["number"] == last["number"] + 1
            assert (first["digest"], first["changed"]) == (last["digest"], 0)
        for version in [first, *steps] if last else steps:
            assert version["delta_bytes"] < version["dense_bytes"] / 10
        assert all(version["changed"] for version in steps)
        for batch, version in zip(told["batches"], told["versions"], strict=False):
            assert [digest for _, digest in batch] == [version["digest"]] * 2
            prompts += [prompt for prompt, _ in batch]
        last = steps[-1]
    assert prompts == [f"p{index}" for index in range(12)]
    assert last["step"] == 6
