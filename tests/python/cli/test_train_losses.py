import math

import pytest
import torch

import tiny
from sparrowrl import Rollout
from sparrowrl._attention import without_cudnn_attention
from sparrowrl._commands.train import losses, passes
from sparrowrl._commands.train.policy import Policy

ALGORITHMS = ["grpo", "rloo", "opo"]


def rollout(prompt, completion, logprobs, loss_mask=()):
    return Rollout(
        prompt_tokens=prompt,
        completion_tokens=completion,
        logprobs=logprobs,
        loss_mask=loss_mask,
        text="",
        finish_reason="length",
    )


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        # The mean is 3, and the squares of the distances from it add up to 16.
        ("grpo", [-1, -1, 1, 1]),
        # The others' means are 11/3 and 7/3.
        ("rloo", [-8 / 3, -8 / 3, 8 / 3, 8 / 3]),
        # The baseline is (1 + 2 + 15 + 20) / 10.
        ("opo", [-2.8, -2.8, 1.2, 1.2]),
    ],
)
def test_advantages(algorithm, expected):
    assert losses.advantages(algorithm, [1, 1, 5, 5], [1, 2, 3, 4]) == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_equal_rewards_give_exactly_no_advantage(algorithm):
    assert losses.advantages(algorithm, [0.1, 0.1, 0.1], [3, 7, 1]) == [0, 0, 0]
    assert losses.advantages(algorithm, [0.7], [0]) == [0]


@pytest.mark.parametrize("rewards", [[1.0, math.nan], [1.0, math.inf]])
def test_rewards_must_be_finite(rewards):
    with pytest.raises(ValueError, match="rewards must be finite"):
        losses.advantages("grpo", rewards, [1, 1])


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


GROUPS = [
    [
        rollout([5, 6, 7, 8], [9, 0], [-5.5, -6.2]),
        rollout([5, 6, 7, 8], [3], [-5.0]),
        # A tool's answer has no real logprob, and this one's ratio would be infinite.
        rollout([5, 6, 7, 8], [3, 200, 201, 4], [-5.4, 0.0, -1e9, -5.7], [1, 0, 0, 1]),
    ],
    [rollout([0], [1, 2, 3], [-5.6, -4.9, -6.1]), rollout([0], [4, 4], [-5.5, -6.5])],
]
REWARDS = [[1, 0, 0], [2, 7]]
# Worked out on paper. OPO's baselines are 2/5, with the tool's tokens left out, and 20/5.
ADVANTAGES = {
    "grpo": [2**0.5, -(0.5**0.5), -(0.5**0.5), -1, 1],
    "rloo": [1, -0.5, -0.5, -5, 5],
    "opo": [0.6, -0.4, -0.4, -2, 3],
}


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_loss_and_gradient_equal_a_token_by_token_calculation(family, algorithm):
    model = tiny.make_model(family)
    terms, logprobs = [], []
    for each, advantage in zip(GROUPS[0] + GROUPS[1], ADVANTAGES[algorithm], strict=True):
        for at, token in enumerate(each.completion_tokens):
            context = torch.tensor([each.prompt_tokens + each.completion_tokens[:at]])
            probability = (model(context).logits[0, -1] / 0.8).softmax(0)[token]
            logprobs.append(math.log(probability.item()))
            if token < 200:
                ratio = probability / math.exp(each.logprobs[at])
                bounded = ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(min=0.8)
                terms.append(-advantage * bounded)
    expected = sum(terms) / len(terms)
    gradients = torch.autograd.grad(expected, list(model.parameters()))

    sizes = []
    passes.plan(model, GROUPS[0], 1)  # The first call tries whether the model can be packed.
    model.get_input_embeddings().register_forward_hook(lambda *call: sizes.append(call[2].shape[1]))
    for tokens, expected_sizes in ((1, [7, 5, 4, 3, 2]), (12, [12, 9]), (4096, [21])):
        model.zero_grad()
        sizes.clear()
        report = losses.accumulate_gradients(
            model, GROUPS, REWARDS, algorithm=algorithm, temperature=0.8, micro_batch_tokens=tokens
        )
        assert sizes == expected_sizes
        assert report.loss == pytest.approx(expected.item(), abs=1e-5)
        found = torch.cat([report.logprobs[place] for place in sorted(report.logprobs)])
        assert found.tolist() == pytest.approx(logprobs, abs=1e-5)
        torch.testing.assert_close([each.grad for each in model.parameters()], list(gradients))


def test_a_token_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="token 257, but the model has only 257"):
        losses.completion_logprobs(tiny.make_model(), [rollout([1], [257], [-1.0])])


def test_cudnn_attention_is_off_in_both_passes_and_then_as_it_was(tmp_path, monkeypatch):
    enabled, seen = torch.backends.cuda.cudnn_sdp_enabled, []
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *arguments, **options: seen.append(enabled()) or attend(*arguments, **options),
    )
    policy = Policy(tiny.make_folder(tmp_path), learning_rate=1e-3, recompute=True, device="cpu")
    assert enabled()
    losses.accumulate_gradients(policy.model, GROUPS, REWARDS)
    # Two layers, each computed twice for five rollouts, and once for the four that try packing.
    assert seen == [False] * 2 * (2 * 5 + 4)
    assert enabled()


@pytest.mark.parametrize("users_choice", [False, True])
def test_cudnn_attention_stays_off_until_the_last_of_two_has_ended(users_choice):
    """As with an actor and a trainer on two threads."""
    first, second = without_cudnn_attention(), without_cudnn_attention()
    torch.backends.cuda.enable_cudnn_sdp(users_choice)
    try:
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        second.__exit__(None, None, None)
        assert torch.backends.cuda.cudnn_sdp_enabled() == users_choice
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
