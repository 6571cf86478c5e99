"""Scores a version, as the hub exports it, on the prompts that were never trained on."""

import shutil
from pathlib import Path

import counting
import torch
from lab import Lab
from safetensors.torch import load_file

from sparrowrl.engines.transformers import TransformersEngine


def score(lab: Lab, version: int) -> dict[str, float]:
    folder = lab.folder / "exported"
    lab.sparrow("export", version, "-o", folder, "--hub", lab.actor_url)
    return {"step": version} | _score_and_delete(folder)


def score_checkpoint(lab: Lab, step: int) -> dict[str, float]:
    """The trainer's own weights, which are never quantized."""
    folder = lab.folder / "exported"
    lab.sparrow("export", step, "-o", folder, "--dir", lab.folder / "train")
    return {"step": step} | _score_and_delete(folder)


@torch.inference_mode()
def _score_and_delete(folder: Path) -> dict[str, float]:
    """`reward` is the chance of sampling the right answer: exact, where samples would be noisy."""
    engine = TransformersEngine(folder)
    for shard in folder.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            engine._write_tensor(name, tensor)
    model, tokenizer = engine._model, engine._tokenizer
    shutil.rmtree(folder)

    texts = [f"{row['prompt']} {row['answer']}" for row in counting.split()[1]]
    tokens = torch.tensor(tokenizer(texts)["input_ids"])
    answers = tokens[:, -counting.MAX_NEW_TOKENS :]
    if tokenizer.batch_decode(answers) != [text[-3:] for text in texts]:
        raise SystemExit("the held-out score needs a tokenizer with a token for each digit")
    logits = model(tokens[:, :-1], logits_to_keep=counting.MAX_NEW_TOKENS).logits
    chances = logits.softmax(-1).gather(-1, answers[..., None]).prod(1)
    return {
        "reward": chances.mean().item(),
        "greedy": (logits.argmax(-1) == answers).all(1).float().mean().item(),
    }
