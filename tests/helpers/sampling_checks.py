"""What a job's options must do on every engine. Each check takes generate() and the model."""

from dataclasses import replace

import torch

import tiny
from sparrowrl import Job, token_logprobs

JOB = Job(prompt="1, 2, 3,", samples=4, max_new_tokens=12, seed=1)


@torch.no_grad()
def logits_of(model, rollout):
    tokens = torch.tensor([rollout.prompt_tokens + rollout.completion_tokens[:-1]])
    return model(tokens).logits[0, len(rollout.prompt_tokens) - 1 :].float()


def check_truncation(generate, model, tolerance):
    """A token's lift is what truncation adds to its logprob. The model must be unsure."""
    for options in ({"top_k": 3}, {"top_p": 0.3}, {"top_k": 20, "top_p": 0.5}):
        job, gaps, lifts = replace(JOB, temperature=0.7, **options), [], []
        for each in generate(job):
            logits, tokens = logits_of(model, each), torch.tensor(each.completion_tokens)
            theirs = torch.tensor(each.logprobs)
            gaps += (token_logprobs(logits, tokens, temperature=0.7, **options) - theirs).abs()
            lifts += theirs - token_logprobs(logits, tokens, temperature=0.7)
        assert sum(gaps) / len(gaps) < tolerance
        assert min(lifts) > 0.5


def check_greedy(generate, model, tolerance):
    first, *others = generate(replace(JOB, temperature=0, top_k=2))
    assert [each.completion_tokens for each in others] == [first.completion_tokens] * 3
    best = logits_of(model, first).log_softmax(-1).amax(-1)
    torch.testing.assert_close(torch.tensor(first.logprobs), best, rtol=0, atol=tolerance)


def sample_with_a_stop_string(generate, tokenizer):
    """A job, its tokens, and the place of two that first spell some text there."""
    for seed in range(1, 20):
        job = replace(JOB, samples=1, max_new_tokens=60, seed=seed)
        tokens = generate(job)[0].completion_tokens
        for at in range(2, len(tokens) - 2):
            text = tokenizer.decode(tokens[at : at + 2])
            if text.isascii() and text not in tokenizer.decode(tokens[: at + 1]):
                return job, tokens, at
    raise AssertionError("no sample has two ASCII tokens in a row")


def check_stops(generate):
    tokenizer = tiny.make_tokenizer()
    job, tokens, at = sample_with_a_stop_string(generate, tokenizer)
    pair = tokenizer.decode(tokens[at : at + 2])
    [cut] = generate(replace(job, stop_strings=["never ever", pair]))
    assert (cut.completion_tokens, cut.finish_reason) == (tokens[: at + 2], "stop")
    assert (cut.text, len(cut.logprobs)) == (tokenizer.decode(tokens[: at + 2]), at + 2)
    [at_the_limit] = generate(replace(job, max_new_tokens=at + 2, stop_strings=[pair]))
    assert at_the_limit.finish_reason == "stop"

    at = tokens.index(tokens[3])
    [cut] = generate(replace(job, stop_tokens=[tokens[3]]))
    assert (cut.completion_tokens, cut.finish_reason) == (tokens[: at + 1], "stop")
    assert cut.text == tokenizer.decode(tokens[:at])
