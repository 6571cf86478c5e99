"""Continue a count such as "4, 6, 8,": a task that very small models sometimes get right.

Prompts are plain text, so they suit models with and without a chat template, and stay short.
"""

import random
import re
from collections.abc import Iterator

from sparrowrl._rollouts import Job, Prompt

_STRIDES = (1, 2, 3, 5, 10)
_TERMS_SHOWN = 3
_TERMS_ASKED = 2
# Each term is at most a space, two digits and a comma.
MAX_NEW_TOKENS = 4 * _TERMS_ASKED
# Credit for looking like a count, so that even a model with random weights gets a gradient.
_FORM_CREDIT = 0.1


def jobs(*, samples: int, seed: int = 0) -> Iterator[Job]:
    """An endless stream of jobs, the same for the same seed."""
    rng = random.Random(seed)
    while True:
        stride = rng.choice(_STRIDES)
        first = stride * rng.randint(1, 5)
        yield Job(
            prompt=" ".join(f"{first + stride * index}," for index in range(_TERMS_SHOWN)),
            samples=samples,
            max_new_tokens=MAX_NEW_TOKENS,
            seed=rng.getrandbits(63),
        )


def reward(prompt: Prompt, completion: str) -> float:
    """From 0 to 1: mostly the share of the next terms that are right before the first mistake."""
    if not isinstance(prompt, str) or not re.fullmatch(r"(\d+, )+\d+,", prompt):
        raise ValueError(f"not a prompt of the counting task: {prompt!r}")
    *_, previous, last = map(int, re.findall(r"\d+", prompt))
    right, rest = 0, completion
    while right < _TERMS_ASKED:
        term = re.match(rf"\s*{last + (last - previous) * (right + 1)}\b,?", rest)
        if term is None:
            break
        right, rest = right + 1, rest[term.end() :]
    if right == _TERMS_ASKED:
        return 1.0
    form = len(re.findall(r"[0-9, ]", completion)) / max(len(completion), 1)
    return (1 - _FORM_CREDIT) * right / _TERMS_ASKED + _FORM_CREDIT * form
