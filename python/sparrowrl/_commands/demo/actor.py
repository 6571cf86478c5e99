"""One of the demo's actors. Arguments: HUB NAME WEIGHTS_FILE."""

import os
import sys
import threading
import traceback
from pathlib import Path

from sparrowrl import Engine, run_actor
from sparrowrl._commands.demo.child import Parent, running_as_child, save_weights
from sparrowrl.engines.transformers import TransformersEngine


class _SavingEngine(TransformersEngine):
    def save(self, path: str) -> None:
        save_weights(self._read_tensors(), path)


def serve(parent: Parent, hub: str, name: str, weights_file: str) -> None:
    engine: _SavingEngine | None = None

    def build(folder: Path) -> Engine:
        nonlocal engine
        engine = None  # so that two models are never held
        engine = _SavingEngine(folder)
        return engine

    def save_on_cue() -> None:
        """The cue comes after the last job and the last update, so the engine is idle."""
        parent.await_cue()
        try:
            assert engine is not None
            engine.save(weights_file)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        parent.tell(saved=True)

    threading.Thread(target=save_on_cue, daemon=True).start()
    run_actor(hub, engine=build, name=name)


if __name__ == "__main__":
    with running_as_child() as demo:
        serve(demo, *sys.argv[1:])
