import math
import statistics
from itertools import islice

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import tiny
from sparrowrl._commands.demo import task
from sparrowrl._commands.train import losses
from sparrowrl._commands.train.learning_rate import learning_rate_for
from sparrowrl._commands.train.policy import Policy
from sparrowrl._weights import serving_tensors


def train_one_step(policy, engine, jobs):
    for each in serving_tensors(policy.model):
        engine._write_tensor(each.name, each.cast())
    batch = list(islice(jobs, 2))
    groups = list(map(engine.generate, batch))
    rewards = [
        [task.reward(job.prompt, each.text) for each in group]
        for job, group in zip(batch, groups, strict=True)
    ]
    losses.accumulate_gradients(policy.model, groups, rewards)
    policy.step()
    return statistics.mean(reward for group in rewards for reward in group)


def weights(policy):
    return parameters_to_vector(policy.model.parameters()).detach()


def test_training_raises_the_reward(tmp_path):
    policy = Policy(tiny.make_folder(tmp_path), learning_rate=3e-3)
    engine, jobs = tiny.make_engine(tmp_path, policy.model), task.jobs(samples=8)
    rewards = [train_one_step(policy, engine, jobs) for _ in range(25)]
    assert statistics.mean(rewards[-3:]) > 3 * statistics.mean(rewards[:3])


@pytest.mark.parametrize("dither", [True, False])
def test_the_default_rate_changes_about_one_weight_in_a_hundred(tmp_path, dither):
    policy = Policy(tiny.make_folder(tmp_path), dither=dither)
    engine, jobs = tiny.make_engine(tmp_path, policy.model), task.jobs(samples=8)
    shares = []
    for _ in range(8):
        before = weights(policy).bfloat16()
        train_one_step(policy, engine, jobs)
        shares.append((weights(policy).bfloat16() != before).float().mean().item())
    assert 0.007 < statistics.mean(shares) < 0.014


def test_the_rate_follows_the_scale_of_the_weights():
    masters = [parameter.detach() for parameter in tiny.make_model().parameters()]
    rate = learning_rate_for(masters, share=0.01)
    larger = [64 * master for master in masters]
    assert learning_rate_for(larger, share=0.01) == pytest.approx(64 * rate, rel=0.1)


def test_small_steps_add_up_in_the_masters_while_the_model_stays_on_bf16_values(tmp_path):
    policy = Policy(tiny.make_folder(tmp_path), learning_rate=1e-3, dither=False)
    norm = policy.model.get_parameter("model.norm.weight")
    seen = []
    for _ in range(6):
        norm.sum().backward()
        policy.step()
        seen.append(norm[0].item())
    # Just under 1, bf16 values are 1/256 apart.
    assert seen == [1 - gaps / 256 for gaps in (0, 1, 1, 1, 1, 2)]


def test_dithered_masters_still_round_to_the_checkpoint(tmp_path):
    # GPT-2's biases start at zero and its norms at a power of two: the awkward values.
    policy = Policy(tiny.make_folder(tmp_path, "gpt2"), device="cpu")
    checkpoint = parameters_to_vector(tiny.make_model("gpt2").parameters())
    masters = parameters_to_vector(policy.masters)
    assert torch.equal(weights(policy), checkpoint)
    assert torch.equal(masters.bfloat16().float(), checkpoint)
    assert (masters != checkpoint).float().mean() > 0.95


def test_the_model_computes_in_fp32_with_dropout_off(tmp_path):
    model = Policy(tiny.make_folder(tmp_path, "gpt2"), device="cpu").model
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(model(tokens).logits, model(tokens).logits)


def test_a_gradient_that_is_not_finite_leaves_the_weights_alone(tmp_path):
    policy = Policy(tiny.make_folder(tmp_path))
    before = weights(policy)
    (next(policy.model.parameters()).sum() * math.nan).backward()
    with pytest.raises(ValueError, match="not finite"):
        policy.step()
    assert torch.equal(weights(policy), before)


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_model_that_cannot_be_loaded_gets_one_line(tmp_path, name):
    with pytest.raises(OSError, match=r"^cannot load the model [^\n]+$"):
        Policy(tmp_path / name)


def test_a_folder_without_a_tokenizer_is_named_as_such(tmp_path):
    tiny.make_model().save_pretrained(tmp_path)
    with pytest.raises(OSError, match="tokenizer"):
        Policy(tmp_path)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"recompute": True}, 1e-6), ({"bf16": True}, 0.05)]
)
def test_saving_memory_leaves_the_gradient_as_it_was(tmp_path, options, tolerance):
    folder, gradients, saved = tiny.make_folder(tmp_path), [], []
    for policy in (Policy(folder, device="cpu"), Policy(folder, device="cpu", **options)):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each, sizes=sizes: sizes.append(each.nbytes) or each, lambda each: each
        ):
            policy.model(torch.arange(100)[None], use_cache=False).logits.square().sum().backward()
        gradients.append(parameters_to_vector(each.grad for each in policy.model.parameters()))
        saved.append(sum(sizes))
    assert (gradients[0] - gradients[1]).norm() < tolerance * gradients[0].norm()
    assert saved[1] < 0.8 * saved[0]
