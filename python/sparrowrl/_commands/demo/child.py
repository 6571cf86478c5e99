"""What the demo's trainer and actors share: a pipe to the parent, and error reporting."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

import torch
from safetensors.torch import save_file

from sparrowrl import SparrowError

_BUSY_PROCESSES = 3


class Parent:
    def __init__(self, output: TextIO) -> None:
        self._output = output

    def tell(self, **message: object) -> None:
        print(json.dumps(message), file=self._output, flush=True)

    def await_cue(self) -> None:
        # Unbuffered, since a daemon thread blocked in sys.stdin aborts the interpreter at exit.
        if not os.read(sys.stdin.fileno(), 1):
            os._exit(1)


@contextmanager
def running_as_child() -> Iterator[Parent]:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("sparrowrl").setLevel(logging.INFO)
    # More threads than cores makes each process several times slower.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // _BUSY_PROCESSES))
    # Whatever a library prints goes to the log, not among the messages.
    parent = Parent(os.fdopen(os.dup(sys.stdout.fileno()), "w"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        yield parent
    except (SparrowError, OSError, ValueError) as error:
        sys.exit(f"\nsparrow: {' '.join(str(error).split())}")


def save_weights(tensors: Iterable[tuple[str, torch.Tensor]], path: str) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors}, path)
