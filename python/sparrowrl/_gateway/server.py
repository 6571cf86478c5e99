"""The gateway's port and threads."""

from __future__ import annotations

import asyncio
import re
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from sparrowrl._addresses import allow_connections, listen_on, reachable_at
from sparrowrl._errors import InvalidError
from sparrowrl._gateway.answers import Answerer
from sparrowrl._gateway.model import ServedModel
from sparrowrl._gateway.routes import Routes, Start

_SPARE_CONNECTIONS = 256
_IDLE_SECONDS = 600
_CLOSE_SECONDS = 10


class Gateway:
    """An open endpoint. Give an OpenAI client its `url` and `api_key`."""

    def __init__(
        self,
        model: ServedModel,
        start: Start,
        step_of: Callable[[int], int],
        *,
        listen: str,
        api_key: str | None,
        most_open: int,
    ) -> None:
        self.api_key = secrets.token_urlsafe(32) if api_key is None else api_key
        if not isinstance(self.api_key, str) or not re.fullmatch("[!-~]+", self.api_key):
            raise InvalidError("an api_key is printable ASCII, with no spaces")
        # Clients keep idle connections for their next requests.
        self._most_connections = allow_connections(2 * most_open + _SPARE_CONNECTIONS)
        port = listen_on(listen)
        self.url = f"http://{reachable_at(port)}/v1"
        self._worker = ThreadPoolExecutor(1, "sparrow-gateway-work")
        routes = Routes(
            model,
            Answerer(model, step_of),
            start,
            self._worker,
            api_key=self.api_key,
            most_open=min(most_open, self._most_connections // 2),
        )
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=[self._serve(port, routes)],
            name="sparrow-gateway",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        """Hangs up on the open requests, and cancels their jobs."""
        with self._lock:
            if self._thread.is_alive():
                self._loop.call_soon_threadsafe(self._closing.set)
                self._thread.join(_CLOSE_SECONDS)
            self._worker.shutdown(wait=False, cancel_futures=True)
            if not self._thread.is_alive():
                self._loop.close()

    def __enter__(self) -> Gateway:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _serve(self, port: socket.socket, routes: Routes) -> None:
        server = web.Server(
            routes.handle,
            handler_cancellation=True,
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            access_log=None,
        )

        def accept() -> asyncio.Protocol:
            return server() if len(server.connections) < self._most_connections else _HangUp()

        listening = await self._loop.create_server(accept, sock=port, backlog=socket.SOMAXCONN)
        await self._closing.wait()
        listening.close()
        for connection in server.connections:
            if connection.transport is not None:
                connection.transport.abort()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=_CLOSE_SECONDS / 2)


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()
