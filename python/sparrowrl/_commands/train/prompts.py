"""Turns a table's rows into an endless, shuffled stream of prompts with their fields."""

import ast
import hashlib
import itertools
import json
import logging
import random
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sparrowrl import InvalidError, Job
from sparrowrl._commands.train.tables import Row, Table, fold, read_table

PROMPT_COLUMNS = ("prompt", "question", "problem")
# How a spreadsheet's cell holds chat messages: as JSON, or as pandas prints them.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
# Ambiguous answers: "1,5" may be a decimal or a list, and "(5)" or "5-" a negative number.
_AMBIGUOUS_NUMBER = re.compile(r"-?[\d.]+,(\d{1,2}|\d{4,})|\([\d.]+\)|[\d.]+-")

logger = logging.getLogger("sparrowrl.train")


class Prompts:
    """Every row is checked at once, so that a bad one cannot end a run on its third day."""

    def __init__(
        self,
        source: str,
        *,
        subset: str | None = None,
        split: str | None = None,
        column: str | None = None,
        answer_column: str | None = None,
        system: str | None = None,
        raw: bool = False,
        seed: int = 0,
    ) -> None:
        wanted = PROMPT_COLUMNS if column is None else (column,)
        table = read_table(source, wanted, subset=subset, split=split)
        if not table:
            raise InvalidError(f"{source} has no prompts")
        columns = list(dict.fromkeys(name for row in table.values() for name in row))
        column = _find_column(source, columns, wanted, "--prompt-column")
        self.answer_column = answer_column and _find_column(
            source,
            [name for name in columns if name != column],
            (answer_column,),
            "--answer-column",
        )
        self._system, self._raw, self._seed = system, raw, seed
        self.rows: list[Row] = []
        hashed = hashlib.sha256(f"{seed}\n".encode())
        for place, row in table.items():
            try:
                self.rows.append(self._checked(row, column))
            except ValueError as error:
                raise InvalidError(f"{source}, {place}: {error}") from None
            hashed.update(json.dumps(self.rows[-1]["prompt"], sort_keys=True).encode())
        if self.answer_column:
            _warn_of_ambiguous_answers(source, table, self.answer_column)
        # Answers are left out, so that a wrong one can be mended in the middle of a run.
        self.fingerprint = hashed.hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def stream(self, *, has_chat_template: bool) -> Iterator[Row]:
        has_messages = any(not isinstance(row["prompt"], str) for row in self.rows)
        if not has_chat_template and (has_messages or self._system is not None):
            raise InvalidError("the model has no chat template: give text prompts, and no --system")
        rows = itertools.chain.from_iterable(map(self._shuffled, itertools.count()))
        return map(self._as_chat, rows) if has_chat_template and not self._raw else rows

    def _shuffled(self, epoch: int) -> list[Row]:
        # Python keeps random() stable between releases, but not the order from shuffle().
        generator = random.Random(f"{self._seed} {epoch}")
        return sorted(self.rows, key=lambda _: generator.random())

    def _as_chat(self, row: Row) -> Row:
        messages = row["prompt"]
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return row | {"prompt": messages}

    def _checked(self, row: Row, column: str) -> Row:
        prompt = _read_prompt(row.get(column), column)
        fields = {name: value for name, value in row.items() if name not in (column, "prompt")}
        Job(prompt=prompt, fields=fields, samples=1, max_new_tokens=1, seed=0)
        if self.answer_column:
            answer = fields.get(self.answer_column)
            if type(answer) not in (str, int, float) or not str(answer).strip():
                found = reprlib.repr(answer)
                raise ValueError(f"{self.answer_column} must be text or a number, not {found}")
        return {"prompt": prompt, **fields}


def _find_column(source: str, columns: list[str], wanted: tuple[str, ...], flag: str) -> str:
    for name in wanted:
        if name in columns:
            return name
        if alike := [each for each in columns if fold(each) == fold(name)]:
            return alike[0]
    raise InvalidError(
        f"{source} has no column {' or '.join(wanted)}: name one of {columns[:20]} with {flag}"
    )


def _warn_of_ambiguous_answers(source: str, table: Table, column: str) -> None:
    answers = ((place, str(row[column]).strip()) for place, row in table.items())
    if found := [each for each in answers if _AMBIGUOUS_NUMBER.fullmatch(each[1])]:
        logger.warning(
            "%s, %s: the answer %r is read as LaTeX; if it is one number, write it in the form "
            "-1234.5 (%d like it)",
            source,
            *found[0],
            len(found),
        )


def _read_prompt(value: Any, column: str) -> Any:  # noqa: ANN401
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        value = _parse_messages(value)
    if isinstance(value, str) and value.strip():
        return value
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise ValueError(f"{column} must be text or chat messages, not {reprlib.repr(value)}")
    if value[-1].get("role") == "assistant":
        raise ValueError(f"{column} ends with the assistant's reply: leave that out")
    # Parquet gives each message every key that any message has.
    return [{key: item for key, item in each.items() if item is not None} for each in value]


def _parse_messages(text: str) -> Any:  # noqa: ANN401
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(f"{reprlib.repr(text)} starts as chat messages, but is not valid JSON")
