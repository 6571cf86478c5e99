"""Lets TRL's main process wait for longer than a collective may take.

The process group gets its timeout when the user's config is made, or earlier still. So the other
processes are not left in one long collective: they get a short one every second.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import IntEnum

import torch
from torch import distributed

from sparrowrl._errors import SparrowError

_BEAT_SECONDS = 1.0


class _News(IntEnum):
    WAITING = 0
    DONE = 1
    FAILED = 2


@contextmanager
def waiting_together(device: torch.device) -> Iterator[None]:
    """No process goes on until the main one has left the block, which may hold no collective."""
    if not distributed.is_initialized():
        yield
    elif distributed.get_rank() == 0:
        with _telling_the_others(device):
            yield
    else:
        while (news := _broadcast(_News.WAITING, device)) == _News.WAITING:
            pass
        if news == _News.FAILED:
            raise SparrowError("the main process failed while it waited for the hub or its actors")
        yield


@contextmanager
def _telling_the_others(device: torch.device) -> Iterator[None]:
    over, outcome = threading.Event(), _News.FAILED

    def beat() -> None:
        while not over.wait(_BEAT_SECONDS):
            _broadcast(_News.WAITING, device)

    with ThreadPoolExecutor(1) as pool:
        beating = pool.submit(beat)
        try:
            yield
            outcome = _News.DONE
        finally:
            over.set()
            beating.result()
            _broadcast(outcome, device)


def _broadcast(news: _News, device: torch.device) -> _News:
    """Returns the main process's."""
    told = torch.tensor([int(news)], device=device)
    distributed.broadcast(told, 0)
    return _News(int(told))
