"""Downloads the run's base model whenever a follower asks for it."""

from __future__ import annotations

import json
import os
import selectors
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import SLICE_MS, from_text, sized, to_text
from sparrowrl._errors import RefusedError, SparrowError, WaitTimeoutError

# A repository may hold the model in fp32, with a head that the run ties.
_MOST_TIMES_THE_MODEL = 4
_SLACK_BYTES = 64 << 20


def start_fetching_base(handle: Handle) -> None:
    """The thread ends once the follower has weights, fails or is closed."""
    threading.Thread(target=_serve, args=(handle,), name="sparrow-base", daemon=True).start()


def _serve(handle: Handle) -> None:
    base = sized(abi.spw_base)
    with suppress(SparrowError):
        while True:
            with suppress(WaitTimeoutError):
                handle.call("await_base", SLICE_MS, base)
                _fetch(handle, base)


def _fetch(handle: Handle, base: abi.spw_base) -> None:
    most = _MOST_TIMES_THE_MODEL * base.dense_bytes + _SLACK_BYTES
    line = [from_text(base.repository), from_text(base.revision), str(most)]
    outcome: dict[str, Any] = {"bytes": 0, "total": 0, "error": "its download ended unexpectedly"}
    try:
        with subprocess.Popen(
            [sys.executable, "-m", "sparrowrl._actor.base_download", *line],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        ) as child:
            assert child.stdout is not None
            try:
                for news in _read_news(child.stdout):
                    outcome |= news
                    handle.call("base_progress", outcome["bytes"], outcome["total"])
                    if "folder" in outcome:
                        break
            finally:
                child.kill()
    except RefusedError:
        return
    except (OSError, ValueError) as error:
        outcome["error"] = str(error)
    why = outcome["error"].encode(errors="replace")
    handle.call("end_base", to_text(outcome.get("folder")), why)


def _read_news(pipe: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Yields nothing new while the child is silent, so that the caller can give up on it."""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while True:
            if not selector.select(SLICE_MS / 1000):
                yield {}
            elif line := pipe.readline():
                yield json.loads(line)
            else:
                return
