"""Sparrow as a verl plugin: `trainer.v1.trainer_mode=sparrow`.

Every process that imports verl imports this file, and verl hides any error from it. So it only
waits for the one process that loads verl's trainers, and registers Sparrow's there.
"""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from sparrowrl._errors import SparrowError

MODE = "sparrow"
_TRAINERS = "verl.trainer.ppo.v1"


def moved(what: object) -> SparrowError:
    release = getattr(sys.modules.get("verl"), "__version__", "of an unknown release")
    return SparrowError(
        f"Sparrow cannot drive verl {release}, since a private part that it uses is missing or has "
        f"moved ({what}): install verl 0.9.1, or a newer Sparrow"
    )


def _register(trainers: Any) -> None:  # noqa: ANN401
    """A release that does not fit must still run its own trainers."""
    try:
        from sparrowrl.integrations._verl.trainer import SparrowTrainer

        trainers.register_trainer(MODE)(SparrowTrainer)
    except Exception as error:
        cause = error

        def refuse(*_: object, **__: object) -> None:
            raise moved(cause) from cause

        try:
            trainers.trainer_base.TRAINER_REGISTRY[MODE] = refuse
        except AttributeError:
            logging.getLogger("sparrowrl").warning("%s", moved(cause))


class _Watcher(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _TRAINERS:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def _watch(verl: ModuleType) -> None:
    if not Path(verl.__path__[0], *_TRAINERS.split(".")[1:]).is_dir():
        logging.getLogger("sparrowrl").warning("%s", moved(_TRAINERS))
    elif _TRAINERS in sys.modules:
        _register(sys.modules[_TRAINERS])
    else:
        sys.meta_path.insert(0, _Watcher())


if "verl" in sys.modules:
    _watch(sys.modules["verl"])
