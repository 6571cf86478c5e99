"""Receives versions, and hands them to an engine."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from sparrowrl._actor.base_fetcher import start_fetching_base
from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import (
    DEFAULT_TIMEOUT,
    StrPath,
    call,
    from_text,
    sized,
    to_milliseconds,
    to_text,
    to_unsigned,
    wait_in_slices,
)
from sparrowrl._binding.version import Version, read_version
from sparrowrl._errors import InvalidError, WaitTimeoutError

if TYPE_CHECKING:
    from torch import Tensor

_CONNECT_POLL_SECONDS = 0.01
_LEAVE_MS = 2000

_Self = TypeVar("_Self", bound="Follower")


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch:
    """New values for some elements of a tensor. Indices are int32, flat and ascending.

    `whole` is the full tensor with the patch applied. It is None while the next version is being
    decoded over it, which never happens in Engine.stage().
    """

    shape: tuple[int, ...]
    indices: Tensor
    values: Tensor
    whole: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Update:
    """Takes an engine from the last update that it applied to `version`.

    Each tensor is either in `tensors`, whole, or in `patches`; an unchanged one has an empty patch.
    They are the follower's own memory: only read them, and keep no view of them past the block.
    """

    version: Version
    tensors: Mapping[str, Tensor]
    patches: Mapping[str, Patch]
    files: Mapping[str, bytes]


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedUpdate(Update):
    """An update whose whole tensors an engine's other processes can map, with no copy.

    `places` maps a whole tensor's address to its memory file's descriptor and its offset there.
    Call `require_whole` to make the update that is activated have `whole` in every patch.
    """

    places: Mapping[int, tuple[int, int]]
    require_whole: Callable[[], None]


class Follower:
    """Receives, verifies and stages each version in the background.

    `hub` is the line in the hub's actor.url, or "@" and that file's path; by default it is
    $SPARROW_HUB. Opening waits for the hub, and raises DeniedError or UnreachableError.

    `seed` is a checkpoint of some version or of the run's base model, to spare its download. With
    `fetch_base`, it may take that base from Hugging Face. `keep` is a folder in which it keeps the
    weights for its next start. Followers of one `region` share a relay, and `relay` (HOST:PORT,
    dialled as `advertise`) offers to be it. The region "auto" needs no `relay`.
    With `whole_tensors`, updates have no patches. The rest is as for Publisher.
    """

    # How many jobs it runs at once.
    _capacity = 0
    _shares_weights = False
    _task: str | None = None

    def __init__(
        self,
        hub: str | None = None,
        *,
        name: str | None = None,
        seed: StrPath | None = None,
        fetch_base: bool = False,
        keep: StrPath | None = None,
        region: str | None = None,
        relay: str | None = None,
        advertise: str | None = None,
        whole_tensors: bool = False,
        threads: int | None = None,
        streams: int | None = None,
        scratch: StrPath | None = None,
        connect_timeout: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if isinstance(seed, int):
            raise InvalidError("seed is a checkpoint's path here: random seeds come with the jobs")
        self._timeout = timeout
        self._handle = Handle(
            self,
            "follower",
            hub=to_text(hub),
            name=to_text(name),
            seed=to_text(seed),
            fetches_base=bool(fetch_base),
            keep=to_text(keep),
            region=to_text(region),
            relay=to_text(relay),
            advertise=to_text(advertise),
            whole_tensors=bool(whole_tensors),
            capacity=self._capacity,
            shared_weights=self._shares_weights,
            task=to_text(self._task),
            threads=to_unsigned("threads", threads),
            streams=to_unsigned("streams", streams),
            scratch=to_text(scratch),
            timeout_ms=to_milliseconds("connect_timeout", connect_timeout),
        )
        try:
            if fetch_base:
                start_fetching_base(self._handle)
            wait_in_slices(self._require_connected, timeout)
        except BaseException:
            self._handle.close()
            raise

    @property
    def staged(self) -> int | None:
        """The number of the newest version that is verified and ready."""
        return _or_none(self._state().staged)

    @property
    def active(self) -> int | None:
        """The number of the version that the engine holds. None after a failed update."""
        return _or_none(self._state().active)

    def update(self, *, timeout: float | None = None) -> AbstractContextManager[Update]:
        """Waits for a version that has not been applied, or raises WaitTimeoutError.

        Write it into the engine inside the block, during which staging waits. If the block raises,
        the engine counts as holding nothing, and the next update has every tensor whole.
        """
        return self._open_update("begin_update", self._timeout if timeout is None else timeout)

    def close(self) -> None:
        self._handle.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _open_update(self, verb: str, timeout: float | None) -> Iterator[Update]:
        begun = ctypes.POINTER(abi.spw_update)()
        lent: list[Tensor] = []
        applied = False
        with self._handle.borrow() as follower:
            try:
                if timeout is None:
                    self._handle.call(verb, begun)
                else:
                    wait_in_slices(
                        lambda slice_ms: self._handle.call(verb, slice_ms, begun), timeout
                    )
                yield _read_update(begun.contents, lent, self._handle)
                applied = True
            finally:
                # A tensor that outlives the block must not point at freed memory.
                for tensor in lent:
                    tensor.data = tensor.new_empty(0)
                if begun:
                    call("spw_follower_end_update", follower, applied)

    def _state(self) -> abi.spw_follower_state:
        state = sized(abi.spw_follower_state)
        self._handle.call("get_state", state)
        return state

    def _require_connected(self, _milliseconds: int) -> None:
        if not self._state().connected:
            time.sleep(_CONNECT_POLL_SECONDS)
            raise WaitTimeoutError("still trying to reach the hub")


class SharingFollower(Follower):
    """A follower whose updates are SharedUpdates."""

    _shares_weights = True


class ActorFollower(SharingFollower):
    """A follower that also takes jobs, through `handle`."""

    # The engine's own capacity replaces this once the engine has been built.
    _capacity = 1

    def __init__(self, hub: str | None, *, task: str | None = None, **options: Any) -> None:  # noqa: ANN401
        self._task = task
        super().__init__(hub, **options)

    @property
    def handle(self) -> Handle:
        return self._handle

    def preview(self, timeout: float) -> AbstractContextManager[Update]:
        """Shows each new version once, while jobs go on, so that the engine can stage it."""
        return self._open_update("preview_update", timeout)

    def view(self) -> AbstractContextManager[Update]:
        """Shows the newest version whole, or raises WaitTimeoutError while one is being decoded."""
        return self._open_update("view_weights", None)

    @property
    def is_connected(self) -> bool:
        return bool(self._state().connected)

    def reset_engine(self, capacity: int, *, must_drain: bool) -> None:
        """Says that the engine holds no weights, so the next update has every tensor whole."""
        self._handle.call("reset_engine", capacity, must_drain)

    def leave(self) -> None:
        """Waits briefly for the hub to take the finished jobs, and hands the others back."""
        self._handle.call("leave", _LEAVE_MS)


def _or_none(number: int) -> int | None:
    return None if number == abi.NO_VERSION else number


def _read_update(update: abi.spw_update, lent: list[Tensor], handle: Handle) -> Update:
    from sparrowrl._binding.tensors import view_memory

    def lend(address: int | None, shape: tuple[int, ...], dtype: str) -> Tensor:
        lent.append(view_memory(address, shape, dtype))
        return lent[-1]

    tensors, patches, places = {}, {}, {}
    for index, each in enumerate(update.tensors[: update.tensor_count]):
        name, dtype = from_text(each.tensor.name), from_text(each.tensor.dtype)
        shape = tuple(each.tensor.shape[: each.tensor.rank])
        if update.places and each.contents and each.bytes:
            places[each.contents] = update.places[index].fd, update.places[index].offset
        if each.whole or each.bytes == 0:
            tensors[name] = lend(each.whole, shape, dtype)
        else:
            patches[name] = Patch(
                shape=shape,
                indices=lend(each.indices, (each.count,), "I32"),
                values=lend(each.values, (each.count,), dtype),
                whole=lend(each.contents, shape, dtype) if each.contents else None,
            )
    files = {
        from_text(each.name): ctypes.string_at(each.data, each.size)
        for each in update.files[: update.file_count]
    }
    version = read_version(update.version.contents)
    plain = Update(version=version, tensors=tensors, patches=patches, files=files)
    if not update.places:
        return plain
    return SharedUpdate(
        **vars(plain), places=places, require_whole=lambda: handle.call("require_contents")
    )
