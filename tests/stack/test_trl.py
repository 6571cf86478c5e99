"""The real AsyncGRPOTrainer, with a real hub and actor. Only its GPU calls are replaced."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.distributed_c10d import _set_pg_timeout
from trl.experimental.async_grpo import AsyncGRPOConfig

import sparrowrl
import tiny
from cluster import Hub, wait_for
from sparrowrl.integrations.trl import RemoteGRPOTrainer

ROWS = [{"prompt": [{"role": "user", "content": f"q{n}"}], "number": n} for n in range(64)]


def attention_on_the_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, *_, softmax_scale, **__):
    outputs = []
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (q_start, q_stop), (k_start, k_stop) in bounds:
        queries, keys = q_stop - q_start, k_stop - k_start
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[q_start:q_stop].transpose(0, 1),
            key[k_start:k_stop].transpose(0, 1),
            value[k_start:k_stop].transpose(0, 1),
            attn_mask=torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries),
            scale=softmax_scale,
            enable_gqa=True,
        )
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


def replace_gpu_calls(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "none")
    kernel = SimpleNamespace(flash_attn_varlen_func=attention_on_the_cpu)
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and "_flash_attn" in vars(module):
            monkeypatch.setattr(module, "_flash_attn", lambda: kernel)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    replace_gpu_calls(monkeypatch)


@pytest.fixture
def served_hub(tmp_path):
    stop = threading.Event()
    with Hub(tmp_path / "hub") as hub, ThreadPoolExecutor(1) as pool:
        actor = pool.submit(sparrowrl.run_actor, hub.actor_url, stop=stop)
        yield hub
        stop.set()
        actor.result()


def make_config(folder, **settings):
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "score_centering": False,
        "learning_rate": 1e-3,
        "num_generations": 4,
        "max_completion_length": 6,
        "max_steps": 4,
        "save_steps": 2,
    }
    return AsyncGRPOConfig(str(folder / "out"), **defaults | settings)


def make_trainer(hub, model, config, reward, **more):
    remote = {"hub": hub.trainer_url, "batch_size": 4, "hub_options": {"timeout": 120}}
    return RemoteGRPOTrainer(str(model), reward, config, Dataset.from_list(ROWS), **remote, **more)


def token_sum(completion_ids, **_):
    return [sum(each) / 1000 for each in completion_ids]


def saved_digest(model, folder):
    tiny.save(model, folder)
    return sparrowrl.digest(folder)


def newest_digest(hub):
    with sparrowrl.Publisher(hub.trainer_url) as publisher:
        return publisher.wait().digest


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_trl_trains_on_remote_rollouts_and_the_hub_has_its_weights(served_hub, tmp_path, family):
    model = tiny.make_folder(tmp_path / "model", family)
    config = make_config(
        tmp_path, chat_template_kwargs={"unused": 1} if family == "qwen3" else None
    )
    trainer = make_trainer(served_hub, model, config, token_sum)
    trainer.train()
    trained = saved_digest(trainer.model, tmp_path / "trained")
    assert newest_digest(served_hub) == trained != sparrowrl.digest(model)
    first, *later = (each for each in trainer.state.log_history if "loss" in each)
    assert len(later) == 3
    # The first step trains on the very weights that sampled, so tokens and logprobs must line up.
    assert first["sample/staleness_max"] == 0
    ratio = first.get("ratio") or first["sampling/importance_sampling_ratio/mean"]
    assert ratio == pytest.approx(1, abs=1e-3)
    assert all(0 <= each["sample/staleness_max"] <= config.max_staleness for each in later)


@pytest.mark.parametrize("setting", [{"top_k": 5}, {"top_k": 50, "top_p": 0.5, "temperature": 0.7}])
def test_the_ratio_starts_at_one_under_truncation(served_hub, tmp_path, setting):
    config = make_config(tmp_path, max_steps=1, **setting)
    trainer = make_trainer(served_hub, tiny.make_folder(tmp_path / "model"), config, token_sum)
    trainer.train()
    [first] = (each for each in trainer.state.log_history if "loss" in each)
    ratio = first.get("ratio") or first["sampling/importance_sampling_ratio/mean"]
    assert ratio == pytest.approx(1, abs=1e-3)
    assert first["grad_norm"] > 0


def test_a_resume_goes_on_with_the_next_prompt(served_hub, tmp_path):
    seen, loops = [], set()

    async def noting(prompts, completions, number, **rest):
        assert prompts[0] == ROWS[number[0]]["prompt"]
        assert completions[0][0]["role"] == "assistant"
        seen.append(number[0])
        loops.add(asyncio.get_running_loop())
        return token_sum(**rest) if number[0] % 2 else [1.0] * len(prompts)

    model = tiny.make_folder(tmp_path / "model")
    make_trainer(served_hub, model, make_config(tmp_path, max_steps=2), noting).train()
    checkpoint = tmp_path / "out" / "checkpoint-2"
    consumed = json.loads((checkpoint / "rollout_state.json").read_text())["prompt_index"]
    seen.clear()
    resumed = make_trainer(served_hub, model, make_config(tmp_path), noting)
    resumed.train(resume_from_checkpoint=str(checkpoint))
    assert seen[0] == consumed > 0
    assert resumed.state.global_step == 4
    assert len(loops) == 2


def test_an_adapter_is_sent_merged(served_hub, tmp_path):
    model = tiny.make_folder(tmp_path / "model")
    adapter = LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    trainer = make_trainer(served_hub, model, make_config(tmp_path), token_sum, peft_config=adapter)
    trainer.train()
    merged = saved_digest(trainer.model, tmp_path / "trained")
    assert newest_digest(served_hub) == merged != sparrowrl.digest(model)


@pytest.mark.parametrize(
    ("reward", "rows", "error", "words"),
    [
        (lambda **_: [1.0], ROWS, sparrowrl.InvalidError, "1 rewards for 4 completions"),
        (lambda **_: sys.exit("the tool quit"), ROWS, SystemExit, "the tool quit"),
        (token_sum, [], sparrowrl.InvalidError, "train_dataset is empty"),
    ],
)
def test_a_failing_reward_or_data_set_ends_the_training(
    served_hub, tmp_path, reward, rows, error, words
):
    model = tiny.make_folder(tmp_path / "model")
    trainer = make_trainer(served_hub, model, make_config(tmp_path), reward)
    trainer.train_dataset = Dataset.from_list(rows)
    with pytest.raises(error, match=words):
        trainer.train()


@pytest.mark.parametrize("setting", [{"score_centering": True}, {"min_p": 0.1, "top_k": 5}])
def test_settings_that_actors_cannot_honour_are_refused(served_hub, tmp_path, setting):
    with pytest.raises(sparrowrl.InvalidError, match=next(iter(setting))):
        make_trainer(served_hub, "unused", make_config(tmp_path, **setting), token_sum)


DDP_TIMEOUT = 15


@contextmanager
def two_processes(hub, folder, timeout):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=2", __file__, hub.trainer_url, folder, str(timeout)]
    with subprocess.Popen([sys.executable, *torchrun, *script]) as job:
        try:
            yield job
        finally:
            job.terminate()


def assert_outlasts_ddp_timeout(job):
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(DDP_TIMEOUT + 10)


def test_two_processes_train_together_though_actor_and_hub_are_late(tmp_path):
    model, stop = tiny.make_folder(tmp_path / "model"), threading.Event()
    with (
        Hub(tmp_path / "hub") as hub,
        ThreadPoolExecutor(1) as pool,
        two_processes(hub, tmp_path, timeout=600) as job,
    ):
        wait_for(lambda: hub.status()["version"], "the first version", 600)
        assert_outlasts_ddp_timeout(job)
        pool.submit(sparrowrl.run_actor, hub.actor_url, stop=stop)
        try:
            # With samples in hand, the trainer next waits for the hub to take a version.
            wait_for((tmp_path / "scoring").exists, "the first batch", 600)
            hub.process.send_signal(signal.SIGSTOP)
            (tmp_path / "scoring").unlink()
            assert_outlasts_ddp_timeout(job)
            hub.process.send_signal(signal.SIGCONT)
            assert job.wait(600) == 0
        finally:
            stop.set()
        trained = sparrowrl.digest(tmp_path / "trained")
        assert newest_digest(hub) == trained != sparrowrl.digest(model)


def test_the_trainers_own_timeout_ends_both_processes(tmp_path):
    tiny.make_folder(tmp_path / "model")
    with Hub(tmp_path / "hub") as hub, two_processes(hub, tmp_path, timeout=10) as job:
        assert job.wait(600) == 0
    assert "gave up after 10 seconds" in (tmp_path / "error-0").read_text()
    assert "the main process failed" in (tmp_path / "error-1").read_text()


def train_as_one_of_two(hub_url, folder, timeout):
    replace_gpu_calls(pytest.MonkeyPatch())
    calls = count()

    def reward(**columns):
        if next(calls) == 0:
            (folder / "scoring").touch()
            wait_for(lambda: not (folder / "scoring").exists(), "the test to stop the hub")
        return token_sum(**columns)

    config = make_config(folder, ddp_timeout=DDP_TIMEOUT, token_budget=48)
    remote = {"hub": hub_url, "batch_size": 16, "hub_options": {"timeout": timeout}}
    rows = Dataset.from_list(ROWS)
    trainer = RemoteGRPOTrainer(str(folder / "model"), reward, config, rows, **remote)
    assert trainer.accelerator.num_processes == 2
    # The config made the process group, and gives it the timeout only where there is a GPU.
    _set_pg_timeout(config.ddp_timeout_delta)
    try:
        trainer.train()
    except sparrowrl.SparrowError as error:
        (folder / f"error-{trainer.accelerator.process_index}").write_text(str(error))
    else:
        if trainer.accelerator.is_main_process:
            tiny.save(trainer.model, folder / "trained")


if __name__ == "__main__":
    train_as_one_of_two(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
