"""Lets TRL's main process wait for longer than a collective's timeout.

That timeout is fixed when the user's config is made, or earlier. So instead of leaving the other
processes in one long collective, the main process sends them a short one every second.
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
    """All processes wait until the main one leaves the block, which must run no collective."""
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
    """Returns the main process's news."""
    told = torch.tensor([int(news)], device=device)
    distributed.broadcast(told, 0)
    return _News(int(told))
