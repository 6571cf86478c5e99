"""verl's own main_ppo on two CPU ranks, through a real hub and actor."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
import psutil
import pytest
import torch

import tiny
from clocks import add_actor  # noqa: F401
from cluster import Hub, wait_for
from command import ROOT
from sparrowrl.engines.transformers import TransformersEngine

PARTS = Path(__file__).with_name("verl_parts")
# Between the actor's mean logprob of a rollout and verl's, which is computed in bf16.
GAP, ROUNDING = "rollout_corr/log_ppl_abs_diff", 0.025
GRPO = """
    algorithm.adv_estimator=grpo
    data.train_batch_size=4 data.max_prompt_length=48 data.max_response_length=32
    data.dataloader_num_workers=0 data.filter_overlong_prompts=false
    actor_rollout_ref.actor.optim.lr=1e-3
    actor_rollout_ref.actor.ppo_mini_batch_size=4
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8
    actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.n=4
    actor_rollout_ref.rollout.temperature=0.8
    actor_rollout_ref.rollout.calculate_log_probs=true
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=8
    reward.custom_reward_function.name=reward
    trainer.n_gpus_per_node=2 trainer.logger=[file] trainer.val_before_train=false
    trainer.save_freq=3
"""
ON_THE_CPU = """
    trainer.device=cpu
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.model.use_remove_padding=false
    actor_rollout_ref.actor.use_torch_compile=false
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=false
    actor_rollout_ref.ref.fsdp_config.use_torch_compile=false
    actor_rollout_ref.rollout.agent.num_workers=1 reward.num_workers=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=2
    +ray_kwargs.ray_init.include_dashboard=false
    +ray_kwargs.ray_init.object_store_memory=200000000
"""


@pytest.fixture
def hub(tmp_path):
    assert list(psutil.net_if_addrs()) == ["lo"], "run this under tools/loopback-only"
    with Hub(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def held(add_actor):  # noqa: F811
    """What an actor's engine holds, by the step that it was published as."""
    steps = {}

    class Watched(TransformersEngine):
        def activate(self, update):
            super().activate(update)
            state = self._model.state_dict()
            steps[update.version.step] = {name: each.clone() for name, each in state.items()}

    add_actor(Watched)
    return steps


@pytest.fixture
def main_ppo(hub, tmp_path):
    tiny.make_folder(tmp_path / "model", "llama", initializer_range=0.1)
    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": f"Say {number}"}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": number},
        }
        for number in range(64)
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "train.parquet")
    pandas.DataFrame(rows[:2]).to_parquet(tmp_path / "val.parquet")

    def run(*overrides, path=()):
        """Returns the output, and each step's metrics."""
        line = [
            *(sys.executable, "-m", "verl.trainer.main_ppo", *GRPO.split(), *ON_THE_CPU.split()),
            *(f"data.{kind}_files={tmp_path}/{kind}.parquet" for kind in ("train", "val")),
            f"actor_rollout_ref.model.path={tmp_path / 'model'}",
            f"reward.custom_reward_function.path={PARTS / 'verl_task.py'}",
            "trainer.v1.trainer_mode=sparrow",
            f"+trainer.v1.sparrow.hub={hub.trainer_url}",
            *overrides,
        ]
        log, metrics = tmp_path / "verl.log", tmp_path / "metrics.jsonl"
        metrics.write_text("")
        # A socket's path must be short.
        with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
            settings = {
                "PYTHONPATH": os.pathsep.join(map(str, [*path, PARTS, ROOT / "python"])),
                "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu",
                "VERL_ENGINE_DEVICE": "cuda",
                "VERL_PLATFORM": "nvidia",
                "VERL_FILE_LOGGER_PATH": str(metrics),
                **dict.fromkeys(["HOME", "RAY_TMPDIR"], scratch),
                **dict.fromkeys(["HF_HUB_OFFLINE", "OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE"], "1"),
                **dict.fromkeys(
                    ["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], "0"
                ),
            }
            options = {"stdout": output, "stderr": output, "env": os.environ | settings}
            ended = subprocess.run(line, cwd=tmp_path, timeout=600, **options)
        print(log.read_text()[-8000:])
        records = map(json.loads, metrics.read_text().splitlines())
        return ended.returncode, log.read_text(), {each["step"]: each["data"] for each in records}

    return run


def saved_weights(folder, step):
    """verl's own checkpoint, joined from its ranks' shards."""
    files = sorted(folder.glob(f"checkpoints/*/*/global_step_{step}/actor/model_world_size_2_*"))
    first, second = (torch.load(each, weights_only=False) for each in files)
    return {name: torch.cat([first[name].to_local(), second[name].to_local()]) for name in first}


def assert_actor_holds(held, folder, step):
    wait_for(lambda: step in held, f"the actor to take step {step}")
    saved = saved_weights(folder, step)
    assert saved.keys() == held[step].keys()
    for name, tensor in saved.items():
        assert torch.equal(tensor.bfloat16(), held[step][name].bfloat16()), name
    assert any(not torch.equal(held[0][name], held[step][name]) for name in saved)


def column(metrics, name):
    return [each[name] for each in metrics.values() if name in each]


def test_grpo_one_step_behind_and_its_resume(main_ppo, held, hub, tmp_path):
    options = "actor_rollout_ref.actor.strategy=fsdp2", "actor_rollout_ref.actor.use_kl_loss=true"
    status, _, metrics = main_ppo(*options, "trainer.total_training_steps=4")
    assert (status, list(metrics)) == (0, [1, 2, 3, 4])
    assert_actor_holds(held, tmp_path, 4)
    stale = column(metrics, "training/off_policy/trajectory_staleness_worst/max")
    assert (stale[0], max(stale)) == (0, 1)
    # Weights of one step before do show in this measure.
    assert metrics[1][GAP] < ROUNDING < max(column(metrics, GAP))

    # Back to step 3, so that versions and steps no longer agree, on weights that were abandoned.
    [saved] = tmp_path.glob("checkpoints/*/*/global_step_3")
    resume = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={saved}"
    held.pop(3, None)
    status, _, metrics = main_ppo(*options, *resume, "trainer.total_training_steps=6")
    assert (status, list(metrics)) == (0, [4, 5, 6])
    for step in (3, 6):
        assert_actor_holds(held, tmp_path, step)
    assert min(column(metrics, "training/off_policy/trajectory_staleness/min")) >= 0
    assert max(column(metrics, "training/off_policy/trajectory_staleness_worst/max")) == 1


# Under FSDP1 a dense model goes through verl's export of shards, and experts through the whole one.
@pytest.mark.parametrize("has_experts", [False, True])
def test_an_agent_loop_of_ones_own_on_fresh_weights(main_ppo, held, tmp_path, has_experts):
    if has_experts:
        sizes = {"intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 4}
        tiny.make_folder(tmp_path / "model", "olmoe", initializer_range=0.1, **sizes)
    (tmp_path / "loops.yaml").write_text("- {name: two_turns, _target_: verl_task.TwoTurns}\n")
    status, _, metrics = main_ppo(
        "actor_rollout_ref.actor.strategy=fsdp",
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={tmp_path / 'loops.yaml'}",
        "actor_rollout_ref.rollout.agent.default_agent_loop=two_turns",
        "+trainer.v1.sparrow.num_warmup_batches=0",
        "trainer.total_training_steps=3",
        "trainer.test_freq=3",
    )
    assert (status, list(metrics)) == (0, [1, 2, 3])
    assert_actor_holds(held, tmp_path, 3)
    assert column(metrics, "training/off_policy/trajectory_staleness_worst/max") == [0, 0, 0]
    assert any(name.startswith("val-") for name in metrics[3])
    gaps = column(metrics, GAP)
    assert len(gaps) == 3
    assert max(gaps) < ROUNDING


def test_a_release_whose_private_members_differ_says_so(main_ppo):
    status, log, _ = main_ppo(path=[Path(sys.prefix, "older-verl")])
    assert status != 0
    assert "Sparrow cannot drive verl 0.9.0" in log
