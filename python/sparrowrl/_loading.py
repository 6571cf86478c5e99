"""Finds what a command needs: the user's own code, by name, and the optional packages."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparrowrl._errors import InvalidError


def load_function(name: str) -> Callable[..., Any]:
    """`name` is "module:function" or "path/file.py:function". The working folder is searched."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise InvalidError(f"{name!r} is not of the form module:function or file.py:function")
    file = Path(source).resolve() if source.endswith(".py") else None
    if file is not None and not file.is_file():
        raise InvalidError(f"cannot load {name}: there is no file {source}")
    folder = str(Path.cwd() if file is None else file.parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(source if file is None else file.stem)
    except Exception as error:
        raise InvalidError(f"cannot load {name}: {type(error).__name__}: {error}") from error
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InvalidError(f"cannot load {name}: another module is called {file.stem}; rename it")
    try:
        found: object = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise InvalidError(f"cannot load {name}: {source} has no {attribute}") from None
    if not callable(found):
        raise InvalidError(f"cannot load {name}: it is a {type(found).__name__}, not a function")
    return found


def require_packages(purpose: str, *packages: str, extra: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise InvalidError(
            f"{purpose} needs {', '.join(missing)}, which {sys.executable} lacks: "
            f"run `pip install '.[{extra}]'` in a checkout"
        )
