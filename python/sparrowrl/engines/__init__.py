"""What an actor needs from whatever generates its text. Importing this needs no PyTorch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from sparrowrl.rollouts import Job, Rollout

if TYPE_CHECKING:
    from torch import Tensor


class Engine(Protocol):
    """A model whose weights are written from outside. Calls come one at a time.

    The tensors passed in are borrowed: an engine copies what it needs before it returns.
    """

    def write_tensor(self, name: str, tensor: Tensor) -> None:
        """Replaces a whole tensor, given in its serving dtype."""

    def write_patch(self, name: str, flat_indices: Tensor, new_values: Tensor) -> None:
        """Replaces elements of a tensor written before. Indices are int64, in row-major order."""

    def read_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Copies out the weights in use, under the names and dtypes that they were written with."""

    def generate(self, jobs: Sequence[Job]) -> list[list[Rollout]]:
        """Returns each job's group of rollouts, in the order of the jobs."""
