"""Turns a table's rows into an endless, shuffled stream of prompts with their fields."""

import ast
import hashlib
import itertools
import json
import logging
import random
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sparrowrl import InvalidError, Job
from sparrowrl._commands.train.tables import Row, fold, read_table
from sparrowrl._rollouts import TEMPLATE_OPTIONS, are_tools
from sparrowrl._templates import NoRoomError
from sparrowrl._trainer.prompt_feed import job_of
from sparrowrl.engines._prompts import room_after, tokenize

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
# The second is verl's.
ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "final_answer", "ground_truth")
# How a spreadsheet's cell holds chat messages: as JSON, or as pandas prints them.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_TEXTS_AS_TEXT = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)
# Ambiguous answers: "1,5" may be a decimal or a list, "12.000" twelve thousand, and "(5)" or "5-"
# a negative number.
_AMBIGUOUS_NUMBER = re.compile(
    r"""[-\u2212]?( [\d.]+ ([\s'\u2019]\d{3})* ,(\d{1,2}|\d{4,})
                 | \d{1,3} ([.\s'\u2019]\d{3})+ ,\d+
                 | [1-9]\d{0,2} ([.'\u2019]\d{3})+ )
        | \([\d.]+\) | [\d.]+-""",
    re.VERBOSE,
)
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt|average|count)\W*[\d.,]*", re.I)
_MOST_RENDERED = 1000
_ANY_JOB = Job(prompt="", samples=1, max_new_tokens=1, seed=0)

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
        answer_column: str | tuple[str, ...] | None = None,
        reply_is_answer: bool = False,
        system: str | None = None,
        raw: bool = False,
        seed: int = 0,
    ) -> None:
        wanted = PROMPT_COLUMNS if column is None else (column,)
        table = read_table(source, wanted, subset=subset, split=split)
        if not table:
            raise InvalidError(f"{source} has no prompts")
        column = _find_column(source, list(table.values()), wanted, "--prompt-column")
        self._source, self._places = source, list(table)
        self._system, self._raw, self._seed = system, raw, seed
        self.rows: list[Row] = []
        hashed = hashlib.sha256(f"{seed}\n".encode())
        for place, row in table.items():
            with self._naming(place):
                self.rows.append(_checked(row, column, reply_is_answer))
            hashed.update(json.dumps(self.rows[-1]["prompt"], sort_keys=True).encode())
        # Answers are left out, so that a wrong one can be mended in the middle of a run.
        self.fingerprint = hashed.hexdigest()
        self.answer_column = None
        if answer_column:
            names = (answer_column,) if isinstance(answer_column, str) else answer_column
            fields = [{n: v for n, v in row.items() if n != "prompt"} for row in self.rows]
            self.answer_column = _find_column(source, fields, names, "--answer-column")
            self._check_answers()
        self._warn_of_odd_rows()

    def __len__(self) -> int:
        return len(self.rows)

    def stream(self, *, has_chat_template: bool) -> Iterator[Row]:
        rows = itertools.chain.from_iterable(map(self._shuffled, itertools.count()))
        return map(self._as_chat, rows) if self._are_chats(has_chat_template) else rows

    def in_order(self, *, has_chat_template: bool) -> list[Row]:
        are_chats = self._are_chats(has_chat_template)
        return list(map(self._as_chat, self.rows)) if are_chats else self.rows

    def answer_of(self, fields: Mapping[str, Any]) -> Any:  # noqa: ANN401
        answer = _cell(fields, self.answer_column or "")
        if isinstance(answer, str) and _TEXTS_AS_TEXT.fullmatch(answer):
            with suppress(ValueError):
                answer = _parse_literal(answer)
        return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer

    def fit_to(self, tokenizer: Any, config: Any, template: Job) -> None:  # noqa: ANN401
        """Tokenizes the longest rows, and the longest of each shape, as an actor will."""
        rows = self.in_order(has_chat_template=bool(tokenizer.chat_template))
        longest = sorted(range(len(rows)), key=lambda n: -len(str(rows[n]["prompt"])))
        shapes = {_shape_of(rows[n]): n for n in reversed(longest)}
        context, too_long = getattr(config, "max_position_embeddings", None), []
        for n in dict.fromkeys(
            [*longest[:_MOST_RENDERED], *list(shapes.values())[:_MOST_RENDERED]]
        ):
            with self._naming(self._places[n]):
                tokens = tokenize(tokenizer, job_of(rows[n], template, 0), config.vocab_size)
                try:
                    room_after(tokens, 1, context)
                except NoRoomError as error:
                    too_long.append(f"{self._source}, {self._places[n]}: {error}")
        if len(too_long) == len(rows):
            raise InvalidError(too_long[0])
        if too_long:
            logger.warning(
                "%s, so it will be dropped (at least %d like it)", too_long[0], len(too_long)
            )
        has_tools = template.tools or any(row.get("tools") for row in rows)
        if has_tools and "tools" not in str(tokenizer.chat_template):
            logger.warning("the model's chat template has no place for tools, and leaves them out")

    def _are_chats(self, has_chat_template: bool) -> bool:
        has_messages = any(not isinstance(row["prompt"], str) for row in self.rows)
        if not has_chat_template and (has_messages or self._system is not None):
            raise InvalidError("the model has no chat template: give text prompts, and no --system")
        return has_chat_template and not self._raw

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

    @contextmanager
    def _naming(self, place: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InvalidError(f"{self._source}, {place}: {error}") from None

    def _check_answers(self) -> None:
        ambiguous, column = [], self.answer_column
        for place, row in zip(self._places, self.rows, strict=True):
            with self._naming(place):
                answer = self.answer_of(row)
                if isinstance(answer, list | dict) and answer:
                    part = f"{column}.{0 if isinstance(answer, list) else next(iter(answer))}"
                    raise ValueError(
                        f"{column} must be text or a number, not {reprlib.repr(answer)}: "
                        f"name a part of it, as with --answer-column {part}"
                    )
                if type(answer) not in (str, int, float) or not str(answer).strip():
                    raise ValueError(
                        f"{column} must be text or a number, not {reprlib.repr(answer)}"
                    )
            if isinstance(answer, str) and _AMBIGUOUS_NUMBER.fullmatch(answer.strip()):
                ambiguous.append((place, answer.strip()))
        if ambiguous:
            logger.warning(
                "%s, %s: the answer %r is read as LaTeX; if it is one number, write it in the form "
                "-1234.5 (%d like it)",
                self._source,
                *ambiguous[0],
                len(ambiguous),
            )

    def _warn_of_odd_rows(self) -> None:
        last = self.rows[-1]["prompt"]
        if len(self.rows) > 1 and isinstance(last, str) and _SUMMARY.fullmatch(last.strip()):
            logger.warning(
                "%s, %s: %r looks like a spreadsheet's summary, and is trained on as a prompt",
                *(self._source, self._places[-1], last),
            )
        for name, is_right in (
            ("tools", are_tools),
            ("chat_template_kwargs", lambda v: isinstance(v, dict)),
        ):
            if odd := [
                n for n, row in enumerate(self.rows) if row.get(name) and not is_right(row[name])
            ]:
                logger.warning(
                    "%s, %s: its %s is not what a chat template takes, and does not reach it",
                    *(self._source, self._places[odd[0]], name),
                )


def _checked(row: Row, column: str, reply_is_answer: bool) -> Row:
    prompt = _read_prompt(_cell(row, column), column)
    fields = {name: value for name, value in row.items() if name not in (column, "prompt")}
    if not isinstance(prompt, str) and prompt[-1].get("role") == "assistant":
        if not reply_is_answer or len(prompt) == 1:
            raise ValueError(
                f"{column} ends with the assistant's reply: leave that out, "
                "or give --reply-is-answer"
            )
        messages: Any = job_of(prompt, _ANY_JOB, 0).prompt
        prompt = prompt[:-1]
        fields.setdefault("answer", messages[-1]["content"])
    for name in TEMPLATE_OPTIONS & fields.keys():
        fields[name] = _read_template_option(fields[name])
    checked = {"prompt": prompt, **fields}
    job_of(checked, _ANY_JOB, 0)
    return checked


def _read_template_option(value: Any) -> Any:  # noqa: ANN401
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return _parse_literal(value)
    return _without_absent(value)


def _without_absent(value: Any) -> Any:  # noqa: ANN401
    """Parquet gives each object every key that any object in its column has."""
    if isinstance(value, dict):
        return {key: _without_absent(each) for key, each in value.items() if each is not None}
    return list(map(_without_absent, value)) if isinstance(value, list) else value


def _shape_of(row: Row) -> str:
    roles = "" if isinstance(row["prompt"], str) else [each["role"] for each in row["prompt"]]
    return repr((roles, bool(row.get("tools")), row.get("chat_template_kwargs")))


def _cell(row: Any, path: str) -> Any:  # noqa: ANN401
    """A column's value, or a part of it by a dotted path. None if there is none."""
    if path in row:
        return row[path]
    for key in path.split("."):
        if isinstance(row, str):  # A CSV holds an object as text.
            with suppress(ValueError):
                row = _parse_literal(row)
        if isinstance(row, list) and key.isdecimal():
            row = row[int(key)] if int(key) < len(row) else None
        else:
            row = row.get(key) if isinstance(row, Mapping) else None
    return row


def _find_column(source: str, rows: Sequence[Row], wanted: tuple[str, ...], flag: str) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for name in wanted:
        if name in columns or ("." in name and any(_cell(row, name) is not None for row in rows)):
            return name
        if alike := [each for each in columns if fold(each) == fold(name)]:
            return alike[0]
    inner = [
        f"{n}.{key}" for n, value in rows[0].items() if isinstance(value, dict) for key in value
    ]
    raise InvalidError(
        f"{source} has no column {' or '.join(wanted)}: "
        f"name one of {[*columns, *inner][:20]} with {flag}"
    )


def _read_prompt(value: Any, column: str) -> Any:  # noqa: ANN401
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        value = _parse_literal(value)
    if isinstance(value, str) and value.strip():
        return value
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise ValueError(f"{column} must be text or chat messages, not {reprlib.repr(value)}")
    # Parquet gives each message every key that any message has.
    return [{key: item for key, item in each.items() if item is not None} for each in value]


def _parse_literal(text: str) -> Any:  # noqa: ANN401
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(f"{reprlib.repr(text)} starts as chat messages, but is not valid JSON")
