"""Reads a version's weights on a thread, while the trainer's next passes run.

That thread runs no collective. A rank whose read fails cancels its part instead of ending it, and
the hub then refuses the version to all the others.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import logger, to_text, wait_in_slices
from sparrowrl._errors import InvalidError, RefusedError, WaitTimeoutError
from sparrowrl._trainer.ranks import Ranks

if TYPE_CHECKING:
    import torch
    from torch.utils.hooks import RemovableHandle

    from sparrowrl._weights import Entry
    from sparrowrl._weights.staging import Piece

# A read that is told to stop has at most one piece left.
_STOP_SECONDS = 60.0


class Behind:
    """One publisher's reads, of which at most one is under way."""

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self._ranks, self._timeout = ranks, timeout
        self._read: _Read | None = None
        self._hook: RemovableHandle | None = None
        # How long optimizers' steps have waited for reads, in all.
        self.step_seconds = 0.0

    @property
    def is_reading(self) -> bool:
        """If so, the version that is begun is the reading thread's, and no other may touch it."""
        return self._read is not None

    def start(
        self,
        handle: Handle,
        weights: object,
        dtype: torch.dtype | None,
        quantize: str | None,
        prepare: Callable[[list[Entry]], abi.spw_publish_options],
        optimizer: object,
    ) -> None:
        """Begins a version on every rank or on none. `prepare` must take the last outcome."""
        from sparrowrl._binding.tensors import describe
        from sparrowrl._weights.held import HeldWeights

        with self._ranks.together():
            held = HeldWeights(weights, dtype, self._ranks.leader, quantize)
            table, options = describe(held.table), prepare(held.table)
            self._hold_back(optimizer)
        try:
            with self._ranks.together():
                handle.call("begin", table, len(table), options)
                for piece in held.buffers():
                    put(handle, piece)
            self._read = _Read(handle)
            self._read.start(held.pieces())
        except BaseException:
            self._stop()
            cancel(handle)
            raise

    def take_failure(self, milliseconds: int) -> BaseException | None:
        """Waits for the read, if there is one. Its failure, if any, is returned only once."""
        if (read := self._read) is None:
            return None
        read.wait(milliseconds)
        self._read = None
        return read.failure

    def close(self) -> None:
        self._stop()
        self._let_go()

    def _hold_back(self, optimizer: object) -> None:
        import torch

        self._let_go()
        if optimizer is True:
            return
        # Accelerate's wrapper is an Optimizer too, but has no hooks of its own.
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = inner
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidError(
                f"behind must be a torch optimizer or a bool, not {type(optimizer).__name__}"
            )
        # A compiled step would otherwise trace the wait.
        hook = torch.compiler.disable(self._before_step)  # type: ignore[no-untyped-call]
        self._hook = optimizer.register_step_pre_hook(hook)

    def _before_step(self, *_: object) -> None:
        """It leaves a failure for later: a step that only some ranks took would part them."""
        if (read := self._read) is not None:
            began = time.monotonic()
            wait_in_slices(read.wait, self._timeout)
            self.step_seconds += time.monotonic() - began

    def _let_go(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _stop(self) -> None:
        if self._read is not None:
            self._read.stop()
            self._read = None


class _Read:
    """Puts the pieces of a version that is begun, and ends or cancels it."""

    def __init__(self, handle: Handle) -> None:
        self.failure: BaseException | None = None
        self._handle = handle
        self._stopped, self._ended = threading.Event(), threading.Event()
        # stop() waits for this and not for the thread, which Ctrl-C may have kept from starting.
        self._working = threading.Lock()

    def start(self, pieces: Iterable[Piece]) -> None:
        # No daemon: the interpreter aborts if it exits while a thread is inside PyTorch.
        threading.Thread(target=self._run, args=[pieces], name="sparrow-read", daemon=False).start()

    def wait(self, milliseconds: int) -> None:
        if not self._ended.wait(milliseconds / 1000):
            raise WaitTimeoutError("timed out waiting for the weights to be read")

    def stop(self) -> None:
        """Leaves the version for the caller to cancel."""
        self._stopped.set()
        if self._working.acquire(timeout=_STOP_SECONDS):
            self._working.release()

    def _run(self, pieces: Iterable[Piece]) -> None:
        with self._working:
            try:
                self._send(pieces)
            except BaseException as error:
                self.failure = error
                if not self._stopped.is_set():
                    cancel(self._handle)
                    # The other ranks hear only that this one cancelled, and may be first to raise.
                    if not isinstance(error, RefusedError):
                        logger.warning("a version was cancelled: %s", error)
            finally:
                self._ended.set()

    def _send(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if self._stopped.is_set():
                return
            put(self._handle, piece)
        if not self._stopped.is_set():
            self._handle.call("end")


def put(handle: Handle, piece: Piece) -> None:
    name, offset, values = piece
    handle.call("put", to_text(name), offset * values.itemsize, values.data_ptr(), values.nbytes)


def cancel(handle: Handle) -> None:
    # A publisher that is closed has no version left to cancel.
    with suppress(InvalidError):
        handle.call("cancel")
