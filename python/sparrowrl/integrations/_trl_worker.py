"""The two protocols through which TRL's AsyncGRPOTrainer sends weights and gets rollouts."""

import inspect
import queue
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from sparrowrl._errors import InvalidError
from sparrowrl._side_files import side_files
from sparrowrl._trainer.base_model import base_of
from sparrowrl._trainer.trainer import Trainer
from sparrowrl._weights import serving_dtypes
from sparrowrl._weights.names import saved_regions, saved_state
from sparrowrl._weights.wrappers import strip_wrappers
from sparrowrl.integrations._trl_names import AsyncRolloutWorker
from sparrowrl.integrations._trl_supply import Supply


# TRL saves and restores the position among the prompts only for its own kind of worker.
class RemoteActors(AsyncRolloutWorker):  # type: ignore[misc]
    """Both the `rollout_worker` and the `weight_transfer` of `owner`, which is not yet built."""

    def __init__(
        self,
        owner: Any,  # noqa: ANN401
        hub: str | None,
        size: int,
        reward_funcs: Callable[..., Any] | Sequence[Callable[..., Any]],
        options: Mapping[str, Any],
    ) -> None:
        inspect.signature(Trainer).bind(hub, None, **options)
        self._owner, self._hub, self._options = owner, hub, dict(options)
        self._dtype = self._options.pop("dtype", None) or torch.bfloat16
        functions = [reward_funcs] if callable(reward_funcs) else list(reward_funcs)
        self._run: Trainer | None = None
        self._trl_version = 0
        # What TRL itself reads and writes.
        self.metrics_queue: queue.Queue[dict[str, object]] = queue.Queue()
        self.rollout_buffer = Supply(owner, size, functions, self.metrics_queue.put)
        self.token_allowance = types.SimpleNamespace(value=0)
        self._loop_kwargs = {"dataset_start_index": 0}

    def init_weight_transfer(self) -> None:
        """Connecting waits for the first weights."""
        self._skeleton = _skeleton(self._owner.model)
        state = saved_state(self._skeleton)
        dtypes = serving_dtypes(self._skeleton, self._dtype)
        self._regions = saved_regions(self._skeleton, state)
        self._dtypes = {name: dtypes[tensor] for name, tensor in state.items()}

    def pause(self) -> None:
        """Does nothing: each actor pauses by itself, once it has staged a version."""

    def resume(self) -> None:
        """Nothing was paused."""

    def wait_for_hub(self) -> None:
        """Waits until the hub holds the last version, if this process has sent one."""
        if self._run is not None:
            self._run.wait()

    def send_weights(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
        weights = self._as_saved(iterator)
        if self._run is not None:
            self._run.publish(weights)
            return
        files = side_files(self._skeleton, self._owner.processing_class, dtype=self._dtype)
        base = (self._owner.state.global_step == 0 and base_of(self._owner.model)) or False
        options = {"seed": self._owner.args.seed, "files": files, "base": base} | self._options
        self._run = Trainer(self._hub, weights, **options)

    def destroy(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def update_model_version(self, model_version: int) -> None:
        self._trl_version = model_version

    def start(self) -> None:
        if self._run is None:
            raise InvalidError("TRL asked for rollouts before it had sent any weights")
        first_row = self._loop_kwargs["dataset_start_index"]
        self.rollout_buffer.begin(self._run, first_row=first_row, trl_version=self._trl_version)

    def stop(self) -> None:
        self.rollout_buffer.end()

    def check_health(self, stale_after_s: float) -> None:
        """A failure is raised where TRL asks for a sample."""

    def _as_saved(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """TRL yields the masters as they lie in memory: uncast, and with experts fused."""
        for name, tensor in tensors:
            if name not in self._regions:
                raise InvalidError(f"TRL sent {name}, which is not among its model's tensors")
            for region in self._regions[name]:
                yield region.name, region.view(tensor).to(self._dtypes[name])


def _skeleton(model: torch.nn.Module) -> torch.nn.Module:
    """The model without contents, adapters or TRL's changes to it."""
    bare: Any = strip_wrappers(model).model
    config = type(bare.config).from_dict(bare.config.to_dict())
    with torch.device("meta"):
        skeleton: torch.nn.Module = type(bare)(config)
    skeleton.generation_config = bare.generation_config
    return skeleton
