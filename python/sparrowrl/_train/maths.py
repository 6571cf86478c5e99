"""The built-in reward: 1 if the final answer equals the right one, as math-verify judges it."""

import functools
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

from sparrowrl import Group, Rollout


def reward(column: str, group: Group, rollout: Rollout) -> float:
    return float(is_right(rollout.text, group.fields[column]))


def is_right(completion: str, answer: str | float) -> bool:
    # Only what follows a model's thinking counts, and unfinished thinking has no answer.
    stated = completion.rpartition("</think>")[2]
    return "<think>" not in stated and bool(verify(_parse_answer(answer), parse(stated)))


@functools.lru_cache(maxsize=1024)
def _parse_answer(answer: str | float) -> Any:  # noqa: ANN401
    if not isinstance(answer, str):
        answer = f"{Decimal(str(answer)):f}"
    # GSM8K puts its working first, and MATH boxes the result within it.
    answer = answer.rpartition("####")[2].strip()
    return parse(answer if "\\boxed" in answer else f"\\boxed{{{answer}}}")
