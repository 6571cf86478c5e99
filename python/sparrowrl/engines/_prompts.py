"""Turns a job's prompt into tokens, in the same way for every engine."""

from typing import Any

from sparrowrl._errors import SparrowError
from sparrowrl._rollouts import Job
from sparrowrl._templates import NoRoomError, encode, render


def tokenize(tokenizer: Any, job: Job, vocabulary: int) -> list[int]:  # noqa: ANN401
    prompt: Any = job.prompt
    if isinstance(prompt, str):
        tokens = list(tokenizer(prompt)["input_ids"])
        # Text that was rendered beforehand has its own BOS.
        if tokens[:2] == [tokenizer.bos_token_id] * 2:
            del tokens[0]
    elif isinstance(prompt[0], int):
        tokens = list(prompt)
    else:
        tokens = encode(tokenizer, render(tokenizer, prompt, job))
    if not tokens:
        raise ValueError("the prompt has no tokens")
    # A token out of range would poison a CUDA context.
    if (highest := max([*tokens, *job.stop_tokens])) >= vocabulary:
        raise ValueError(f"token {highest} is not among the model's {vocabulary}")
    return tokens


def room_after(prompt: list[int], wanted: int, context_length: int | None) -> int:
    if context_length is None:
        return wanted
    if len(prompt) >= context_length:
        raise NoRoomError(
            f"a prompt of {len(prompt)} tokens leaves no room "
            f"in the model's context of {context_length}"
        )
    return min(wanted, context_length - len(prompt))


def outgrown(room: int, option: str) -> SparrowError:
    return SparrowError(
        f"a sample outgrew the {room} tokens that this GPU has room for: "
        f"use a larger one, or set {option} to end samples there"
    )
