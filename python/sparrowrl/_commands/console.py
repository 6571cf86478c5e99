"""Makes the Python commands parse and log as the C ones do."""

from __future__ import annotations

import argparse
import difflib
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, NoReturn

_TOKEN = re.compile(r"(?<=sparrow://)[0-9a-fA-F]+")
# Controls, line separators, and the marks that reverse the direction of what follows.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# argparse lists its flags only in the help, each at the start of a line.
_LISTED_FLAGS = re.compile(r"^  (-[\w-]+(?:, -[\w-]+)*)", re.MULTILINE)


class UsageError(Exception):
    """Ends a command with status 2."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:  # noqa: ANN401
        # An abbreviation that works today would break when a flag is added.
        fixed = {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**{**options, **fixed})

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, not {text!r}"
            )
        return int(text)

    return parse


def positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def number(least: float = -math.inf, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if math.isfinite(found := float(text)) and least <= found <= most:
                return found
        limits = f" from {least:g}" * math.isfinite(least) + f" to {most:g}" * math.isfinite(most)
        raise argparse.ArgumentTypeError(f"must be a number{limits}, not {text!r}")

    return parse


def check_flags(parser: argparse.ArgumentParser, command: str, words: Iterable[str]) -> None:
    """Names a misspelt flag, where argparse would only say that a required one is missing."""
    listed = _LISTED_FLAGS.findall(parser.format_help())
    known = [flag for flags in listed for flag in flags.split(", ")]
    for word in words:
        if word == "--":
            return
        # The value is left out: it could be a URL with a token.
        flag = word.partition("=")[0]
        if re.fullmatch(r"--?[A-Za-z][\w-]+", flag) and flag not in known:
            parser.error(f"{command} has no flag {flag}: {advice(flag, known, command)}")


def advice(typed: str, names: Iterable[str], command: str = "") -> str:
    by_bare = {name.lstrip("-"): name for name in names}
    bare = typed.lstrip("-").lower()
    close = difflib.get_close_matches(bare, by_bare, n=1, cutoff=0.65)
    close += [name for name in by_bare if name.startswith(bare)]
    if close:
        return f"did you mean {by_bare[close[0]]}?"
    return " ".join(f"see sparrow {command} --help".split())


class Log(logging.Formatter):
    """Writes one line per event to standard error, for every logger of the process."""

    def __init__(self, command: str, *, as_json: bool) -> None:
        super().__init__()
        self._command, self._as_json = command, as_json

    def install(self) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(self)
        logging.basicConfig(handlers=[handler], force=True)
        logging.getLogger("sparrowrl").setLevel(logging.INFO)
        logging.captureWarnings(True)

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.exc_info:
            message += f": {self.formatException(record.exc_info)}"
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        time = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if not self._as_json:
            return f"{time} {_one_line(message)}"
        level = "error" if record.levelno >= logging.ERROR else "info"
        return json.dumps(
            {"time": time, "level": level, "command": self._command, "message": _one_line(message)}
        )

    def fail(self, message: str) -> None:
        """Prints the error that ends a command."""
        record = logging.LogRecord("sparrowrl", logging.ERROR, "", 0, message, None, None)
        line = self.format(record) if self._as_json else f"sparrow: {_one_line(message)}"
        print(line, file=sys.stderr)


def _one_line(message: str) -> str:
    joined = re.sub(r"\s*\n\s*", " ", message.strip())
    return _UNPRINTABLE.sub("?", _TOKEN.sub(lambda token: "*" * len(token[0]), joined))
