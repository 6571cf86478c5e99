"""The loss in pieces, against whole logits. Under torchrun, this file is one of two ranks."""

import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM

import tiny
from sparrowrl import Rollout
from sparrowrl._commands.train import head, losses, passes, world
from sparrowrl._commands.train.policy import Policy

VOCABULARY = 257
TEMPERATURE = 0.8
SMALL = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
# Each setting is far enough from doing nothing that leaving it out would show.
FAMILIES = {
    "qwen3": {},
    "llama": {"tied": False},
    "qwen3_moe": {"output_router_logits": True},
    "phi": {"tied": False, "intermediate_size": 64},  # a bias
    "gemma2": SMALL | {"final_logit_softcapping": 0.2},
    "cohere": SMALL | {"logit_scale": 3.0},
    "granite": SMALL | {"logits_scaling": 0.3},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},  # never calls its base model
    "roberta": {"is_decoder": True, "intermediate_size": 64},  # a head of several layers
}


def make_rollout(prompt_length, length, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(2, vocabulary, [prompt_length + length], generator=generator).tolist()
    return Rollout(
        prompt_tokens=tokens[:prompt_length],
        completion_tokens=tokens[prompt_length:],
        # Above the model's, so that a positive advantage is never clipped.
        logprobs=[-torch.tensor(vocabulary / 4).log().item()] * length,
        text="",
        finish_reason="length",
    )


# In micro-batches of 24 tokens, two ranks differ in their passes and in each pass's pieces.
GROUP = [make_rollout(*each) for each in ((2, 1), (2, 4), (3, 7), (4, 21), (5, 60))]
REWARDS = [0, 1, 2, 8, 9]


def gradient_of(model):
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    model.zero_grad()
    return parameters_to_vector(getattr(each, "full_tensor", each.clone)() for each in grads)


def from_whole_logits(model):
    """The logprobs and the gradient, one rollout at a time, with no padding and no pieces."""
    found, count = [], sum(len(each.logprobs) for each in GROUP)
    for each, advantage in zip(GROUP, losses.advantages("grpo", REWARDS, []), strict=True):
        tokens, made = torch.tensor([*each.prompt_tokens, *each.completion_tokens]), each.logprobs
        positions = torch.arange(len(tokens) - 1)[None]
        logits = model(tokens[None, :-1], position_ids=positions, use_cache=False).logits[0]
        table = (logits.float() / TEMPERATURE).log_softmax(-1)
        found.append(table.gather(1, tokens[1:, None])[-len(made) :, 0])
        terms = losses.clipped_loss(found[-1], torch.tensor(made), torch.tensor(advantage))
        (terms.sum() / count).backward()
    return torch.cat(found).detach(), gradient_of(model)


def in_pieces(model, micro_batch_tokens):
    report = losses.accumulate_gradients(
        model, [GROUP], [REWARDS], temperature=TEMPERATURE, micro_batch_tokens=micro_batch_tokens
    )
    return torch.cat([report.logprobs[at] for at in sorted(report.logprobs)]), gradient_of(model)


def assert_near(gradient, expected, tolerance):
    assert (gradient - expected).norm() < tolerance * expected.norm()


def assert_same_as_whole(model):
    expected_logprobs, expected = from_whole_logits(model)
    logprobs, gradient = in_pieces(model, 4096)
    torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=1e-5)
    assert_near(gradient, expected, 1e-5)


@pytest.fixture(autouse=True)
def pieces_of_eight_tokens(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 8 * VOCABULARY)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_head_gives_the_gradient_of_whole_logits(family):
    model = tiny.make_model(family, **FAMILIES[family])
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data = torch.linspace(-1, 1, VOCABULARY)
    assert_same_as_whole(model)


def test_so_does_a_model_that_also_takes_images():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=sizes | SMALL | {"vocab_size": VOCABULARY},
        vision_config=sizes | {"intermediate_size": 16, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    assert type(model).__name__ == "Gemma3ForConditionalGeneration"
    assert_same_as_whole(model)


def test_so_does_an_adapter_on_the_head():
    model = tiny.make_model(tied=False)
    assert_same_as_whole(tiny.add_lora(model, target_modules=["q_proj", "lm_head"]))


OPTIONS = [{"bf16": bf16, "recompute": again} for bf16 in (False, True) for again in (False, True)]


def make_policy(folder, options):
    return Policy(folder / "model", learning_rate=1e-3, dither=False, device="cpu", **options)


def test_one_rank_and_two_give_it_in_each_precision(tmp_path, start, monkeypatch):
    tiny.make_folder(tmp_path / "model", "gemma2", **FAMILIES["gemma2"])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ranks = start(sys.executable, *torchrun, "--nproc-per-node=2", __file__, tmp_path)
    errors = ranks.communicate(timeout=600)[1]
    assert ranks.returncode == 0, errors
    for options, of_two in zip(OPTIONS, load_file(tmp_path / "found")["all"], strict=True):
        model, tolerance = make_policy(tmp_path, options).model, 0.02 if options["bf16"] else 1e-5
        _, expected = from_whole_logits(model)
        assert_near(in_pieces(model, 24)[1], expected, tolerance)
        assert_near(of_two, expected, tolerance)


def run_as_one_of_two(folder):
    head.LOGITS_AT_ONCE = 8 * VOCABULARY
    with world.joined(timeout=300):
        found = [in_pieces(make_policy(folder, options).model, 24)[1] for options in OPTIONS]
        if world.rank() == 0:
            save_file({"all": torch.stack(found)}, folder / "found")


def test_a_short_batch_is_not_computed_twice(monkeypatch):
    monkeypatch.undo()
    model, rows = tiny.make_model(), []
    passes.plan(model, GROUP, 1)  # The first call tries whether the model can be packed.
    model.lm_head.register_forward_hook(lambda *call: rows.append(call[2][..., 0].numel()))
    in_pieces(model, 4096)
    assert rows == [1, sum(len(each.logprobs) for each in GROUP)]


def peak_bytes(model, length):
    """The most that PyTorch's allocator held for the loss and gradient of one rollout."""
    group = [make_rollout(1, each, model.config.vocab_size) for each in (1, length)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        losses.accumulate_gradients(model, [group], [[0, 1]], micro_batch_tokens=1)
    assert gradient_of(model).any()
    events = [each for each in profiler.profiler.kineto_results.events() if each.nbytes()]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())))


def make_narrow_model(family, vocabulary):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": 2**15}
    # A soft cap costs most. A window, like Gemma 2's attention, would hold the length's square.
    if family == "gemma3_text":
        sizes |= {"final_logit_softcapping": 30.0, "sliding_window": 2**16}
    return tiny.make_model(family, **sizes)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_memory_does_not_grow_with_vocabulary_times_length(family, monkeypatch):
    vocabulary, piece = 2**14, 2**20
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", piece)
    model = make_narrow_model(family, vocabulary)
    short, long = peak_bytes(model, 256), peak_bytes(model, 768)
    assert 8 * piece < short < 20 * piece
    # Whole logits would add 12 bytes for each further token and word.
    assert long - short < 0.25 * (768 - 256) * vocabulary


if __name__ == "__main__":
    run_as_one_of_two(Path(sys.argv[1]))
