"""Runs an actor whose engine and rollout function are given by name, as the command and Ray do."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sparrowrl._actor.actor import default_task, run_actor
from sparrowrl._actor.engine import Engine
from sparrowrl._errors import InvalidError
from sparrowrl._loading import load_function, require_packages
from sparrowrl.engines._names import check_engine_options, load_engine


def run_named_actor(
    hub: str | None,
    engine: str,
    engine_options: Mapping[str, Any],
    rollout: str | None,
    follower_options: Mapping[str, Any],
    replicas: int = 1,
) -> None:
    """Checks all that it can up front, since the engine is built only after a long download."""
    require_packages("an actor", "torch", extra="train")
    function = None if rollout is None else load_function(rollout)
    if function is not None:
        _require_accepts(function, f"{rollout} cannot be called with a job and a sampler", 2, {})
    factory = load_engine(engine)
    _require_accepts(
        factory, f"{engine} cannot be built from a folder and its options", 1, engine_options
    )
    check_engine_options(engine, engine_options)
    if replicas > 1:
        factory = _replicated(engine, replicas)
    _share_logging()

    def build(folder: Path) -> Engine:
        return factory(folder, **engine_options)

    options = {**follower_options, "task": follower_options.get("task") or default_task(rollout)}
    run_actor(hub, engine=build, rollout=function, **options)


def _replicated(engine: str, replicas: int) -> Callable[..., Engine]:
    from sparrowrl.engines._hosted.devices import share_devices
    from sparrowrl.engines._hosted.replicas import Replicas

    settings = share_devices(replicas)
    return lambda folder, **options: Replicas(engine, folder, options, settings)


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
