"""The gradient of `sparrow train` against that of TRL's GRPO loss, on one batch."""

import contextlib
import random

import pytest
import torch

import tiny
import trl_grpo
from sparrowrl import Rollout
from sparrowrl._commands.train import losses

REWARDS = [[1, 0, 0, 0.5], [1, 1, 1, 1], [0, 2, 3, 3]]


def make_rollout(draw, prompt):
    count = draw.randint(1, 20)
    return Rollout(
        prompt_tokens=prompt,
        completion_tokens=[draw.randrange(257) for _ in range(count)],
        logprobs=[draw.gauss(-5.6, 0.4) for _ in range(count)],
        loss_mask=[1, *(draw.random() < 0.8 for _ in range(count - 1))],
        text="",
        finish_reason="stop",
    )


@pytest.mark.parametrize("kl", [0.0, 0.2])
@pytest.mark.parametrize(
    ("average", "loss_type"), [("token", "dapo"), ("sequence", "grpo"), ("constant", "dr_grpo")]
)
def test_the_gradient_is_trls(tmp_path, average, loss_type, kl):
    draw = random.Random(0)
    groups = [[make_rollout(draw, list(range(1, 3 + 2 * g))) for _ in range(4)] for g in range(3)]
    rollouts = [each for group in groups for each in group]
    model, start = tiny.make_model(), tiny.make_model(seed=1)
    shared = {"temperature": 0.9}
    report = losses.accumulate_gradients(
        model,
        groups,
        REWARDS,
        micro_batch_tokens=40,
        at_the_start=lambda: contextlib.nullcontext(start),
        **shared | {"kl": kl, "clip_high": 0.28, "average": average, "max_new_tokens": 24},
    )

    settings = {
        "beta": kl,
        "epsilon_high": 0.28,
        "loss_type": loss_type,
        "max_completion_length": 24,
    }
    folder = tiny.make_folder(tmp_path / "model")
    settings["model_init_kwargs"] = {"dtype": torch.float32}
    trainer = trl_grpo.make_trainer(
        str(folder), tiny.make_tokenizer(), tmp_path, **shared | settings
    )
    rewards = torch.tensor(REWARDS)
    spread = rewards.std(1, correction=0, keepdim=True).clamp(min=1e-4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).flatten().tolist()
    inputs = trl_grpo.inputs_of(rollouts, advantages, sum(sum(each.loss_mask) for each in rollouts))
    with torch.no_grad():
        inputs["ref_per_token_logps"] = trl_grpo.pad(
            [
                (start(torch.tensor([r.prompt_tokens + r.completion_tokens])).logits[0] / 0.9)
                .log_softmax(-1)[len(r.prompt_tokens) - 1 : -1]
                .gather(1, torch.tensor(r.completion_tokens)[:, None])[:, 0]
                for r in rollouts
            ]
        )
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    assert 0 < report.share_clipped < 1
    assert report.loss == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(
        {name: each.grad for name, each in model.named_parameters()},
        {name: each.grad for name, each in trainer.model.named_parameters()},
    )
