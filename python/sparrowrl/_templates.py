"""Renders chat messages, in the same way for every engine and for later turns."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparrowrl._rollouts import Job


def render(tokenizer: Any, messages: Sequence[Mapping[str, Any]], job: Job) -> str:  # noqa: ANN401
    """Ends where the model's reply begins. Raises ValueError."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template: give its prompts as text")
    try:
        return str(
            tokenizer.apply_chat_template(
                list(messages),
                tools=list(job.tools) or None,
                add_generation_prompt=True,
                tokenize=False,
                **job.chat_template_kwargs,
            )
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refused the prompt: {error}") from error


def encode(tokenizer: Any, text: str) -> list[int]:  # noqa: ANN401
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


class NoRoomError(ValueError):
    """A prompt fills the model's context."""
