"""The part that runs in each of vLLM's workers."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from vllm import envs
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from sparrowrl.engines._patching.applier import Applier, Obstacle, layout_or_obstacle, weights_of
from sparrowrl.engines._patching.memory_file import Address, Table
from sparrowrl.engines._patching.placement import Layout, trace_layout
from sparrowrl.engines._vllm import PLUGIN, SERVER_BACKEND
from sparrowrl.engines._vllm.patchable import require_in_place_weights
from sparrowrl.engines._vllm.quantized import loadable_again
from sparrowrl.engines._vllm.reloading import reload_model, require_reloadable

_logger = logging.getLogger("vllm.sparrow")


@dataclass
class Order(WeightTransferUpdateInfo):  # type: ignore[misc]
    """What Applier.carry_out() takes, in the form that vLLM asks for."""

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
        self._applier = Applier(self.model, self._reload, _logger)
        self._in_use: list[Tensor] = []

    def receive_weights(self, order: Order) -> None:
        self._applier.carry_out(vars(order))

    def _reload(self, tensors: Mapping[str, Tensor]) -> Layout | Obstacle:
        self._in_use = reload_model(self.model, self.model_config, self.device, tensors)

        def trace() -> Layout:
            require_in_place_weights(self.model)
            weights = weights_of(self.model)
            with loadable_again(self.model):
                return trace_layout(self.model.load_weights, tensors, weights)

        return layout_or_obstacle(trace)

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """There is nothing to connect to."""

    def start_weight_update(self) -> None:
        """An update is one order, which is carried out whole."""

    def finish_weight_update(self) -> None:
        """An update is one order, which is carried out whole."""

    def shutdown(self) -> None:
        """Nothing is kept open."""
