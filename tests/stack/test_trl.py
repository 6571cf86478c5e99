"""The real AsyncGRPOTrainer, with a real hub and actor. Only its GPU calls are replaced."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl.experimental.async_grpo import AsyncGRPOConfig

import sparrowrl
import tiny
from cluster import Hub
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


@pytest.mark.parametrize("setting", [{"score_centering": True}, {"top_k": 5}])
def test_settings_that_actors_cannot_honour_are_refused(served_hub, tmp_path, setting):
    with pytest.raises(sparrowrl.InvalidError, match=next(iter(setting))):
        make_trainer(served_hub, "unused", make_config(tmp_path, **setting), token_sum)


def test_two_processes_train_together(served_hub, tmp_path):
    model = tiny.make_folder(tmp_path / "model")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=2", __file__, served_hub.trainer_url, tmp_path]
    subprocess.run([sys.executable, *torchrun, *script], check=True, timeout=600)
    trained = sparrowrl.digest(tmp_path / "trained")
    assert newest_digest(served_hub) == trained != sparrowrl.digest(model)


def train_as_one_of_two(hub_url, folder):
    replace_gpu_calls(pytest.MonkeyPatch())
    hub = SimpleNamespace(trainer_url=hub_url)
    trainer = make_trainer(hub, folder / "model", make_config(folder), token_sum)
    trainer.train()
    assert trainer.accelerator.num_processes == 2
    if trainer.accelerator.is_main_process:
        tiny.save(trainer.model, folder / "trained")


if __name__ == "__main__":
    train_as_one_of_two(sys.argv[1], Path(sys.argv[2]))
