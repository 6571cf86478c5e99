"""Tells a number from a calculation of it.

math-verify does the sum in `36 + 58`, so a model could earn its reward by repeating the question.
"""

import re
from typing import Any

_NUMERAL = re.compile(
    r"""(\d+([, ]\d{3}(?!\d))*(\.\d+)?|\.\d+)
        ([eE][-+]?\d+ | \s*(\\times|\\cdot|[x*])\s*10\s*\^\s*[{(]?[-+]?\d+[})]?)?""",
    re.VERBOSE,
)
_BASE_OR_UNITS_POWER = re.compile(r"(_|(?<=[A-Za-z])\}?\^)\{?-?\d+\}?")
_EQUALS = re.compile(r"=|\\approx")
_FRACTION = re.compile(r"[^#]*((#\s*)?\\[dt]?frac\s*\{\s*-?#\s*\}\s*\{\s*#\s*\}|#\s*/\s*#)[^#]*")


def is_left_undone(right: list[Any], given: list[Any]) -> bool:
    """Both are as math-verify parses them. Only a right answer that is a number asks for one."""
    if not getattr(right[0], "is_Number", False):
        return False
    may_be_fraction = not (right[0] % 1).is_zero
    return _is_number(right, may_be_fraction) and not _is_number(given, may_be_fraction)


def _is_number(parsed: list[Any], may_be_fraction: bool) -> bool:
    value = getattr(parsed[0], "rhs", parsed[0])
    # A chain of equations is a function too, but no number.
    if getattr(value, "is_Function", False) and value.is_number:
        return False
    # The text decides the rest, since the parser has already divided 188 by 2.
    text = _BASE_OR_UNITS_POWER.sub("", _EQUALS.split(str(parsed[-1]))[-1])
    # One number may be given in several forms, side by side.
    return all(_is_plain(each, may_be_fraction) for each in _NUMERAL.sub("#", text).split(","))


def _is_plain(shape: str, may_be_fraction: bool) -> bool:
    """`shape` has a # for each numeral."""
    if shape.count("#") <= 1:
        return "\\sqrt" not in shape
    return may_be_fraction and bool(_FRACTION.fullmatch(shape))
