"""Finds the answer that a completion gives in the end, apart from its thinking and its working."""

import re

_THINKING_BEGINS = re.compile(
    r"<(\w+:)?(think|thinking|thought)>|\[THINK\]|◁think▷|<\|channel>thought"
    r"|<\|(begin_of_thought|START_THINKING)\|>|<\|channel\|>(analysis|commentary)"
    # gpt-oss's text without its special tokens.
    r"|\Aanalysis(?![a-z :,])"
)
_THINKING_ENDS = re.compile(
    r"</(\w+:)?(think|thinking|thought)>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|(end_of_thought|END_THINKING)\|>|<\|channel\|>final(<\|message\|>)?|assistantfinal"
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_ITEMS = re.compile(r"(?:[ ,;$]|\\[() ,]|\\q?quad|\\text\{ *(?:and|or) *\}|and|or){1,24}")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE)
# Markdown's headings have words, and more text below them.
_HASHES = re.compile(
    r"(?<!#)####(?!#)[ \t]*(?:([-+$\d.,/% ]*\d[.%]?)[ \t]*$|(.+)\s*\Z)", re.MULTILINE
)
_LAST_LINE = re.compile(
    r"^[ \t#*]*(?:final )?answer\**[ \t]*:\**\s*(.+)\s*\Z", re.MULTILINE | re.IGNORECASE
)
_LONGEST_ENDING = 20_000


def has_thinking(text: str) -> bool:
    return bool(_THINKING_BEGINS.search(text) or _THINKING_ENDS.search(text))


def opens_thinking(prompt: str) -> bool:
    """Whether the chat template has begun the model's thinking for it."""
    return any(
        not prompt[each.end() :].removeprefix("<|message|>").strip()
        for each in _THINKING_BEGINS.finditer(prompt)
    )


def after_thinking(text: str, *, is_thinking: bool = False) -> str | None:
    """None if the thinking never ends."""
    ends = [each.end() for each in _THINKING_ENDS.finditer(text)]
    stated = text[ends[-1] :] if ends else text
    return None if (is_thinking and not ends) or _THINKING_BEGINS.search(stated) else stated


def marked_answer(text: str) -> str | None:
    """The last answer that is marked as one, or None. A correction replaces what came before."""
    text = text[-_LONGEST_ENDING:]
    found = _boxes(text)
    for pattern in (_TAG, _HASHES, _LAST_LINE):
        matches = pattern.finditer(text)
        found += [
            (each.start(), each[each.lastindex or 0])
            for each in matches
            if each[each.lastindex or 0].strip()
        ]
    # A box inside another mark starts later, and so it counts.
    return max(found)[1] if found else None


def _boxes(text: str) -> list[tuple[int, str]]:
    """Boxes side by side are one answer with several items, so listing guesses earns nothing."""
    found: list[tuple[int, list[str]]] = []
    end = 0
    while box := _BOX.search(text, end):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        else:
            break
        inside = text[box.end() : brace.start()]
        if found and _BETWEEN_ITEMS.fullmatch(text, end, box.start()):
            found[-1][1].append(inside)
        elif inside.strip():
            found.append((box.start(), [inside]))
        end = brace.end()
    return [(start, ", ".join(dict.fromkeys(items))) for start, items in found]
