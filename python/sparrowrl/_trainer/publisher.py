"""Makes versions."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import TYPE_CHECKING, TypeVar

from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.interruptible import run_interruptibly
from sparrowrl._binding.library import (
    DEFAULT_TIMEOUT,
    StrPath,
    address_of,
    sized,
    to_encoding,
    to_milliseconds,
    to_text,
    to_unsigned,
    wait_in_slices,
)
from sparrowrl._binding.version import Version, read_version
from sparrowrl._errors import InvalidError, RefusedError, SparrowError
from sparrowrl._trainer.behind import Behind, cancel, put
from sparrowrl._trainer.numbering import Numbering
from sparrowrl._trainer.ranks import Ranks

if TYPE_CHECKING:
    import torch

    from sparrowrl._weights import Entry, Reader, Tensors

_Self = TypeVar("_Self", bound="PublisherBase")


class PublisherBase:
    """What Publisher and Trainer share."""

    def __init__(
        self,
        hub: str | None,
        *,
        encoding: str,
        threads: int | None,
        streams: int | None,
        scratch: StrPath | None,
        connect_timeout: float | None,
        timeout: float,
        process_group: torch.distributed.ProcessGroup | None = None,
        **job_options: object,
    ) -> None:
        self._timeout = timeout
        self._ranks = Ranks(process_group, timeout)
        # The library lets one thread at a time make versions.
        self._lock = threading.RLock()
        self._sending = False
        # Why the last version failed, if a thread in the background was first to learn of it.
        self._unreported: Exception | None = None
        # The newest version's number, counting one that is still being sent.
        self._number = abi.NO_VERSION
        self._numbering = Numbering()
        # The formats of the last version that it had committed, and of the one being sent.
        self._last_format: str | None = None
        self._next_format: str | None = None
        self._scratch = scratch
        self._reader: Reader | None = None
        self._behind = Behind(self._ranks, timeout)
        with ExitStack() as on_failure:
            on_failure.callback(self._ranks.close)
            session = int.from_bytes(self._ranks.broadcast(os.urandom(8)), "little") | 1
            # The hub admits the other ranks only after rank 0.
            for my_turn in (self._ranks.rank == 0, self._ranks.rank > 0):
                with self._ranks.together():
                    if not my_turn:
                        continue
                    self._handle = Handle(
                        self,
                        "publisher",
                        hub=to_text(hub),
                        encoding=to_encoding(encoding),
                        threads=to_unsigned("threads", threads),
                        streams=to_unsigned("streams", streams),
                        scratch=to_text(scratch),
                        timeout_ms=to_milliseconds("connect_timeout", connect_timeout),
                        part=self._ranks.rank,
                        parts=self._ranks.size,
                        session=session,
                        **job_options,
                    )
                    on_failure.callback(self._handle.close)
                    self.wait()
            on_failure.pop_all()

    def wait(self, *, timeout: float | None = None) -> Version | None:
        """Returns the newest version once the hub holds it durably, or None if there is none.

        RefusedError means that the last publish() was not committed, and can be repeated. So
        does the error of a read behind training, which this waits for too.
        """
        newest = sized(abi.spw_version)

        def attempt(milliseconds: int) -> None:
            if (failure := self._behind.take_failure(milliseconds)) is not None:
                self._sending, self._number = False, self._number - 1
                raise failure
            self._handle.call("wait", milliseconds, newest)

        with self._lock:
            if (unreported := self._unreported) is not None:
                self._unreported = None
                raise unreported
            try:
                wait_in_slices(attempt, self._timeout if timeout is None else timeout)
            except RefusedError:
                if self._sending:
                    self._sending, self._number = False, self._number - 1
                raise
            # The last version may have been committed, and then lost with its hub.
            is_own = self._sending and newest.number >= self._number
            self._numbering.note(
                newest.number if is_own else max(newest.number, self._number), is_own=is_own
            )
            if self._sending:
                self._last_format = self._next_format
            self._sending, self._number = False, newest.number
        return None if newest.number == abi.NO_VERSION else read_version(newest)

    def close(self) -> None:
        """Waits until the hub holds the last version, and closes even if that fails."""
        try:
            if (self._sending or self._unreported) and not self._handle.closed:
                self.wait()
        finally:
            self._disconnect()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """An exception, such as Ctrl-C's, abandons a version that is still being sent."""
        if kind is None:
            self.close()
        else:
            self._disconnect()

    def _disconnect(self) -> None:
        try:
            # In a forked child it counts as closed, and has no reading thread to wait for.
            if not self._handle.closed:
                self._behind.close()
        finally:
            self._handle.close()
            self._ranks.close()

    def _publish(
        self,
        weights: StrPath | Tensors,
        *,
        step: int | None,
        dtype: torch.dtype | None,
        files: Mapping[str, bytes] | None,
        allow_removal: bool,
        behind: torch.optim.Optimizer | bool = False,
        quantize: str | None = None,
    ) -> int:
        def prepare(table: list[Entry]) -> abi.spw_publish_options:
            newest = self.wait()
            label = self._number + 1 if step is None else step
            sent = _config_files(weights, dtype) if files is None and not newest else files
            if sent and quantize:
                from sparrowrl._weights.quantizing import Quantizer

                sent = Quantizer(quantize).files(sent, table)
            elif files is None and newest:
                self._require_same_format(quantize)
            return _publish_options(label, sent or {}, allow_removal=allow_removal)

        with self._lock:
            if behind is not False:
                self._reader = None
                self._behind.start(self._handle, weights, dtype, quantize, prepare, behind)
            elif not isinstance(weights, str | os.PathLike):
                self._send_tensors(weights, dtype, quantize, prepare, may_differ=allow_removal)
            elif dtype is None and files is None and quantize is None:
                path, options = to_text(weights), prepare([])
                run_interruptibly(lambda: self._handle.call("checkpoint", path, options), options)
            else:
                raise InvalidError(
                    "a checkpoint is published as it is: give no dtype, files or quantize"
                )
            self._sending, self._number, self._next_format = True, self._number + 1, quantize
            return self._number

    def _require_same_format(self, quantize: str | None) -> None:
        """The last files are kept, and their config would misdescribe another format."""
        if quantize != self._last_format:
            raise InvalidError(
                "the last version may have another format: give files=, such as side_files(model, "
                "tokenizer), or files={} if the run has no config"
            )

    def _send_tensors(
        self,
        weights: Tensors,
        dtype: torch.dtype | None,
        quantize: str | None,
        prepare: Callable[[list[Entry]], abi.spw_publish_options],
        *,
        may_differ: bool,
    ) -> None:
        """Makes one version, or none if anything fails on any rank."""
        from sparrowrl._binding.tensors import describe
        from sparrowrl._weights import Reader

        # A reader's state decides when it runs collectives, so all ranks drop it after a failure.
        reader, self._reader = self._reader or Reader(self._scratch), None
        opening = reader.open(
            weights, dtype, leader=self._ranks.leader, may_differ=may_differ, quantize=quantize
        )
        try:
            with ExitStack() as reading:
                # All ranks begin or none does, since the hub matches their attempts by counting.
                with self._ranks.together():
                    read = reading.enter_context(opening)
                    table, options = describe(read.table), prepare(read.table)
                # Drain an iterator before reporting a failure: other ranks may be waiting in it.
                with self._ranks.together(), reading.pop_all():
                    self._handle.call("begin", table, len(table), options)
                    for piece in read.pieces():
                        put(self._handle, piece)
            self._end_version()
        except BaseException:
            # A failure before this version began may have left the last one still being read.
            if not self._behind.is_reading:
                cancel(self._handle)
            raise
        self._reader = reader

    def _end_version(self) -> None:
        try:
            with self._ranks.together():
                self._handle.call("end")
        except RefusedError:
            # Consume the refusal, or a rank whose end succeeded would raise it again later.
            with suppress(SparrowError):
                self.wait()
            raise


class Publisher(PublisherBase):
    """Publishes weights to a hub. A good version from a later publisher locks this one out.

    `hub` is the line in the hub's trainer.url, or "@" and that file's path; by default it is
    $SPARROW_HUB. Opening waits for the hub, and raises DeniedError or UnreachableError.

    `connect_timeout` is how many seconds the hub may be unreachable (by default 10 at first, then
    an hour), and `timeout` bounds every other wait. `scratch` is a folder for deltas in transit.

    With a `process_group`, each of its ranks opens a Publisher and calls publish(), and sends only
    its own shard. If either call fails on one rank, it raises on all. wait() and close() are local.
    """

    def __init__(
        self,
        hub: str | None = None,
        *,
        process_group: torch.distributed.ProcessGroup | None = None,
        encoding: str = "adaptive",
        threads: int | None = None,
        streams: int | None = None,
        scratch: StrPath | None = None,
        connect_timeout: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(
            hub,
            encoding=encoding,
            threads=threads,
            streams=streams,
            scratch=scratch,
            connect_timeout=connect_timeout,
            timeout=timeout,
            process_group=process_group,
        )

    def publish(
        self,
        weights: StrPath | Tensors,
        *,
        step: int | None = None,
        dtype: torch.dtype | None = None,
        files: Mapping[str, bytes] | None = None,
        allow_removal: bool = False,
        behind: torch.optim.Optimizer | bool = False,
        quantize: str | None = None,
    ) -> int:
        """Reads a module, named tensors or a checkpoint as the next version; returns its number.

        Sending goes on after it returns, one version at a time: it first waits for the last one.

        A module's parameters are served as `dtype`, bf16 by default. Named tensors keep their own
        dtypes unless it is given. Casts are made in small pieces, so pass tensors uncast.
        `files` are the config and tokenizer files, by name; by default the last ones are kept,
        and a run's first version gets a transformers model's config, but no tokenizer.
        A version may lack tensors of the one before only with `allow_removal`.

        With `quantize` as "fp8" or "int8", the version is a compressed-tensors checkpoint, with the
        layers' projections in that format. The weights that were given stay as they are. Give
        `files` the first time, and whenever the format changes, so that the config says so.

        With an optimizer as `behind`, it returns before the weights are read, and that optimizer's
        next step() waits until they are. With True, call wait() before changing them. Any other
        change meanwhile cancels the version, and the next wait() or publish() raises InvalidError.
        """
        return self._publish(
            weights,
            step=step,
            dtype=dtype,
            files=files,
            allow_removal=allow_removal,
            behind=behind,
            quantize=quantize,
        )


def _publish_options(
    step: int, files: Mapping[str, bytes], *, allow_removal: bool
) -> abi.spw_publish_options:
    contents = {to_text(name): _as_bytes(name, data) for name, data in files.items()}
    table = (abi.spw_file * len(contents))(
        *(abi.spw_file(name, address_of(data), len(data)) for name, data in contents.items())
    )
    options = sized(
        abi.spw_publish_options,
        step=to_unsigned("step", step, bits=63, least=0),
        allow_removal=bool(allow_removal),
        files=table,
        file_count=len(table),
    )
    # The table holds only addresses, so keep the contents alive with it.
    options.kept_alive = contents
    return options


def _config_files(weights: object, dtype: torch.dtype | None) -> dict[str, bytes] | None:
    if isinstance(weights, str | os.PathLike):
        return None
    import torch

    from sparrowrl._side_files import side_files
    from sparrowrl._weights import unwrap

    if isinstance(weights, torch.nn.Module) and hasattr(unwrap(weights), "save_pretrained"):
        return side_files(weights, dtype=dtype)
    return None


def _as_bytes(name: str, data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidError(f"the contents of {name} must be bytes, not {type(data).__name__}")
    return bytes(data)
