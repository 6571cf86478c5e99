"""The task: give the next number of a count such as "41, 44, 47,". Every number has two digits."""

import json
import random
import re
from pathlib import Path

from sparrowrl import Group, Rollout

STRIDES = (1, 2, 3, 4, 5, 10)
# A space and two digits, for a tokenizer that splits numbers.
MAX_NEW_TOKENS = 3
HELD_OUT = 80


def split() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """The rows to train on, and those held out."""
    rows = [
        {"prompt": f"{n}, {n + stride}, {n + 2 * stride},", "answer": str(n + 3 * stride)}
        for stride in STRIDES
        for n in range(10, 100 - 3 * stride)
    ]
    random.Random(0).shuffle(rows)
    return rows[HELD_OUT:], rows[:HELD_OUT]


def write_prompts(path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in split()[0]))
    return path


def is_right(answer: str, text: str) -> bool:
    return re.match(rf" {answer}\b", text) is not None


def reward(group: Group, rollout: Rollout) -> float:
    return float(is_right(group.fields["answer"], rollout.text))
