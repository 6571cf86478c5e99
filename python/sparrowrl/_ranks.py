"""The processes of a distributed trainer, and the few bytes that they trade."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from sparrowrl._errors import UnreachableError

if TYPE_CHECKING:
    import torch

_LONGEST_TIMEOUT = 30 * 86400.0


class Ranks:
    """Every rank makes each call, in the same order. With no group, there is one rank."""

    def __init__(self, group: torch.distributed.ProcessGroup | None, timeout: float) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        if self.size == 1:
            return
        from torch import distributed

        # A group of our own needs no GPU, and has our timeout rather than the training loop's.
        self._members = distributed.get_process_group_ranks(group)
        self._group = distributed.new_group(
            self._members,
            backend="gloo",
            timeout=timedelta(seconds=min(timeout, _LONGEST_TIMEOUT)),
            use_local_synchronization=self.size < distributed.get_world_size(),
        )

    def broadcast(self, data: bytes) -> bytes:
        """Returns rank 0's data."""
        if self.size == 1:
            return data
        import torch

        size = torch.tensor([len(data)], device="cpu")
        with _reporting_lost_ranks():
            torch.distributed.broadcast(size, self._members[0], self._group)
            received = bytearray(data if self.rank == 0 else int(size))
            if received:
                torch.distributed.broadcast(_view(received), self._members[0], self._group)
        return bytes(received)

    def all_gather(self, data: bytes) -> list[bytes]:
        """Returns each rank's data, in the ranks' order."""
        if self.size == 1:
            return [data]
        import torch

        sizes = [torch.tensor([len(data)], device="cpu") for _ in range(self.size)]
        with _reporting_lost_ranks():
            torch.distributed.all_gather(sizes, sizes[0].clone(), self._group)
            room = max(1, *map(int, sizes))
            received = [bytearray(room) for _ in sizes]
            own = _view(bytearray(data.ljust(room)))
            torch.distributed.all_gather(list(map(_view, received)), own, self._group)
        return [bytes(each[: int(size)]) for each, size in zip(received, sizes, strict=True)]


def _view(data: bytearray) -> torch.Tensor:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8)


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UnreachableError(f"another rank of the trainer is gone: {first_line}") from error
