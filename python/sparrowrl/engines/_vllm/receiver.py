"""The part that runs in each of vLLM's workers."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from sparrowrl.engines._vllm import PLUGIN, SERVER_BACKEND
from sparrowrl.engines._vllm.memory_file import Address, Table, append_message, map_tensors
from sparrowrl.engines._vllm.patchable import require_in_place_weights
from sparrowrl.engines._vllm.placement import (
    Layout,
    NotPatchableError,
    fingerprint,
    trace_layout,
    write_located,
)
from sparrowrl.engines._vllm.quantized import loadable_again
from sparrowrl.engines._vllm.reloading import reload_model, require_reloadable

_logger = logging.getLogger("vllm.sparrow")


@dataclass
class Order(WeightTransferUpdateInfo):  # type: ignore[misc]
    """With no `base`, `whole` is the entire model. `patches` has two tables of `data` for each
    layout: the indices and the values."""

    digest: str
    base: str | None
    data: Address
    whole: Sequence[tuple[Address, Table]]
    patches: Mapping[str, tuple[Table, Table]]
    replies: Address


class Receiver(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = WeightTransferInitInfo
    update_info_cls = Order
    supports_draft_weight_update = False

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options)
        if self.config.backend == SERVER_BACKEND and PLUGIN not in (envs.VLLM_PLUGINS or ()):
            raise ValueError(f"set VLLM_PLUGINS={PLUGIN}, or the server would never be updated")
        require_reloadable(self.model)
        self._digest: str | None = None
        self._layout: Layout = {}
        self._fingerprint = ""
        self._weights: dict[str, Tensor] = {}
        self._in_use: list[Tensor] = []

    def receive_weights(self, order: Order) -> None:
        # vLLM returns nothing from this call, and its workers fall out of step if one raises. So
        # the outcome is appended to the order's `replies` file.
        held, self._digest = self._digest, None
        try:
            tensors: dict[str, Tensor] = {}
            for address, table in order.whole:
                tensors |= map_tensors(address, table)
            if order.base is None:
                reply = self._reload(tensors)
            elif order.base == held:
                reply = self._patch(order, tensors)
            else:
                raise ValueError("this worker does not hold the weights that the patch is for")
            self._digest = order.digest
        except Exception as error:
            _logger.exception("The update failed")
            reply = {"error": f"{type(error).__name__}: {error}"}
        append_message(order.replies, reply)

    def _reload(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        self._in_use = reload_model(self.model, self.model_config, self.device, tensors)
        self._weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        try:
            require_in_place_weights(self.model)
            with loadable_again(self.model):
                self._layout = trace_layout(self.model.load_weights, tensors, self._weights)
        except NotPatchableError as error:
            return {"obstacle": str(error)}
        except Exception as error:
            return {"obstacle": f"the loader fails on loaded weights ({error!r})"}
        self._fingerprint = fingerprint(self._layout)
        return {"layout": self._layout}

    def _patch(self, order: Order, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        for name, tensor in tensors.items():
            for placement in self._layout.get(name, ()):
                placement.copy(tensor, self._weights[placement.weight])
        indices, values = (map_tensors(order.data, t) for t in order.patches[self._fingerprint])
        for name in indices:
            write_located(self._weights[name], indices[name], values[name])
        return {}

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """There is nothing to connect to."""

    def start_weight_update(self) -> None:
        """An update is one order, which is carried out whole."""

    def finish_weight_update(self) -> None:
        """An update is one order, which is carried out whole."""

    def shutdown(self) -> None:
        """Nothing is kept open."""
