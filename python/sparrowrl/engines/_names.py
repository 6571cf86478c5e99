"""Finds an engine by the name that the command takes."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from sparrowrl._actor.engine import Engine
from sparrowrl._errors import InvalidError
from sparrowrl._loading import load_function, require_packages

# Each name's class, and the package's extra that installs what it needs.
_BUILT_IN = {
    "transformers": ("TransformersEngine", "train"),
    "vllm": ("VllmEngine", "vllm"),
    "sglang": ("SglangEngine", "sglang"),
}


def load_engine(name: str) -> Callable[..., Engine]:
    if ":" in name:
        return load_function(name)
    if name not in _BUILT_IN:
        raise InvalidError(f"an engine is {', '.join(_BUILT_IN)} or module:factory, not {name!r}")
    kind, extra = _BUILT_IN[name]
    require_packages("this engine", name, extra=extra)
    factory: Callable[..., Engine] = getattr(
        importlib.import_module(f"sparrowrl.engines.{name}"), kind
    )
    return factory


def load_hosted_engine(name: str) -> Callable[..., Engine]:
    """For a process that has no other job, so that SGLang needs no further one."""
    if name == "sglang":
        from sparrowrl.engines._sglang.core import Core

        return Core
    return load_engine(name)


def check_engine_options(name: str, options: Mapping[str, Any]) -> None:
    if name in ("vllm", "sglang"):
        importlib.import_module(f"sparrowrl.engines._{name}.options").check_options(options)
