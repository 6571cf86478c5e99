"""The processes of a distributed trainer, and the small messages that they exchange."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from sparrowrl._errors import BY_STATUS, InvalidError, SparrowError, UnreachableError

if TYPE_CHECKING:
    import torch

_LONGEST_TIMEOUT = 30 * 86400.0
# Extra time, so that a rank whose own wait has run out can still tell the others why.
_TIMEOUT_MARGIN = 30.0


class Ranks:
    """Every rank makes each call, in the same order. With no group, there is one rank."""

    def __init__(self, group: torch.distributed.ProcessGroup | None, timeout: float) -> None:
        self.rank, self.size = 0, 1
        # The global rank of this group's rank 0, or None if there is only one rank.
        self.leader: int | None = None
        self._group: torch.distributed.ProcessGroup | None = None
        if group is None:
            return
        from torch import distributed

        if not isinstance(group, distributed.ProcessGroup):
            raise InvalidError(f"process_group must be a group that has this rank, not {group!r}")
        self.rank, self.size = group.rank(), group.size()
        if self.size == 1:
            return
        members = distributed.get_process_group_ranks(group)
        self.leader = members[0]
        # A group of our own needs no GPU, and has our timeout rather than the training loop's.
        with _reporting_lost_ranks():
            self._group = distributed.new_group(
                members,
                backend="gloo",
                timeout=timedelta(seconds=min(_LONGEST_TIMEOUT, timeout) + _TIMEOUT_MARGIN),
                use_local_synchronization=self.size < distributed.get_world_size(),
            )

    def close(self) -> None:
        """Does not wait for the other ranks."""
        group, self._group = self._group, None
        if group is not None:
            from torch import distributed

            # It is gone already if the caller has destroyed the world.
            with suppress(ValueError):
                distributed.destroy_process_group(group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all to leave the block. If it failed on any rank, it raises on every one."""
        try:
            yield
        except Exception as error:
            with suppress(SparrowError):
                self.all_gather(json.dumps(failure_to_json(error)).encode())
            raise
        for rank, told in enumerate(self.all_gather(b"")):
            if told:
                raise failure_from_json(json.loads(told), rank)

    def broadcast(self, data: bytes) -> bytes:
        """Returns rank 0's data."""
        if self.size == 1:
            return data
        import torch

        group, size = self._open_group(), torch.tensor([len(data)], device="cpu")
        with _reporting_lost_ranks():
            torch.distributed.broadcast(size, self.leader, group)
            received = bytearray(data if self.rank == 0 else int(size))
            if received:
                torch.distributed.broadcast(_view(received), self.leader, group)
        return bytes(received)

    def all_gather(self, data: bytes) -> list[bytes]:
        """Returns each rank's data, in the ranks' order."""
        if self.size == 1:
            return [data]
        import torch

        group = self._open_group()
        sizes = [torch.tensor([len(data)], device="cpu") for _ in range(self.size)]
        with _reporting_lost_ranks():
            torch.distributed.all_gather(sizes, sizes[0].clone(), group)
            room = max(1, *map(int, sizes))
            received = [bytearray(room) for _ in sizes]
            own = _view(bytearray(data.ljust(room)))
            torch.distributed.all_gather(list(map(_view, received)), own, group)
        return [bytes(each[: int(size)]) for each, size in zip(received, sizes, strict=True)]

    def _open_group(self) -> torch.distributed.ProcessGroup:
        if self._group is None:
            raise InvalidError("the publisher is closed")
        return self._group


def group_of(weights: object) -> torch.distributed.ProcessGroup | None:
    """The group that shares these weights, or None. An iterator cannot be inspected."""
    import torch

    from sparrowrl._weights.shards import is_distributed
    from sparrowrl._weights.wrappers import is_fully_sharded

    modules = list(weights.modules()) if isinstance(weights, torch.nn.Module) else []
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if modules:
        pairs = list(modules[0].named_parameters())
    if any(map(is_fully_sharded, modules)) or (
        isinstance(pairs, Collection)
        and any(isinstance(pair, tuple) and any(map(is_distributed, pair)) for pair in pairs)
    ):
        return torch.distributed.group.WORLD
    replicated = torch.nn.parallel.DistributedDataParallel
    return next((each.process_group for each in modules if isinstance(each, replicated)), None)


def failure_to_json(error: Exception) -> dict[str, str]:
    return {"error": type(error).__name__, "message": str(error)}


def failure_from_json(told: Mapping[str, str], rank: int) -> SparrowError:
    kinds = {kind.__name__: kind for kind in BY_STATUS.values()}
    name = "" if told["error"] in kinds else f"{told['error']}: "
    return kinds.get(told["error"], SparrowError)(f"on rank {rank}: {name}{told['message']}")


def _view(data: bytearray) -> torch.Tensor:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8)


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UnreachableError(
            f"another rank of the trainer is gone or stuck: {first_line}"
        ) from error
