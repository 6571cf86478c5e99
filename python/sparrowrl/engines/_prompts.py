"""Turns a job's prompt into tokens, in the same way for every engine."""

from typing import Any

from jinja2 import TemplateError

from sparrowrl._rollouts import Prompt


def tokenize(tokenizer: Any, prompt: Prompt, vocabulary: int) -> list[int]:  # noqa: ANN401
    if isinstance(prompt, str):
        encoded = tokenizer(prompt)
    elif tokens := [each for each in prompt if isinstance(each, int)]:
        # A token out of range would poison a CUDA context.
        if max(tokens) >= vocabulary:
            raise ValueError(f"token {max(tokens)} is not among the model's {vocabulary}")
        return tokens
    elif tokenizer.chat_template:
        try:
            encoded = tokenizer.apply_chat_template(
                list(prompt), add_generation_prompt=True, return_dict=True
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refused the prompt: {error}") from error
    else:
        raise ValueError("this model has no chat template: give its prompts as text")
    if not encoded["input_ids"]:
        raise ValueError("the prompt has no tokens")
    return list(encoded["input_ids"])


def room_after(prompt: list[int], wanted: int, context_length: int | None) -> int:
    if context_length is None:
        return wanted
    if len(prompt) >= context_length:
        raise ValueError(
            f"a prompt of {len(prompt)} tokens leaves no room "
            f"in the model's context of {context_length}"
        )
    return min(wanted, context_length - len(prompt))
