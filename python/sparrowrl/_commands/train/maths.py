"""The built-in reward: 1 if the final answer equals the right one, as math-verify judges it."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

from sparrowrl import Group, Rollout
from sparrowrl._commands.train import arithmetic, final_answers

# A number as Python, a spreadsheet or a physicist writes it. LaTeX would read 1e3's e as Euler's.
_NUMBER = re.compile(
    r"""(?P<digits>[-+]?\d+(\ \d{3})*(\.\d+)?)
        ( [eE](?P<e>[-+]?\d{1,3})
        | \s*(\\times|\\cdot|[x*\u00d7\u00b7])\s*10\s*\^\s*[{(]?(?P<power>[-+]?\d{1,3})[})]? )?""",
    re.VERBOSE,
)
_UNIT = re.compile(r"(\\[, ;!]|[ ~])*\\(text|mathrm)\{[^{}\d]*\}(\^\{?-?\d\}?)?$")
_DIGIT_GROUPS = re.compile(r"(?<=\d)(\\[,;: ]|\{,\}|,\\!|~|[\u00a0\u2009\u202f])\s*(?=\d{3}(?!\d))")
_IN_DOLLARS = re.compile(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_COMMANDS = re.compile(r"\\(text\w*|math\w+|mbox|begin|end|operatorname)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z]{2,} | [A-Za-z]{3,}")
_PROMPT_ENDING_TOKENS = 32
# math-verify rounds to six decimals, so all numbers far below this are equal to it.
_TINY = 1e-3


def reward(
    answer_of: Callable[[Mapping[str, Any]], Any],
    tokenizer: Any,  # noqa: ANN401
    group: Group,
    rollout: Rollout,
) -> float:
    tokens, mask = rollout.completion_tokens, rollout.loss_mask
    last_turn = max((n + 1 for n, made in enumerate(mask) if not made), default=0)
    before = [*rollout.prompt_tokens, *tokens[:last_turn]][-_PROMPT_ENDING_TOKENS:]
    # Some models mark their thinking with special tokens, which a rollout's text leaves out.
    whole, text = tokenizer.decode(list(tokens[last_turn:])), rollout.text
    if final_answers.has_thinking(whole) and whole[: len(text)] != text:
        if (stated := final_answers.after_thinking(whole)) is None:
            return 0.0
        if not final_answers.has_thinking(text) or "<|channel|>" in whole:
            again = tokenizer(stated, add_special_tokens=False)["input_ids"]
            text = tokenizer.decode(again, skip_special_tokens=True)
            return float(is_right(text, answer_of(group.fields)))
    is_thinking = final_answers.opens_thinking(tokenizer.decode(before))
    return float(is_right(text, answer_of(group.fields), is_thinking=is_thinking))


def is_right(completion: str, answer: str | float, *, is_thinking: bool = False) -> bool:
    """`is_thinking` says that the prompt ended inside the model's thinking."""
    if (stated := final_answers.after_thinking(completion, is_thinking=is_thinking)) is None:
        return False
    marked = final_answers.marked_answer(stated)
    given = parse(_DIGIT_GROUPS.sub("", stated)) if marked is None else _parse_marked(marked)
    right = _parse_answer(answer)
    if not verify(right, given) or arithmetic.is_left_undone(right, given):
        return False
    return _agree_on_tiny_numbers(right[0], given[0])


@functools.lru_cache(maxsize=1024)
def _parse_answer(answer: str | float) -> Any:  # noqa: ANN401
    # GSM8K puts its working first, and MATH boxes the result within it.
    marked = final_answers.marked_answer(str(answer))
    return _parse_latex(_bare(str(answer) if marked is None else marked))


def _parse_marked(marked: str) -> Any:  # noqa: ANN401
    text = _bare(marked)
    is_sentence = _PROSE.search(_COMMANDS.sub("#", text)) and re.search(r"[\d$]", text)
    return (is_sentence and parse(text)) or _parse_latex(text)


def _bare(text: str) -> str:
    text = _DIGIT_GROUPS.sub("", text).strip().removesuffix(".").strip("*` \n")
    inside = _IN_DOLLARS.fullmatch(text)
    return inside[inside.lastindex or 0].strip() if inside else text


def _parse_latex(text: str) -> Any:  # noqa: ANN401
    plain = unicodedata.normalize("NFKC", _UNIT.sub("", text)).replace("\N{MINUS SIGN}", "-")
    # NFKC turns a superscript 2 into a plain 2, so skip text that has such digits.
    if (found := _NUMBER.fullmatch(plain)) and not any(c.isdigit() != c.isdecimal() for c in text):
        exponent = found["e"] or found["power"] or 0
        text = f"{Decimal(found['digits'].replace(' ', '') + f'e{exponent}'):f}"
    return parse(f"\\boxed{{{text}}}")


def _agree_on_tiny_numbers(right: object, given: object) -> bool:
    ours, theirs = (sorted(_tiny_numbers(each)) for each in (right, given))
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=_TINY) for a, b in zip(ours, theirs, strict=True)
    )


def _tiny_numbers(expression: Any) -> Iterator[float]:  # noqa: ANN401
    if getattr(expression, "is_number", False):
        value = expression.evalf() if _is_quick(expression) else None
        if value is not None and value.is_Float and 0 < abs(value) < _TINY:
            yield float(value)
    else:
        for part in getattr(expression, "args", ()):
            yield from _tiny_numbers(part)


def _is_quick(number: Any) -> bool:  # noqa: ANN401
    """math-verify's time limit does not cover our own look at a number, such as 9^{9^{9^9}}."""
    is_plain = number.is_Add or number.is_Mul or (number.is_Pow and number.exp.is_Number)
    return bool(number.is_Atom or (is_plain and all(map(_is_quick, number.args))))
