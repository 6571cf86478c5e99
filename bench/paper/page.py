"""The page that both halves write their tables and plots into."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE = DOCS / "benchmarks/paper.md"
IMAGES = DOCS / "images"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(header), *map(list, rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def write_page(half: str, tables: dict[str, str]) -> None:
    """Each table replaces the one below its mark."""
    page = PAGE.read_text()
    for name, text in tables.items():
        before, mark, rest = page.partition(f"<!-- {half} {name} -->\n")
        if not mark:
            sys.exit(f"{PAGE} has no place for the table of {name}")
        page = before + mark + text.rstrip() + "\n" + re.sub(r"\A(\|.*\n)*", "", rest)
    PAGE.write_text(page)
