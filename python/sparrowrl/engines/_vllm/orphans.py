"""Ends an actor's vLLM processes when the actor is killed, or they would keep the GPU for good."""

import multiprocessing
import os
import signal
import threading
import time
from multiprocessing.process import BaseProcess

_OWNER = "SPARROW_VLLM_OWNER"
_POLL_SECONDS = 0.5


def own_later_processes() -> None:
    os.environ[_OWNER] = str(os.getpid())


def end_with_parent() -> None:
    """Does nothing in the owner itself, nor in a vLLM that has none."""
    parent = multiprocessing.parent_process()
    if parent is not None and os.environ.get(_OWNER) not in (None, str(os.getpid())):
        threading.Thread(target=_watch, args=(parent, os.getppid()), daemon=True).start()


def _watch(parent: BaseProcess, parent_id: int) -> None:
    # Not PR_SET_PDEATHSIG, which fires when the thread that built the engine ends. is_alive() sees
    # a death before this call, and the id one that a fork of the parent would hide.
    while parent.is_alive() and os.getppid() == parent_id:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
