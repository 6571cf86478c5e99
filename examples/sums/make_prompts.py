"""Writes train.jsonl and test.jsonl: sums of two numbers below 100, with none in both files."""

import itertools
import json
import random
from pathlib import Path

pairs = list(itertools.combinations(range(10, 100), 2))
random.Random(0).shuffle(pairs)
for name, part in (("test.jsonl", pairs[:100]), ("train.jsonl", pairs[100:])):
    rows = ({"question": f"What is {a} + {b}?", "answer": a + b} for a, b in part)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
