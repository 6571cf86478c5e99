"""Runs an actor whose engine and rollout function are given by name, as the command and Ray do."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sparrowrl._actor.actor import default_task, run_actor
from sparrowrl._actor.engine import Engine
from sparrowrl._errors import InvalidError
from sparrowrl._loading import load_function, require_packages

# Each name's class, and the package's extra that installs what it needs.
_BUILT_IN = {"transformers": ("TransformersEngine", "train"), "vllm": ("VllmEngine", "vllm")}


def run_named_actor(
    hub: str | None,
    engine: str,
    engine_options: Mapping[str, Any],
    rollout: str | None,
    follower_options: Mapping[str, Any],
) -> None:
    """Checks all that it can up front, since the engine is built only after a long download."""
    require_packages("an actor", "torch", extra="train")
    function = None if rollout is None else load_function(rollout)
    if function is not None:
        _require_accepts(function, f"{rollout} cannot be called with a job and a sampler", 2, {})
    factory = _load_engine(engine)
    _require_accepts(
        factory, f"{engine} cannot be built from a folder and its options", 1, engine_options
    )
    if engine == "vllm":
        from sparrowrl.engines._vllm.options import check_options

        check_options(engine_options)
    _share_logging()

    def build(folder: Path) -> Engine:
        return factory(folder, **engine_options)

    options = {**follower_options, "task": follower_options.get("task") or default_task(rollout)}
    run_actor(hub, engine=build, rollout=function, **options)


def _load_engine(name: str) -> Callable[..., Engine]:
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


def _require_accepts(
    function: Callable[..., object], complaint: str, positional: int, named: Mapping[str, Any]
) -> None:
    try:
        inspect.signature(function).bind(*[None] * positional, **named)
    except TypeError as error:
        raise InvalidError(f"{complaint}: {error}") from None
    except ValueError:
        pass  # It is not written in Python, and has no signature to check.


def _share_logging() -> None:
    """Routes transformers' log through ours. It would write to stderr in its own format."""
    if (hf_logging := sys.modules.get("transformers.utils.logging")) is not None:
        hf_logging.disable_default_handler()
        hf_logging.enable_propagation()
