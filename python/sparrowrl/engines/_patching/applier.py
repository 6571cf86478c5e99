"""Carries out a Stager's orders in one of an engine's workers."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparrowrl.engines._patching.memory_file import append_message, map_all, map_tensors
from sparrowrl.engines._patching.placement import (
    Layout,
    NotPatchableError,
    fingerprint,
    write_located,
)


class Obstacle(NamedTuple):
    """Why a model that has loaded cannot be patched."""

    reason: str


class Applier:
    """`reload` loads a whole model in the engine's own way, and says where its tensors went."""

    def __init__(
        self,
        model: nn.Module,
        reload: Callable[[Mapping[str, Tensor]], Layout | Obstacle],
        log: logging.Logger,
    ) -> None:
        self._model, self._load, self._log = model, reload, log
        self._digest: str | None = None
        self._layout: Layout = {}
        self._fingerprint = ""

    def carry_out(self, order: Mapping[str, Any]) -> None:
        """With no "base", "whole" is the entire model. "patches" has two tables of "data" for each
        layout: the indices and the values.

        Engines return nothing from their hooks, and their workers fall out of step if one raises.
        So the outcome is appended to the order's "replies" file.
        """
        held, self._digest = self._digest, None
        try:
            tensors = map_all(order["whole"])
            if order["base"] is None:
                reply = self._reload(tensors)
            elif order["base"] == held:
                reply = self._patch(order, tensors)
            else:
                raise ValueError("this worker does not hold the weights that the patch is for")
            self._digest = order["digest"]
        except Exception as error:
            self._log.exception("The update failed")
            reply = {"error": f"{type(error).__name__}: {error}"}
        append_message(order["replies"], reply)

    def _reload(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        found = self._load(tensors)
        if isinstance(found, Obstacle):
            return {"obstacle": found.reason}
        self._layout, self._fingerprint = found, fingerprint(found)
        return {"layout": found}

    def _patch(self, order: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        weights = weights_of(self._model)
        for name, tensor in tensors.items():
            for placement in self._layout.get(name, ()):
                placement.copy(tensor, weights[placement.weight])
        tables = order["patches"][self._fingerprint]
        indices, values = (map_tensors(order["data"], table) for table in tables)
        for name in indices:
            write_located(weights[name], indices[name], values[name])
        return {}


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def layout_or_obstacle(trace: Callable[[], Layout]) -> Layout | Obstacle:
    try:
        return trace()
    except NotPatchableError as error:
        return Obstacle(str(error))
    except Exception as error:
        return Obstacle(f"the loader fails on loaded weights ({error!r})")
