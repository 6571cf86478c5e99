"""Takes all of a vLLM engine's workers from one version to the next."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, Literal, TypeVar

from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.engine.protocol import EngineClient

from sparrowrl._actor.follower import Update
from sparrowrl._errors import SparrowError
from sparrowrl.engines._patching.stager import Stager

_Result = TypeVar("_Result")
_TIMEOUT_SECONDS = 1800
_POLL_SECONDS = 0.5


class Updater:
    """Call it from one thread, which is not that of `loop`."""

    def __init__(self, client: EngineClient, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop = client, loop
        config = client.model_config
        self._stager = Stager(
            "vLLM",
            workers=client.vllm_config.parallel_config.world_size_across_dp,
            ties_head=getattr(config.hf_text_config, "tie_word_embeddings", False)
            or config.word_embeddings_untied_by_checkpoint,
        )

    def stage(self, update: Update) -> None:
        self._stager.stage(update)

    def activate(self, update: Update, requests: Literal["keep", "wait"]) -> None:
        """Running requests go on under the new weights, or are waited for.

        If this raises, the engine stays paused until an update has reloaded it.
        """
        with self._stager.ordering(update) as order:
            self.call(self._send(order, requests))
        try:
            self.call(self._resume(update.version.number))
        except BaseException:
            self._stager.forget()
            raise

    def discard(self) -> None:
        self._stager.discard()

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

    async def _send(self, order: dict[str, Any], requests: Literal["keep", "wait"]) -> None:
        # This empties the prefix cache, and makes the running requests compute theirs again.
        await self._client.pause_generation(mode=requests, clear_cache=True)
        await self._client.start_weight_update()
        await self._client.update_weights(WeightTransferUpdateRequest(order))
        await self._client.finish_weight_update()

    async def _resume(self, number: int) -> None:
        await self._client.update_weight_version(str(number))
        await self._client.resume_generation()
