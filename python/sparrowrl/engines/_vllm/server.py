"""Keeps a stock `vllm serve` at the hub's newest version, from a follower in its API server."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from vllm.engine.protocol import EngineClient

from sparrowrl._actor.follower import Follower, SharingFollower
from sparrowrl._binding.library import logger as package_logger
from sparrowrl._errors import WaitTimeoutError
from sparrowrl.engines._patching.stager import NeedsWholeTensorsError
from sparrowrl.engines._vllm import PLUGIN, SERVER_BACKEND
from sparrowrl.engines._vllm.options import require_supported
from sparrowrl.engines._vllm.updater import Updater

_App = Callable[[dict[str, Any], object, object], Awaitable[None]]

_POLL_SECONDS = 0.5
_MAX_RETRY_SECONDS = 60
_JOIN_SECONDS = 10
_ENTRY_SECONDS = 5

_logger = logging.getLogger("vllm.sparrow")


class _Turnstile:
    """Holds new requests back during an update, where vLLM's own pause would refuse them."""

    def __init__(self) -> None:
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()
        self._inside = 0

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        while not self._open.is_set():
            await self._open.wait()
        self._inside += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()

    async def close(self) -> None:
        """Gives admitted requests time to reach the engine, whose pause then waits for them."""
        self._open.clear()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._empty.wait(), _ENTRY_SECONDS)

    async def open(self) -> None:
        self._open.set()


class ServerPlugin:
    name = PLUGIN
    required_tasks = None

    def __init__(self) -> None:
        self._outage: str | None = "no version has come from the hub yet"
        self._turnstile = _Turnstile()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(self._availability_middleware)

    async def init_state(self, client: EngineClient | None, state: object, args: object) -> None:
        transfer = client and client.vllm_config.weight_transfer_config
        if not (client and transfer and transfer.backend == SERVER_BACKEND):
            raise ValueError(f"""add --weight-transfer-config '{{"backend":"{SERVER_BACKEND}"}}'""")
        config = client.vllm_config
        require_supported(config)
        if (getattr(args, "api_server_count", None) or 1) > 1:
            raise ValueError("add --api-server-count 1: each API server would follow the hub")
        if not package_logger.hasHandlers():
            package_logger.parent = _logger
        if getattr(config.cache_config, "enable_extensible_kv_cache", False):
            _logger.warning(
                "Add --no-enable-extensible-kv-cache, or each update frees and commits the KV cache"
            )
        options = config.additional_config.get(PLUGIN, {})
        follower = await asyncio.to_thread(SharingFollower, None, **options)
        updater = Updater(client, asyncio.get_running_loop())
        self._thread = threading.Thread(
            target=self._follow, args=(follower, updater, client), name="sparrow", daemon=True
        )
        self._thread.start()

    def _availability_middleware(self, app: _App) -> _App:
        """Answers 503 during an outage. vLLM would serve its initial weights and look healthy."""

        async def serve_if_available(scope: dict[str, Any], receive: object, send: object) -> None:
            if scope["type"] == "lifespan":
                try:
                    await app(scope, receive, self._stopping_first(send))
                finally:
                    self._stop.set()
                return
            may_generate = scope.get("method") == "POST" and self._outage is None
            async with self._turnstile.passing() if may_generate else nullcontext():
                outage = self._outage
                if outage is None or scope["path"] == "/metrics":
                    await app(scope, receive, send)
                else:
                    error = {"message": outage, "type": "ServiceUnavailableError", "code": 503}
                    await JSONResponse({"error": error}, status_code=503)(scope, receive, send)

        return serve_if_available

    def _stopping_first(self, send: Any) -> object:  # noqa: ANN401
        async def relay(message: dict[str, Any]) -> None:
            if message["type"].startswith("lifespan.shutdown") and self._thread:
                self._stop.set()
                await asyncio.to_thread(self._thread.join, _JOIN_SECONDS)
            await send(message)

        return relay

    def _follow(self, follower: Follower, updater: Updater, client: EngineClient) -> None:
        delay = 1
        with follower:
            while not self._stop.is_set():
                try:
                    self._take_update(follower, updater)
                except Exception as error:
                    self._outage = "an update failed; the server's log says why"
                    _logger.error("Out of service until the model is reloaded: %s", error)
                    # Release the requests held during the pause, or they wait out the outage.
                    with suppress(Exception):
                        updater.call(self._turnstile.open())
                        updater.call(client.pause_generation(mode="abort"))
                    self._stop.wait(delay)
                    delay = min(2 * delay, _MAX_RETRY_SECONDS)
                if self._outage is None:
                    delay = 1

    def _take_update(self, follower: Follower, updater: Updater) -> None:
        # Leaving the block by an exception makes the next update whole.
        with (
            suppress(WaitTimeoutError, NeedsWholeTensorsError),
            follower.update(timeout=_POLL_SECONDS) as update,
        ):
            updater.stage(update)
            updater.call(self._turnstile.close())
            updater.activate(update, "wait")
            self._outage = None
            updater.call(self._turnstile.open())
