"""Loads the user's own code, as named on a command line."""

import functools
import importlib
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
