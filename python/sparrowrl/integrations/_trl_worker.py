"""The two protocols through which TRL's AsyncGRPOTrainer sends weights and gets rollouts."""

import asyncio
import inspect
import itertools
import queue
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from sparrowrl._errors import InvalidError, SparrowError
from sparrowrl._side_files import side_files
from sparrowrl._trainer.base_model import base_of
from sparrowrl._trainer.trainer import Trainer
from sparrowrl._weights import serving_dtypes
from sparrowrl._weights.names import saved_regions, saved_state
from sparrowrl._weights.wrappers import strip_wrappers
from sparrowrl.integrations._trl_names import AsyncRolloutWorker
from sparrowrl.integrations._trl_samples import samples_of

_MOST_USELESS_GROUPS_IN_A_ROW = 4096
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 30.0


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
        self._owner, self._hub, self._size, self._options = owner, hub, size, dict(options)
        self._dtype = self._options.pop("dtype", None) or torch.bfloat16
        self._reward_funcs = [reward_funcs] if callable(reward_funcs) else list(reward_funcs)
        self._run: Trainer | None = None
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._failure: BaseException | None = None
        self._trl_version = 0
        # What TRL itself reads and writes.
        self.rollout_buffer: queue.Queue[object] = queue.Queue()
        self.metrics_queue: queue.Queue[dict[str, object]] = queue.Queue()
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
        try:
            if run is not None:
                run.close()
        finally:
            if self._thread is not None:
                self._thread.join(_JOIN_SECONDS)

    def update_model_version(self, model_version: int) -> None:
        self._trl_version = model_version

    def start(self) -> None:
        if self._run is None:
            raise InvalidError("TRL asked for rollouts before it had sent any weights")
        self._stopping.clear()
        arguments = self._run, self._trl_version
        self._thread = threading.Thread(target=self._produce, args=arguments, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def check_health(self, stale_after_s: float) -> None:
        """Waiting for actors is no failure, until the Trainer's `timeout`."""
        if self._failure is not None:
            raise self._failure

    def _as_saved(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """TRL yields the masters as they lie in memory: uncast, and with experts fused."""
        for name, tensor in tensors:
            if name not in self._regions:
                raise InvalidError(f"TRL sent {name}, which is not among its model's tensors")
            for region in self._regions[name]:
                yield region.name, region.view(tensor).to(self._dtypes[name])

    def _produce(self, run: Trainer, trl_version: int) -> None:
        try:
            # Wait here rather than in start(), during which TRL's other processes are blocked.
            first = run.wait()
            assert first is not None
            # Use one loop for all calls, since an async reward's client is bound to its first.
            with closing(asyncio.new_event_loop()) as loop:
                self._fill_buffer(run, trl_version - _position(run, first.number), loop)
        # TRL would wait for good if sys.exit() in a reward ended this thread alone.
        except BaseException as error:
            if not self._stopping.is_set():
                self._failure = error

    def _fill_buffer(
        self, run: Trainer, version_offset: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        rows: dict[int, Mapping[str, Any]] = {}
        args, useless = self._owner.args, 0
        for batch in run.batches(
            self._prompts(rows),
            size=self._size,
            group=args.num_generations,
            max_lag=max(args.max_staleness - 1, 0),  # one more step may pass in the buffer
            max_new_tokens=args.max_completion_length,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k,
        ):
            # A bare number tells TRL that the prompt is consumed, with nothing to train on.
            for dropped in batch.dropped:
                del rows[dropped.index]
                self.rollout_buffer.put(dropped.index)
                useless += 1
            for group in batch:
                row = rows.pop(group.index)
                version = _position(run, group.version) + version_offset
                samples, metrics = samples_of(group, row, self._reward_funcs, version, loop)
                self.metrics_queue.put(metrics)
                for sample in samples or [group.index]:
                    self.rollout_buffer.put(sample)
                useless = 0 if samples else useless + 1
            if useless >= _MOST_USELESS_GROUPS_IN_A_ROW:
                raise SparrowError(f"{useless} groups in a row were dropped or had equal rewards")
            # Samples go stale in the buffer, so ask for more only when it runs low.
            while self.rollout_buffer.qsize() > self._size * args.num_generations // 2:
                if self._stopping.wait(_POLL_SECONDS):
                    return

    def _prompts(self, rows: dict[int, Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        template_options = self._owner.args.chat_template_kwargs
        endless = _over_and_over(self._owner.train_dataset)
        start = self._loop_kwargs["dataset_start_index"]
        for index, row in enumerate(itertools.islice(endless, start, None)):
            rows[index] = row
            if template_options and not isinstance(row["prompt"], str):
                tokens = self._owner.processing_class.apply_chat_template(
                    row["prompt"], add_generation_prompt=True, return_dict=False, **template_options
                )
                row = {**row, "prompt": tokens}
            yield row


def _position(run: Trainer, version: int) -> int:
    """TRL measures staleness by differences, so the numbers that a hub skipped must not count."""
    return run._numbering.position(version)  # noqa: SLF001


def _over_and_over(dataset: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    while True:
        rows = iter(dataset)
        if (first := next(rows, None)) is None:
            raise InvalidError("train_dataset is empty, or can be read only once")
        yield first
        yield from rows


def _skeleton(model: torch.nn.Module) -> torch.nn.Module:
    """The model without contents, adapters or TRL's changes to it."""
    bare: Any = strip_wrappers(model).model
    config = type(bare.config).from_dict(bare.config.to_dict())
    with torch.device("meta"):
        skeleton: torch.nn.Module = type(bare)(config)
    skeleton.generation_config = bare.generation_config
    return skeleton
