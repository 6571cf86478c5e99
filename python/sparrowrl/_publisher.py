"""Makes versions."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, TypeVar

from sparrowrl import _abi
from sparrowrl._errors import InvalidError, RefusedError
from sparrowrl._handle import Handle
from sparrowrl._interruptible import run_interruptibly
from sparrowrl._library import (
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
from sparrowrl._ranks import Ranks
from sparrowrl._version import Version, read_version

if TYPE_CHECKING:
    import torch

    from sparrowrl._weights import Tensors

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
        **job_options: int,
    ) -> None:
        self._timeout = timeout
        self._ranks = Ranks(process_group, timeout)
        # The library lets one thread at a time make versions.
        self._lock = threading.RLock()
        self._sending = False
        # Of the newest version, counting one that is still being sent.
        self._number = _abi.NO_VERSION
        self._handle = Handle(
            self,
            "publisher",
            hub=to_text(hub),
            encoding=to_encoding(encoding),
            threads=to_unsigned("threads", threads),
            streams=to_unsigned("streams", streams),
            scratch=to_text(scratch),
            timeout_ms=to_milliseconds("connect_timeout", connect_timeout),
            **job_options,
        )
        try:
            self.wait()
        except BaseException:
            self._handle.close()
            raise

    def wait(self, *, timeout: float | None = None) -> Version | None:
        """Returns the newest version once the hub holds it durably, or None if there is none.

        RefusedError means that the last publish() changed nothing, and can be repeated.
        """
        newest = sized(_abi.spw_version)
        with self._lock:
            try:
                wait_in_slices(
                    lambda milliseconds: self._handle.call("wait", milliseconds, newest),
                    self._timeout if timeout is None else timeout,
                )
            except RefusedError:
                if self._sending:
                    self._sending, self._number = False, self._number - 1
                raise
            self._sending, self._number = False, newest.number
        return None if newest.number == _abi.NO_VERSION else read_version(newest)

    def close(self) -> None:
        """Waits until the hub holds the last version, and closes even if that fails."""
        try:
            if self._sending and not self._handle.closed:
                self.wait()
        finally:
            self._handle.close()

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
            self._handle.close()

    def _publish(
        self,
        weights: StrPath | Tensors,
        *,
        step: int | None,
        dtype: torch.dtype | None,
        files: Mapping[str, bytes] | None,
        allow_removal: bool,
    ) -> int:
        contents = {to_text(name): _as_bytes(name, data) for name, data in (files or {}).items()}
        table = (_abi.spw_file * len(contents))(
            *(_abi.spw_file(name, address_of(data), len(data)) for name, data in contents.items())
        )
        with self._lock:
            self.wait()
            number = self._number + 1
            options = sized(
                _abi.spw_publish_options,
                step=to_unsigned("step", number if step is None else step, bits=63, least=0),
                allow_removal=bool(allow_removal),
                files=table,
                file_count=len(table),
            )
            if not isinstance(weights, str | os.PathLike):
                from sparrowrl._tensors import put_version

                with self._handle.borrow() as publisher:
                    put_version(publisher, weights, dtype, options)
            elif dtype is None and files is None:
                path = to_text(weights)
                run_interruptibly(lambda: self._handle.call("checkpoint", path, options), options)
            else:
                raise InvalidError("a checkpoint is published as it is: give no dtype or files")
            self._sending, self._number = True, number
        return number


class Publisher(PublisherBase):
    """Publishes weights to a hub. A hub has one publisher: opening another locks this one out.

    `hub` is the line in the hub's trainer.url, or "@" and that file's path; by default it is
    $SPARROW_HUB. Opening waits for the hub, and raises DeniedError or UnreachableError.

    `connect_timeout` is how many seconds the hub may be unreachable (by default 10 at first, then
    an hour), and `timeout` bounds every other wait. `scratch` is a folder for deltas in transit.
    """

    def __init__(
        self,
        hub: str | None = None,
        *,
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
        )

    def publish(
        self,
        weights: StrPath | Tensors,
        *,
        step: int | None = None,
        dtype: torch.dtype | None = None,
        files: Mapping[str, bytes] | None = None,
        allow_removal: bool = False,
    ) -> int:
        """Reads a module, named tensors or a checkpoint as the next version; returns its number.

        Sending goes on after it returns, one version at a time: it first waits for the last one.

        A module's parameters are served as `dtype`, bf16 by default. Named tensors keep their own
        dtypes unless it is given. Casts are made in small pieces, so pass tensors uncast.
        `files` are the config and tokenizer files, by name; by default the last ones are kept,
        and a run's first version gets a transformers model's config, but no tokenizer.
        A version may lack tensors of the one before only with `allow_removal`.
        """
        if files is None and self.wait() is None:
            files = _config_files(weights, dtype)
        return self._publish(
            weights, step=step, dtype=dtype, files=files, allow_removal=allow_removal
        )


def _config_files(weights: object, dtype: torch.dtype | None) -> dict[str, bytes] | None:
    if isinstance(weights, str | os.PathLike):
        return None
    import torch

    from sparrowrl._side_files import side_files
    from sparrowrl._weights import unwrap

    if isinstance(weights, torch.nn.Module) and hasattr(unwrap(weights), "save_pretrained"):
        return side_files(weights, None, dtype or torch.bfloat16)
    return None


def _as_bytes(name: str, data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidError(f"the contents of {name} must be bytes, not {type(data).__name__}")
    return bytes(data)
