"""Scores a version, as the hub exports it, on the prompts that were never trained on."""

import shutil

import counting
import torch
from lab import Lab
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.inference_mode()
def score(lab: Lab, version: int) -> dict[str, float]:
    """`reward` is the chance of sampling the right answer: exact, where samples would be noisy."""
    folder = lab.folder / "exported"
    lab.sparrow("export", version, "-o", folder, "--hub", lab.actor_url)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    shutil.rmtree(folder)

    texts = [f"{row['prompt']} {row['answer']}" for row in counting.split()[1]]
    tokens = torch.tensor(tokenizer(texts)["input_ids"])
    answers = tokens[:, -counting.MAX_NEW_TOKENS :]
    if tokenizer.batch_decode(answers) != [text[-3:] for text in texts]:
        raise SystemExit("the held-out score needs a tokenizer with a token for each digit")
    logits = model(tokens[:, :-1], logits_to_keep=counting.MAX_NEW_TOKENS).logits
    chances = logits.softmax(-1).gather(-1, answers[..., None]).prod(1)
    return {
        "step": version,
        "reward": chances.mean().item(),
        "greedy": (logits.argmax(-1) == answers).all(1).float().mean().item(),
    }
