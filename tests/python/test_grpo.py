import math
import statistics
from itertools import islice

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import tiny
from sparrowrl._demo import task
from sparrowrl._train import losses
from sparrowrl._train.policy import Policy, learning_rate_for
from sparrowrl._weights import serving_tensors
from sparrowrl.rollouts import Rollout


def rollout(prompt, completion, logprobs):
    return Rollout(
        prompt_tokens=prompt,
        completion_tokens=completion,
        logprobs=logprobs,
        text="",
        finish_reason="length",
    )


def train_one_step(policy, engine, jobs):
    for each in serving_tensors(policy.model):
        engine.write_tensor(each.name, each.cast())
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


def test_advantages():
    third = 1 / math.sqrt(3)
    assert losses.group_advantages([1, 0, 0, 0]) == pytest.approx(
        [3 * third, -third, -third, -third]
    )
    assert losses.group_advantages([0.1, 0.1, 0.1]) == [0, 0, 0]
    assert losses.group_advantages([0.7]) == [0]


@pytest.mark.parametrize("rewards", [[1.0, math.nan], [1.0, math.inf]])
def test_rewards_must_be_finite(rewards):
    with pytest.raises(ValueError, match="rewards must be finite"):
        losses.group_advantages(rewards)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (1.5, -2.0, 3.0, 3.0),
        (0.5, -2.0, 1.6, 0.0),
    ],
)
def test_clipping_stops_only_moves_that_have_gone_far_enough(ratio, advantage, loss, gradient):
    logprob = torch.tensor(-3 + math.log(ratio), requires_grad=True)
    result = losses.clipped_loss(logprob, torch.tensor(-3.0), torch.tensor(advantage))
    result.backward()
    assert (result.item(), logprob.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("micro_batch", [1, 3, 16])
def test_loss_and_gradient_equal_a_token_by_token_calculation(family, micro_batch):
    model = tiny.make_model(family)
    groups = [
        [rollout([5, 6, 7, 8], [9, 0], [-5.5, -6.2]), rollout([5, 6, 7, 8], [3], [-5.0])],
        [rollout([0], [1, 2, 3], [-5.6, -4.9, -6.1]), rollout([0], [4, 4], [-5.5, -6.5])],
    ]
    terms, gaps = [], []
    for each, advantage in zip(groups[0] + groups[1], [1, -1, -1, 1], strict=True):
        context = list(each.prompt_tokens)
        for token, actor_logprob in zip(each.completion_tokens, each.logprobs, strict=True):
            probability = (model(torch.tensor([context])).logits[0, -1] / 0.8).softmax(0)[token]
            ratio = probability / math.exp(actor_logprob)
            terms.append(-ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(min=0.8))
            gaps.append(abs(math.log(ratio.item())))
            context.append(token)
    expected = sum(terms) / len(terms)
    gradients = torch.autograd.grad(expected, list(model.parameters()))

    report = losses.accumulate_gradients(
        model, groups, [[1, 0], [2, 7]], temperature=0.8, micro_batch=micro_batch
    )
    assert report.loss == pytest.approx(expected.item(), abs=1e-5)
    assert report.logprob_gap == pytest.approx(statistics.mean(gaps), abs=1e-5)
    torch.testing.assert_close([each.grad for each in model.parameters()], list(gradients))


def test_a_token_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="token 257, but the model has only 257"):
        losses.completion_logprobs(tiny.make_model(), [rollout([1], [257], [-1.0])])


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
