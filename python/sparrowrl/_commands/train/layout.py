"""How a checkpoint's masters become the model's saved tensors, with no model at hand."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparrowrl._weights import serving_dtypes
from sparrowrl._weights.names import Region, saved_regions, saved_state


class Layout(NamedTuple):
    # As JSON data: for each master, its serving dtype and the saved tensors that it is cut into.
    masters: dict[str, Any]
    # All other saved tensors, as they are served.
    untrained: dict[str, Tensor]

    @staticmethod
    def of(model: nn.Module) -> Layout:
        """The model has no wrappers, and is not yet sharded."""
        state, dtypes = saved_state(model), serving_dtypes(model)
        trained: dict[Tensor, str] = {p: n for n, p in model.named_parameters() if p.requires_grad}
        layout = Layout({}, {})
        for name, regions in saved_regions(model, state).items():
            tensor, dtype = state[name], dtypes[state[name]]
            if tensor in trained:
                parts = [[*r[:2], [[s.start, s.stop] for s in r.box], r.order] for r in regions]
                layout.masters[trained[tensor]] = [str(dtype).removeprefix("torch."), parts]
            else:
                for each in regions:
                    layout.untrained[each.name] = each.view(tensor.detach()).to(dtype).contiguous()
        return layout


def saved_tensors(master: Tensor, entry: Any) -> Iterator[tuple[str, Tensor]]:  # noqa: ANN401
    """`entry` is the master's in Layout.masters."""
    dtype, parts = entry
    served = master.to(getattr(torch, dtype))
    for name, shape, box, order in parts:
        region = Region(name, tuple(shape), tuple(range(*each) for each in box), tuple(order))
        yield name, region.view(served).clone(memory_format=torch.contiguous_format)
