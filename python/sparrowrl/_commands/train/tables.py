"""Reads rows from JSON Lines, JSON, CSV, Parquet or a Hugging Face data set.

Text files bypass `datasets`, which guesses types: it reads the answer 007 as 7 and NA as missing.
"""

import csv
import datetime
import decimal
import gzip
import io
import itertools
import json
import logging
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sparrowrl import InvalidError
from sparrowrl._loading import require_packages

Row = dict[str, Any]
# Rows keyed by their place as errors name it, such as "line 3".
Table = dict[str, Row]

_MAX_TEXT_BYTES = 1 << 31
_MAX_ROWS = 10_000_000
_MAX_LINES_ABOVE_HEADER = 20
_FILE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz"}
# Windows-1252 is what Excel calls CSV, in the Americas and western Europe.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# By charset-normalizer's measure, arithmetic symbols reach 0.55, and Cyrillic or Chinese pass 1.
_MOST_CHAOS = 0.75
# No Western word has this many accents in a row, and most words of another alphabet do.
_OTHER_SCRIPT = re.compile(r"[\xc0-\xd6\xd8-\xf6\xf8-\xff]{5}")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_NO_DELIMITER = "\x1f"
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()#/-]{0,63}")

logger = logging.getLogger("sparrowrl.train")


def read_table(
    source: str, wanted: Sequence[str], *, subset: str | None = None, split: str | None = None
) -> Table:
    """`wanted` lists the possible names of the prompt column, which identify the header."""
    path = Path(source)
    try:
        if path.is_dir() or not (path.exists() or path.suffix.lower() in _FILE_SUFFIXES):
            return _read_data_set(source, subset, split or "train")
        if subset or split:
            raise ValueError("it is a file, and --subset and --split are for data sets")
        with path.open("rb") as file:
            start = file.peek(4)[:4]
            if start == b"PAR1":
                return _read_parquet(path)
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise ValueError("it is a workbook or an archive: save it as CSV, or unpack it")
            text = _decode(
                _read_all(gzip.GzipFile(fileobj=file) if start[:2] == b"\x1f\x8b" else file), source
            )
        is_csv = {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes[-2:]}
        is_json = ".json" in path.name.lower() or text.lstrip().startswith(("[", "{"))
        return _read_json(text, wanted) if is_json and not is_csv else _read_csv(text, wanted)
    except OSError as error:
        raise InvalidError(f"cannot read {source}: {error.strerror or error}") from None
    except json.JSONDecodeError as error:
        raise InvalidError(f"{source} is not valid JSON: {error}") from None
    except (ValueError, EOFError, RecursionError, zlib.error) as error:
        raise InvalidError(f"cannot read {source}: {error}") from None


def read_text(source: str, most_bytes: int) -> str:
    try:
        with Path(source).open("rb") as file:
            if len(data := bytearray(file.read(most_bytes + 1))) > most_bytes:
                raise ValueError(f"it is above {most_bytes >> 20} MiB")
        return _decode(data, source)
    except OSError as error:
        raise InvalidError(f"cannot read {source}: {error.strerror or error}") from None
    except ValueError as error:
        raise InvalidError(f"cannot read {source}: {error}") from None


def fold(name: str) -> str:
    return name.strip().casefold()


def _read_all(file: io.BufferedIOBase) -> bytearray:
    data = bytearray()
    while piece := file.read(1 << 20):
        if len(data) + len(piece) > _MAX_TEXT_BYTES:
            raise ValueError(f"it is above {_MAX_TEXT_BYTES >> 30} GiB: save it as Parquet")
        data += piece
    return data


def _decode(data: bytearray, source: str) -> str:
    require_packages("text", "charset_normalizer", extra="train")
    from charset_normalizer import from_bytes

    # Ignore encoding declarations in the text, since a prompt may merely quote one.
    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Valid Unicode is right however odd it looks, and rows of mathematics do look odd.
    found = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if found is None or (
        found.encoding == "cp1252"
        and (found.chaos > _MOST_CHAOS or _OTHER_SCRIPT.search(str(found)))
    ):
        raise ValueError("it is neither Unicode nor Windows-1252: save it as UTF-8")
    if "\0" in (text := str(found)):
        raise ValueError("it has NUL bytes, and is not Parquet: save it as UTF-8")
    if found.encoding == "cp1252":
        logger.warning("%s is not UTF-8: reading it as Windows-1252", source)
    return text


def _read_json(text: str, wanted: Sequence[str]) -> Table:
    values = list(_json_values(text))
    if len(values) == 1 and (rows := _rows_within(values[0][1], wanted)) is not None:
        values = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    table = {}
    for place, value in values:
        if not isinstance(value, dict | str):
            raise ValueError(f"{place} is neither an object nor text")
        while place in table:  # a line may have several
            place += "+"
        table[place] = _plain(value) if isinstance(value, dict) else {wanted[0]: value}
    return table


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    """Yields consecutive JSON values with their line numbers. A value may span lines."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        value, end = decoder.raw_decode(text, start)
        yield f"line {line}", value


def _rows_within(value: Any, wanted: Sequence[str]) -> list[Any] | None:  # noqa: ANN401
    """The rows of a file that is one JSON value, or None if that value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if prompts := [each for name, each in value.items() if fold(name) in map(fold, wanted)]:
        return _rows_of_columns(value) if _is_column(prompts[0]) else None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        rows = (row for row in value["data"] if isinstance(row, list))
        return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in rows]
    if value and all(isinstance(each, dict) for each in value.values()):
        return list(value.values())
    lists = [name for name, each in value.items() if isinstance(each, list) and each]
    if len(lists) > 1:
        raise ValueError(f"it has several lists, {lists}: save the one to train on by itself")
    return value[lists[0]] if lists else None


def _is_column(value: object) -> bool:
    is_messages = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    return isinstance(value, list | dict) and not is_messages


def _rows_of_columns(columns: dict[str, Any]) -> list[Row]:
    """As pandas and `datasets` write them: each column a list, or an object keyed by row."""
    rows: dict[object, Row] = {}
    for name, cells in columns.items():
        if not isinstance(cells, list | dict) or (rows and len(cells) != len(rows)):
            raise ValueError(f"its column {name} does not have a value for each row")
        for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(key, {})[name] = cell
    return list(rows.values())


def _read_csv(text: str, wanted: Sequence[str]) -> Table:
    lines = io.StringIO(text.rstrip("\x1a"), newline=None).readlines()
    above, delimiter, header = _find_header(lines, wanted)
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise ValueError(f"its header repeats a name: {named}")
    csv.field_size_limit(_MAX_TEXT_BYTES - 1)
    spaced = lines and lines[above].count(f"{delimiter} ") == len(header) - 1 > 0
    reader = csv.reader(
        lines[above + 1 :], delimiter=delimiter, skipinitialspace=bool(spaced), strict=True
    )
    table, place = {}, f"line {above + 2}"
    try:
        for cells in reader:
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if any(stripped) and stripped != header:
                if any(stripped[len(header) :]) or any(header[len(cells) :]):
                    raise csv.Error(f"{len(cells)} cells, but the header has {len(header)}")
                table[place] = {n: cell for n, cell in zip(header, cells, strict=False) if n}
            place = f"line {above + 2 + reader.line_num}"
    except csv.Error as error:
        raise ValueError(f"{place}: {error}; check its quotes and delimiters") from None
    return table


def _find_header(lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the prompts' column, or else the first with any text."""
    candidates = []
    names = {fold(part) for each in wanted for part in (each, each.partition(".")[0])}
    for number, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]):
        # With one column, a comma is part of the prompt.
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            [cells] = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
            header = [cell.strip() for cell in cells]
            found = not names.isdisjoint(map(fold, header))
            candidates.append(((found, any(header), -number, len(header)), delimiter, header))
    if not candidates:
        return 0, ",", []
    (found, _, number, _), delimiter, header = max(candidates, key=lambda each: each[0])
    if not found:
        raise ValueError(
            f"it has no column {' or '.join(wanted)}: add a header, "
            f"or name one of {header[:20]} with --prompt-column"
        )
    if len(wanted) > 1:
        _require_no_header_above(lines[:-number] if number else [], delimiter, header)
    return -number, delimiter, header


def _require_no_header_above(above: list[str], delimiter: str, header: list[str]) -> None:
    """A row can have a cell such as "question". It is a header only below lines that are not."""
    for line in above if len(header) > 1 and "answer" not in map(fold, header) else ():
        [cells] = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
        names = [cell.strip() for cell in cells]
        if len(names) == len(header) and all(map(_COLUMN_NAME.fullmatch, names)):
            raise ValueError(f"its columns seem to be {names[:20]}: name one with --prompt-column")


def _read_parquet(path: Path) -> Table:
    require_packages("Parquet", "pyarrow", extra="train")
    import pyarrow.parquet

    # `datasets` would take the name for a pattern, and keep a second copy in its cache.
    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
        return _numbered(rows, file.metadata.num_rows)


def _read_data_set(name: str, subset: str | None, split: str) -> Table:
    # A mistyped file name also ends up here, so errors mention both possibilities.
    what = "" if Path(name).exists() else "no such file, and as a Hugging Face data set: "
    require_packages(f"{what}loading it", "datasets", extra="train")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    try:
        if any(Path(name, each).exists() for each in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
            if isinstance(found, dict) and split not in found:
                raise ValueError(f"its splits are {list(found)}: name one with --split")
            found = found[split] if isinstance(found, dict) else found
        else:
            found = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # `datasets` has no common base class for its errors
        raise ValueError(what + " ".join(str(error.__cause__ or error).split())) from error
    return _numbered(iter(found), len(found))


def _numbered(rows: Iterator[Row], count: int) -> Table:
    if count > _MAX_ROWS:
        raise ValueError(f"it has {count:,} rows, and the limit is {_MAX_ROWS:,}")
    return dict(zip((f"row {n}" for n in itertools.count(1)), map(_plain, rows), strict=False))


def _plain(value: Any) -> Any:  # noqa: ANN401
    """Converts a value to JSON data, where that loses nothing."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    # pandas writes NaN for a missing value.
    return None if isinstance(value, float) and math.isnan(value) else value
