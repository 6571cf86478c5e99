"""What users can depend on, against the lists in tests/public/.

A name in those lists is a promise. After adding one on purpose, run this file to write them again.
Python's names are read from the source, so that no optional framework has to be installed.
"""

import ast
import functools
import re
import subprocess
from pathlib import Path

import pytest

from command import ROOT, SPARROW

SOURCES = ROOT / "python"
LISTS = ROOT / "tests" / "public"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def c_symbols():
    line = ["nm", "--dynamic", "--defined-only", SPARROW.with_name("libsparrow.so")]
    return sorted(subprocess.check_output(line, text=True).split()[2::3])


@functools.cache
def parse(module):
    path = SOURCES.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else Path(f"{path}.py")).read_text())


def definitions(scope):
    found = {}
    for node in scope.body:
        if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            # A property's setter comes second, and says nothing new.
            found.setdefault(node.name, node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                found.update((each.id, node) for each in stored(target, ast.Name))
    return found


def stored(tree, kind):
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, kind) and isinstance(node.ctx, ast.Store)
    ]


def resolve(module, name):
    """The module and node that define a name, or None if it is not Sparrow's."""
    if node := definitions(parse(module)).get(name):
        return module, node
    for node in ast.walk(parse(module)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sparrowrl"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return resolve(node.module, alias.name)
    return None


def members(module, kind):
    """Methods, fields and attributes, with those that come from Sparrow's own base classes."""
    found = {}
    for base in kind.bases:
        if isinstance(base, ast.Name) and (origin := resolve(module, base.id)):
            found |= members(*origin)
    for node in stored(kind, ast.Attribute):
        if ast.unparse(node.value) == "self":
            found[node.attr] = node
    return found | definitions(kind)


def parameters(node):
    if not isinstance(node, FUNCTIONS) or "property" in map(ast.unparse, node.decorator_list):
        return ""
    given = node.args
    names = [each.arg for each in given.posonlyargs + given.args if each.arg not in ("self", "cls")]
    names += [f"*{given.vararg.arg}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    names += [each.arg for each in given.kwonlyargs]
    names += [f"**{given.kwarg.arg}"] if given.kwarg else []
    return f"({', '.join(names)})"


def exported(module):
    defined = definitions(parse(module))
    if "__all__" in defined:
        return ast.literal_eval(defined["__all__"].value)
    return [name for name in defined if not name.startswith("_")]


def public_modules():
    for path in SOURCES.rglob("*.py"):
        parts = path.relative_to(SOURCES).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if "._" not in module:
            yield module


def python_names():
    lines, listed = [], {}
    for module in sorted(public_modules()):
        lines.append(module)
        for name in sorted(exported(module)):
            home, node = resolve(module, name)
            title = f"{module}.{name}"
            if (first := listed.setdefault((home, name), title)) != title:
                lines.append(f"{title} = {first}")
                continue
            inside = members(home, node) if isinstance(node, ast.ClassDef) else {}
            lines.append(title + parameters(inside.pop("__init__", node)))
            for member in sorted(inside):
                if not re.match("_[^_]|__post_init__|__slots__", member):
                    lines.append(f"{title}.{member}{parameters(inside[member])}")
    return lines


FINDERS = {"c-symbols.txt": c_symbols, "python-names.txt": python_names}


@pytest.mark.parametrize("name", FINDERS)
def test_the_public_names_are_those_listed(name):
    found, listed = set(FINDERS[name]()), set((LISTS / name).read_text().splitlines())
    assert not listed - found, "these were removed or changed, which breaks users"
    assert not found - listed, "make these private, or list them: make public-names"


def test_the_library_exports_what_the_header_declares():
    header = (ROOT / "include" / "sparrow.h").read_text()
    assert c_symbols() == sorted(re.findall(r"^SPW_API [^(]*?(\w+)\(", header, re.M))


if __name__ == "__main__":
    for name, find in FINDERS.items():
        (LISTS / name).write_text("".join(f"{line}\n" for line in find()))
