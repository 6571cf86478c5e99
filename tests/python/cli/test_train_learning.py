"""Each option of the loss and the optimizer, against values that are worked out another way."""

import math

import pytest
import torch
import transformers

import tiny
from cli.test_train_losses import ADVANTAGES, GROUPS, REWARDS, rollout
from sparrowrl._commands.train import head, losses, passes
from sparrowrl._commands.train.learning import rate_at
from sparrowrl._commands.train.models import Lora
from sparrowrl._commands.train.policy import Policy
from sparrowrl._weights import serving_tensors

ROLLOUTS = GROUPS[0] + GROUPS[1]


def distribution(model, each, at):
    context = torch.tensor([each.prompt_tokens + each.completion_tokens[:at]])
    return (model(context).logits[0, -1] / 0.8).softmax(0)


@pytest.mark.parametrize(
    ("average", "top_k"), [("token", 0), ("sequence", 0), ("constant", 0), ("token", 200)]
)
def test_kl_clips_and_averages_equal_a_token_by_token_calculation(average, top_k, tmp_path):
    policy = Policy(tiny.make_folder(tmp_path), learning_rate=1, keeps_start=True, device="cpu")
    model, start = policy.model, tiny.make_model()
    model.model.norm.weight.detach().mul_(2)
    terms, entropies, kls, clipped = [], [], [], []
    for each, advantage in zip(ROLLOUTS, ADVANTAGES["grpo"], strict=True):
        terms.append([])
        for at, token in enumerate(each.completion_tokens):
            if token < 200:
                p, q = distribution(model, each, at), distribution(start, each, at)[token].item()
                kept = {token, *p.topk(top_k or 257).indices.tolist()}
                ratio = p[token] / p[list(kept)].sum() / math.exp(each.logprobs[at])
                bounded = ratio.clamp(max=1.28) if advantage > 0 else ratio.clamp(min=0.9)
                kls.append(ratio * (q / p[token] - (q / p[token]).log() - 1))
                terms[-1].append(-advantage * bounded + 0.3 * kls[-1])
                entropies.append(-(p * p.log()).sum().item())
                clipped.append(bool(bounded != ratio))
    expected = {
        "token": sum(map(sum, terms)) / 10,
        "sequence": sum(sum(each) / len(each) for each in terms) / 5,
        "constant": sum(map(sum, terms)) / (5 * 7),
    }[average]
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    report = losses.accumulate_gradients(
        model,
        GROUPS,
        REWARDS,
        at_the_start=policy.at_the_start,
        micro_batch_tokens=9,
        **{"temperature": 0.8, "top_k": top_k, "clip_low": 0.1, "clip_high": 0.28, "kl": 0.3},
        **{"average": average, "max_new_tokens": 7},
    )
    torch.testing.assert_close([each.grad for each in model.parameters()], list(gradients))
    assert 0 < sum(clipped) < 10
    found = report.loss, report.entropy, report.kl, report.share_clipped
    wanted = expected.item(), sum(entropies) / 10, sum(kls).item() / 10, sum(clipped) / 10
    assert found == pytest.approx(wanted, abs=1e-5)


def test_samples_with_no_advantage_get_no_backward_pass_and_still_count(monkeypatch):
    model, passes_run = tiny.make_model(), []
    losses.accumulate_gradients(model, GROUPS[1:], REWARDS[1:])
    alone = [each.grad * 5 / 10 for each in model.parameters()]
    model.zero_grad()
    model.get_input_embeddings().register_forward_hook(
        lambda *call: passes_run.append((torch.is_grad_enabled(), call[2].shape[:2].numel()))
    )
    monkeypatch.setattr(losses, "_WATCHED_TOKENS", 3)
    report = losses.accumulate_gradients(model, GROUPS, [[1, 1, 1], REWARDS[1]])
    torch.testing.assert_close([each.grad for each in model.parameters()], alone)
    assert [each for each in passes_run if each[0]] == [(True, 5)]
    assert (report.backward_tokens, sorted(report.logprobs)) == (
        5,
        [(0, 0), (0, 1), (1, 0), (1, 1)],
    )


HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 64,
    "num_key_value_heads": 2,
}


@pytest.mark.parametrize(
    ("family", "settings", "inputs"),
    [
        *((family, {}, [(1, 21)]) for family in tiny.FAMILIES),
        # The two rollouts that are longer than the window need its mask.
        (
            "mistral",
            {"sliding_window": 4, "intermediate_size": 64, "num_key_value_heads": 2},
            [(2, 7), (1, 9)],
        ),
        ("qwen3_5_text", HYBRID, [(5, 7)]),
    ],
)
def test_rollouts_are_packed_where_the_model_keeps_them_apart(family, settings, inputs):
    model, shapes = tiny.make_model(family, **settings), []
    plan = passes.plan(model, ROLLOUTS, 4096)
    hook = model.get_input_embeddings().register_forward_hook(
        lambda *call: shapes.append(call[2].shape[:2])
    )
    found = [losses.completion_logprobs(model, [ROLLOUTS[n] for n in each]) for each in plan]
    hook.remove()
    assert shapes == inputs
    ordered = [ROLLOUTS[n] for each in plan for n in each]
    alone = [
        model(torch.tensor([each.prompt_tokens + each.completion_tokens[:at]]))
        .logits[0, -1]
        .log_softmax(0)[token]
        for each in ordered
        for at, token in enumerate(each.completion_tokens)
    ]
    torch.testing.assert_close(torch.cat(found), torch.stack(alone), rtol=0, atol=1e-5)


def test_a_long_rollout_does_not_switch_longrope_for_the_short_ones_beside_it():
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 5,
        **factors,
    }
    model = tiny.make_model(
        "phi3",
        intermediate_size=64,
        pad_token_id=0,
        rope_parameters=rope,
        original_max_position_embeddings=5,
        initializer_range=0.3,
    )
    report = losses.accumulate_gradients(model, GROUPS, REWARDS)
    with passes.scoring(model, [GROUPS[1][0]], head.Sampling()) as alone:
        torch.testing.assert_close(report.logprobs[1, 0], alone.sampled)


def test_the_length_penalty_is_dapos():
    def penalty(*mask):
        each = rollout([1], [2] * len(mask), [-1.0] * len(mask), mask)
        return losses.length_penalty(each, longest=8, last_tokens=4)

    assert [penalty(*[1] * n) for n in (1, 4, 5, 6, 8)] == [0, 0, 0.25, 0.5, 1]
    assert penalty(1, 1, 1, 0, 0, 1, 1, 1, 1, 1) == 0.25


@pytest.mark.parametrize(
    ("decay", "theirs"), [("none", "constant_with_warmup"), ("linear",) * 2, ("cosine",) * 2]
)
def test_the_rate_after_its_warm_up_is_that_of_transformers(decay, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    schedule = transformers.get_scheduler(theirs, optimizer, 4, 12)
    expected = [0.5, 1.0, 1.5, 2.0] + [2 * schedule.lr_lambdas[0](n) for n in range(4, 12)]
    rates = [rate_at(step, 12, peak=2.0, warmup=4, decay=decay) for step in range(1, 13)]
    assert rates == pytest.approx(expected)


def test_weight_decay_shrinks_matrices_alone(tmp_path):
    policy = Policy(tiny.make_folder(tmp_path), learning_rate=0.1, weight_decay=0.5, device="cpu")
    expected = [each * (0.95 if each.ndim > 1 else 1) for each in policy.masters]
    assert policy.step() == 0
    torch.testing.assert_close(policy.masters, expected)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_lora_trains_adapters_serves_them_merged_and_can_switch_them_off(tmp_path, family):
    folder, start = tiny.make_folder(tmp_path, family), tiny.make_model(family)
    target = "q_proj" if family == "qwen3" else "c_attn"
    policy = Policy(
        folder, learning_rate=0.01, lora=Lora(4, 6, [target]), keeps_start=True, device="cpu"
    )
    losses.accumulate_gradients(policy.model, GROUPS, REWARDS)
    policy.step()
    masters = policy.state()["masters"]
    assert len(masters) == 4
    for name, tensor, _ in serving_tensors(policy.model):
        expected = start.state_dict()[name]
        if name.endswith(f"{target}.weight"):
            a, b = (masters[name.replace("weight", f"lora_{each}.default.weight")] for each in "AB")
            change = 6 / 4 * b.view(-1, 4) @ a.view(4, -1)
            assert change.abs().max() > 1e-3
            expected = expected + (change if family == "qwen3" else change.T)
        torch.testing.assert_close(tensor, expected)
    at_first = losses.completion_logprobs(start, ROLLOUTS)
    with policy.at_the_start() as model:
        torch.testing.assert_close(losses.completion_logprobs(model, ROLLOUTS), at_first)
    assert not torch.allclose(
        losses.completion_logprobs(policy.model, ROLLOUTS), at_first, atol=1e-4
    )
