"""Takes all of a vLLM engine's workers from one version to the next."""

import asyncio
import threading
import time
from collections.abc import Coroutine, Mapping
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import Tensor
from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.engine.protocol import EngineClient

from sparrowrl._actor.follower import SharedUpdate, Update
from sparrowrl._binding.library import logger
from sparrowrl._errors import SparrowError
from sparrowrl.engines._vllm.memory_file import (
    Address,
    Entry,
    MemoryFile,
    Table,
    address_of,
    entry_of,
)
from sparrowrl.engines._vllm.placement import (
    Layout,
    Placement,
    fingerprint,
    locate_patches,
    same_bits,
)

_Result = TypeVar("_Result")
_TIMEOUT_SECONDS = 1800
_POLL_SECONDS = 0.5


class NeedsWholeTensorsError(SparrowError):
    """The update has only patches, and whole tensors are needed. The engine is untouched."""


@dataclass(frozen=True)
class _Staged:
    number: int
    digest: str
    base: str | None
    file: MemoryFile
    whole: Mapping[Address, Table]
    patches: Mapping[str, tuple[Table, Table]]
    # The workers will read the whole model from the follower's own memory.
    borrows_model: bool


class Updater:
    """Call it from one thread, which is not that of `loop`."""

    def __init__(self, client: EngineClient, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop = client, loop
        self._staged: _Staged | None = None
        # What the workers hold, and what they reported at the last reload.
        self._digest: str | None = None
        self._kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._layouts: dict[str, Layout] = {}
        self._obstacle: str | None = None

    def stage(self, update: Update) -> None:
        """Readies all that the workers will need, without disturbing them."""
        self.discard()
        tensors = {name: patch.whole for name, patch in update.patches.items()}
        tensors |= update.tensors
        patches = {n: (p.indices, p.values) for n, p in update.patches.items() if len(p.indices)}
        for head in self._tied_heads(tensors):
            del tensors[head]
            patches.pop(head, None)
        replaced = {name: each for name, each in update.tensors.items() if name in tensors}

        file = MemoryFile()
        try:
            if self._can_patch(set(tensors), replaced, set(patches)):
                base, whole = self._digest, _place_tensors(file, update, replaced)
                located = {
                    key: _write_patches(file, layout, patches)
                    for key, layout in self._layouts.items()
                }
            else:
                base, located = None, {}
                whole = _place_tensors(file, update, {n: _whole(t) for n, t in tensors.items()})
        except BaseException:
            file.close()
            raise
        borrows_model = False
        if base is None and isinstance(update, SharedUpdate):
            borrows_model = True
            update.require_whole()
        number, digest = update.version.number, update.version.digest
        self._staged = _Staged(number, digest, base, file, whole, located, borrows_model)

    def activate(self, update: Update, requests: Literal["keep", "wait"]) -> None:
        """Running requests go on under the new weights, or are waited for.

        If this raises, the engine stays paused until an update has reloaded it.
        """
        if self._staged is None:
            raise SparrowError("no update is staged")
        if self._staged.borrows_model and (
            update.version.digest != self._staged.digest
            or any(patch.whole is None for patch in update.patches.values())
        ):
            raise NeedsWholeTensorsError("the follower no longer holds the staged version whole")
        self._digest = None
        try:
            self.call(self._activate(self._staged, requests))
            self._digest = self._staged.digest
        finally:
            self.discard()

    def discard(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None:
            # Freeing gigabytes takes a while, and the caller may be holding jobs back.
            threading.Thread(target=staged.file.close).start()

    def call(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            for _ in range(int(_TIMEOUT_SECONDS / _POLL_SECONDS)):
                if wait([future], _POLL_SECONDS).done:
                    return future.result()
                if self._client.errored or not self._loop.is_running():
                    raise SparrowError("vLLM has stopped")
            raise SparrowError(f"vLLM has not answered in {_TIMEOUT_SECONDS} s")
        finally:
            future.cancel()

    async def _activate(self, staged: _Staged, requests: Literal["keep", "wait"]) -> None:
        client = self._client
        with closing(MemoryFile()) as replies:
            order = {
                "digest": staged.digest,
                "base": staged.base,
                "data": staged.file.address,
                "whole": list(staged.whole.items()),
                "patches": staged.patches,
                "replies": replies.address,
            }
            # This empties the prefix cache, and makes the running requests compute theirs again.
            await client.pause_generation(mode=requests, clear_cache=True)
            paused = time.monotonic()
            await client.start_weight_update()
            await client.update_weights(WeightTransferUpdateRequest(order))
            await client.finish_weight_update()
            outcomes = replies.read_messages()
        for outcome in outcomes:
            if "error" in outcome:
                raise SparrowError(f"vLLM could not load the weights: {outcome['error']}")
        workers = client.vllm_config.parallel_config.world_size_across_dp
        if len(outcomes) != workers:
            raise SparrowError(f"{len(outcomes)} of vLLM's {workers} workers took the update")
        if staged.base is None:
            self._learn(staged.whole, outcomes)
        await client.update_weight_version(str(staged.number))
        await client.resume_generation()
        logger.info(
            "vLLM %s version %d in %.0f ms",
            "reloaded for" if staged.base is None else "was patched to",
            staged.number,
            1000 * (time.monotonic() - paused),
        )

    def _learn(self, whole: Mapping[Address, Table], outcomes: list[Any]) -> None:
        self._kinds = {
            name: (f"torch.{dtype}", shape)
            for table in whole.values()
            for name, (dtype, shape, _) in table.items()
        }
        obstacle = next((each["obstacle"] for each in outcomes if "obstacle" in each), None)
        if obstacle and not self._obstacle:
            logger.warning("vLLM will reload the whole model at each version: %s", obstacle)
        self._obstacle = obstacle
        # Data-parallel replicas share their layouts, and so their patches.
        self._layouts = {
            fingerprint(layout): {
                name: [Placement(*each) for each in blocks] for name, blocks in layout.items()
            }
            for layout in (each["layout"] for each in outcomes if not obstacle)
        }

    def _can_patch(
        self, names: set[str], replaced: Mapping[str, Tensor], patched: set[str]
    ) -> bool:
        if self._digest is None or self._obstacle or names != self._kinds.keys():
            return False
        if any((str(t.dtype), t.shape) != self._kinds[name] for name, t in replaced.items()):
            return False
        # A tensor that no worker was seen to copy may have been used in some other way.
        layouts = self._layouts.values()
        changed = patched | {name for name, tensor in replaced.items() if tensor.numel()}
        return all(any(name in layout for layout in layouts) for name in changed)

    def _tied_heads(self, tensors: Mapping[str, Tensor | None]) -> list[str]:
        """A tied head may be published too. vLLM would ignore it, so it has to be a true copy."""
        config = self._client.model_config
        tied = getattr(config.hf_text_config, "tie_word_embeddings", False)
        if not (tied or config.word_embeddings_untied_by_checkpoint):
            return []
        heads = [name for name in tensors if f".{name}".endswith(".lm_head.weight")]
        for head in heads:
            others = (each for name, each in tensors.items() if name != head)
            if not any(same_bits(_whole(tensors[head]), _whole(each)) for each in others):
                raise SparrowError(f"the config ties {head} to the embedding, but they differ")
        return heads


def _whole(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise NeedsWholeTensorsError("this update needs every tensor whole")
    return tensor


def _place_tensors(
    file: MemoryFile, update: Update, tensors: Mapping[str, Tensor]
) -> dict[Address, Table]:
    """Returns where workers can map each tensor. Any not in shared memory is copied to `file`."""
    places = update.places if isinstance(update, SharedUpdate) else {}
    shared: dict[int, dict[str, Entry]] = {}
    private = []
    for name, tensor in tensors.items():
        if tensor.is_contiguous() and tensor.data_ptr() in places:
            descriptor, offset = places[tensor.data_ptr()]
            shared.setdefault(descriptor, {})[name] = entry_of(tensor, offset)
        else:
            private.append((name, tensor))
    tables: dict[Address, Table] = {address_of(each): table for each, table in shared.items()}
    return tables | {file.address: file.write_tensors(private)}


def _write_patches(
    file: MemoryFile, layout: Layout, patches: Mapping[str, tuple[Tensor, Tensor]]
) -> tuple[Table, Table]:
    index_table: dict[str, Any] = {}
    value_table: dict[str, Any] = {}
    for weight, indices, values in locate_patches(layout, patches):
        index_table |= file.write_tensors([(weight, indices)])
        value_table |= file.write_tensors([(weight, values)])
    return index_table, value_table
