"""The built-in reward: 1 if the final answer equals the right one, as math-verify judges it."""

import functools
import re
import unicodedata
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

from sparrowrl import Group, Rollout

# A number as Python or a spreadsheet writes it. LaTeX would read 1e3's e as Euler's number.
_NUMBER = re.compile(r"-?\d+( \d{3})*(\.\d+)?([eE][-+]?\d{1,3})?")


def reward(column: str, group: Group, rollout: Rollout) -> float:
    return float(is_right(rollout.text, group.fields[column]))


def is_right(completion: str, answer: str | float) -> bool:
    # Only what follows a model's thinking counts, and unfinished thinking has no answer.
    stated = completion.rpartition("</think>")[2]
    return "<think>" not in stated and bool(verify(_parse_answer(answer), parse(stated)))


@functools.lru_cache(maxsize=1024)
def _parse_answer(answer: str | float) -> Any:  # noqa: ANN401
    # GSM8K puts its working first, and MATH boxes the result within it.
    text = str(answer).rpartition("####")[2].strip()
    number = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    # NFKC turns a superscript 2 into a plain 2, so skip text that has such digits.
    if _NUMBER.fullmatch(number) and not any(c.isdigit() != c.isdecimal() for c in text):
        text = f"{Decimal(number.replace(' ', '')):f}"
    return parse(text if "\\boxed" in text else f"\\boxed{{{text}}}")
