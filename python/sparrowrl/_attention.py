"""Keeps cuDNN's attention out of passes whose shapes keep changing.

PyTorch prefers it on Hopper and Blackwell, where it builds a plan for each new shape.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_blocks_open = 0
_was_enabled = False


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """The setting is process-wide, so the last thread to leave restores it."""
    global _blocks_open, _was_enabled
    with _lock:
        if not _blocks_open:
            _was_enabled = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
            torch.backends.cuda.enable_cudnn_sdp(False)
        _blocks_open += 1
    try:
        yield
    finally:
        with _lock:
            _blocks_open -= 1
            if not _blocks_open:
                torch.backends.cuda.enable_cudnn_sdp(_was_enabled)
