"""Finds where a checkpoint's tensors go in a transformers model that serves them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from sparrowrl._weights.names import Region, saved_regions, saved_state
from sparrowrl._weights.shards import whole_box


class Slot(NamedTuple):
    """`weight` is the model's own parameter or buffer, which several slots may share."""

    weight: Tensor
    region: Region

    def view(self) -> Tensor:
        """Writes to it reach the model. It need not be contiguous."""
        return self.region.view(self.weight.detach())


class Slots:
    """Knows a tensor by its saved name, by its name in memory, and by any name tied to that."""

    def __init__(self, model: Any) -> None:  # noqa: ANN401
        state = saved_state(model)
        self._saved = {
            region.name: Slot(state[source], region)
            for source, regions in saved_regions(model, state).items()
            for region in regions
        }
        self._in_memory = {
            name: Slot(weight, Region.whole(name, weight))
            for name, weight in model.state_dict(keep_vars=True).items()
        }
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def find(self, name: str) -> Slot | None:
        # A model is saved with the prefixes and old spellings of the checkpoint that it came from.
        renamings = iter(self._renamings)
        while not (slot := self._saved.get(name) or self._in_memory.get(name)):
            if (renaming := next(renamings, None)) is None:
                return None
            name = renaming.rename_source_key(name)[0]
        return slot

    def missing(self, written: Iterable[str]) -> list[str]:
        """The saved names of the tensors that the written ones leave unfilled."""
        filled = {(slot.weight, slot.region.box) for slot in map(self.find, written) if slot}
        return [
            name
            for name, (weight, region) in self._saved.items()
            if (weight, region.box) not in filled and (weight, whole_box(weight)) not in filled
        ]
