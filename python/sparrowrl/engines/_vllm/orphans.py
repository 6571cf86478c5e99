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
    """Does nothing in the actor's own process, or in a vLLM that no actor started."""
    parent = multiprocessing.parent_process()
    if parent is not None and os.environ.get(_OWNER) not in (None, str(os.getpid())):
        threading.Thread(target=_watch, args=(parent, os.getppid()), daemon=True).start()


def _watch(parent: BaseProcess, parent_id: int) -> None:
    # PR_SET_PDEATHSIG would fire when the thread that built the engine ends, so poll. is_alive()
    # catches a death before this call, and getppid() one that a fork of the parent hides from it.
    while parent.is_alive() and os.getppid() == parent_id:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
