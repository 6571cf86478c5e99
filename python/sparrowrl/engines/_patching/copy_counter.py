"""Shows which weights a loader has left unwritten."""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class CopyCounter(TorchDispatchMode):
    """Counts the elements that are copied into each storage."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.elements: Counter[int] = Counter()

    def __torch_dispatch__(
        self,
        func: Any,  # noqa: ANN401
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is torch.ops.aten.copy_.default:
            self.elements[args[0].untyped_storage().data_ptr()] += args[0].numel()
        return func(*args, **(kwargs or {}))
