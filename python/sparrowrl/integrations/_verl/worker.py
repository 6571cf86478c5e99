"""verl's training worker, which also publishes. Rank 0 serves the gateway."""

from collections.abc import Mapping
from typing import Any

import ray
import torch
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.device import get_torch_device
from verl.workers.engine_workers import ActorRolloutRefWorker

from sparrowrl._trainer.single_jobs import MOST_OPEN_JOBS
from sparrowrl._trainer.trainer import Trainer
from sparrowrl.integrations._verl.weights import base_of, files_for, weights_of

_on_all_ranks = register(dispatch_mode=Dispatch.ONE_TO_ALL)


class PublishingWorker(ActorRolloutRefWorker):  # type: ignore[misc]
    @_on_all_ranks  # type: ignore[untyped-decorator]
    def open_run(
        self, hub: str | None, options: Mapping[str, Any], step: int, is_one_node: bool
    ) -> tuple[str, str] | None:
        """Returns the gateway's URL and key on rank 0."""
        engine, dtype = self.actor.engine, getattr(torch, self.config.rollout.dtype)
        weights = self._weights()
        self._run = Trainer(
            hub,
            weights,
            files=files_for(engine, weights, dtype),
            # Megatron's weights are in their served types already, some of them in fp32.
            dtype=None if self.config.actor.strategy == "megatron" else dtype,
            step=step,
            max_open_jobs=MOST_OPEN_JOBS,
            process_group=torch.distributed.group.WORLD,
            **{"base": not options.get("quantize") and base_of(engine, step), **options},
        )
        self._offload()
        if self.rank > 0:
            return None
        # verl's agent loops run on every node.
        host = "127.0.0.1" if is_one_node else ray.util.get_node_ip_address()
        self._gateway = self._run.gateway(
            listen=f"[{host}]:0" if ":" in host else f"{host}:0", max_open_requests=MOST_OPEN_JOBS
        )
        return self._gateway.url, self._gateway.api_key

    @_on_all_ranks  # type: ignore[untyped-decorator]
    def publish(self, step: int) -> None:
        self._run.publish(self._weights(), step=step)
        self._offload()

    @_on_all_ranks  # type: ignore[untyped-decorator]
    def await_hub(self) -> None:
        """Ray kills the workers at the end, which would abandon the last version."""
        self._run.wait()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)  # type: ignore[untyped-decorator]
    async def update_weights(self, global_steps: int | None = None, mode: str = "auto") -> None:
        """verl calls this to wake engines that slept for a reward model. There are none."""

    def _weights(self) -> Any:  # noqa: ANN401
        # verl offloads parameters without waiting for the copies to end.
        get_torch_device().synchronize()
        return weights_of(self.actor.engine, getattr(torch, self.config.rollout.dtype))

    def _offload(self) -> None:
        """An export may have brought the parameters back to the GPU."""
        if self.actor.engine.is_param_offload_enabled:
            self.actor.engine.to("cpu", model=True, optimizer=False, grad=False)
