"""Checkpoints in one process. test_train.py has those of several ranks."""

import json
import os
import resource
import signal

import pytest
import torch

import tiny
from clocks import ClockEngine
from command import ROOT
from sparrowrl import FileError, FormatError, MismatchError, Trainer
from sparrowrl._commands.train import checkpoints
from sparrowrl._commands.train.policy import Policy
from sparrowrl._commands.train.prompts import Prompts
from sparrowrl._commands.train.step_log import open_log


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_folder(tmp_path_factory.mktemp("qwen3"))


def make_policy(model, **options):
    return Policy(model, learning_rate=1e-3, device="cpu", **options)


def train(policy, steps=1):
    for _ in range(steps):
        policy.model(torch.tensor([[1, 2, 3]])).logits.square().mean().backward()
        policy.step()
    return policy


def save(run, policy, step, keep=1):
    return checkpoints.save(run, policy, checkpoints.Progress(step, "p", {"at": step}), keep=keep)


def load(run, policy):
    return checkpoints.load(run, policy, prompts="p")


def assert_same(one, other):
    torch.testing.assert_close(one.state(), other.state(), rtol=0, atol=0)
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_resumed_policy_goes_on_bit_for_bit(tmp_path, model, bf16):
    first, second = train(make_policy(model, bf16=bf16), 2), make_policy(model, bf16=bf16)
    assert load(tmp_path, second) is None
    save(tmp_path, first, 2)
    assert load(tmp_path, second) == checkpoints.Progress(2, "p", {"at": 2})
    assert_same(train(first, 2), train(second, 2))


class Blind(ClockEngine):
    def activate(self, update):
        self.weights = {"time": [0]}


def test_the_golden_checkpoint_resumes(tmp_path, hub, add_actor):
    """`sparrow train --raw --batch-size 2 --max-lag 0 --steps 2` wrote it, on two ranks."""
    golden = ROOT / "tests/golden/train-1"
    sizes = {"hidden_size": 4, "intermediate_size": 4, "head_dim": 2, "num_hidden_layers": 1}
    policy = make_policy(tiny.make_folder(tmp_path / "model", seed=1, **sizes))
    prompts = Prompts(str(golden / "prompts.jsonl"), raw=True)
    saved = checkpoints.load(golden, policy, prompts=prompts.fingerprint)
    assert all(each.any() for kind in policy.state().values() for each in kind.values())

    last = json.loads((golden / "log.jsonl").read_text().splitlines()[-1])
    add_actor(Blind)
    with Trainer(hub.trainer_url, policy.model, files={}, timeout=60) as run:
        assert (saved.step, run.wait().digest) == (last["step"], last["digest"])
        run.load_state_dict(saved.trainer)
        batch = next(run.batches(prompts.stream(has_chat_template=False), size=2, group=1))
    assert [group.prompt for group in batch] == ["p1", "p2"]


def test_only_the_newest_are_kept_and_nothing_else_is_touched(tmp_path, model):
    policy = make_policy(model)
    (tmp_path / "checkpoint-best").mkdir()
    for step in (5, 999_999, 1_000_000):
        save(tmp_path, policy, step, keep=2)
    kept = {"checkpoint-999999", "checkpoint-1000000", "checkpoint-best"}
    assert {each.name for each in tmp_path.iterdir()} == kept
    assert load(tmp_path, policy).step == 1_000_000


def save_until_killed(run, policy, step, calls):
    """In a child that gets kill -9 before so many calls on files. Returns whether it did."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    countdown = iter(range(calls, -1, -1))

    def fatal(call):
        def wrapped(*arguments, **options):
            if next(countdown) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)

        return wrapped

    try:
        # The parent's pool of threads does not exist here.
        torch.set_num_threads(1)
        for name in ("mkdir", "fsync", "rename", "unlink", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        save(run, policy, step)
        os._exit(0)
    finally:
        os._exit(1)


def test_kill_9_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, model):
    policies = {1: train(make_policy(model)), 2: train(make_policy(model), 2)}
    resumed, seen, killed = make_policy(model), [], True
    while killed:
        (run := tmp_path / str(len(seen))).mkdir()
        save(run, policies[1], 1)
        killed = save_until_killed(run, policies[2], 2, calls=len(seen))
        seen.append(load(run, resumed).step)
        assert_same(resumed, policies[seen[-1]])
        save(run, resumed, 3)
        assert [each.name for each in run.iterdir()] == ["checkpoint-000003"]
    assert seen == sorted(seen)
    assert min(seen.count(1), seen.count(2)) > 5


def test_a_failed_write_keeps_the_last_checkpoint(tmp_path, model):
    policy = make_policy(model)
    save(tmp_path, policy, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(FileError, match=r"cannot save .*checkpoint-000002"):
            save(tmp_path, policy, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.name for each in tmp_path.iterdir()] == ["checkpoint-000001"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("exp_avg-0.safetensors", lambda data: data[:-1] + b"\1"),
        ("masters-0.safetensors", lambda data: data[:-4]),
        ("state.json", lambda data: data[:20]),
        ("state.json", lambda data: data.replace(b'"ranks": 1', b'"ranks": 2')),
        ("state.json", lambda data: b"[]"),
    ],
)
def test_damage_is_reported(tmp_path, model, name, damage):
    policy = make_policy(model)
    path = save(tmp_path, policy, 1) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FormatError, match=r"cannot resume from .*checkpoint-000001: "):
        load(tmp_path, policy)


def test_another_run_is_not_resumed(tmp_path, model):
    policy = make_policy(model)
    state = save(tmp_path, policy, 1) / "state.json"
    with pytest.raises(MismatchError, match="another model"):
        load(tmp_path, make_policy(tiny.make_folder(tmp_path / "gpt2", "gpt2")))
    with pytest.raises(MismatchError, match="other prompts"):
        checkpoints.load(tmp_path, policy, prompts="q")
    state.write_text('{"format": 2}')
    with pytest.raises(MismatchError, match="has format 2"):
        load(tmp_path, policy)


def test_the_log_mends_a_torn_line_and_locks_the_folder(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"step": 1}\n{"ste')
    with open_log(tmp_path) as log:
        log({"step": 2})
        with pytest.raises(FileError, match="another trainer is using"), open_log(tmp_path):
            pass
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2]
