"""Admits each HTTP request, runs its jobs, and sends the answer. It runs on the gateway's loop."""

import asyncio
import hmac
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from aiohttp import web

from sparrowrl._binding.library import logger
from sparrowrl._errors import DroppedError, InvalidError, SparrowError, WaitTimeoutError
from sparrowrl._gateway.answers import Answer, Answerer, chunks_of
from sparrowrl._gateway.model import ServedModel
from sparrowrl._gateway.options import Refusal
from sparrowrl._gateway.requests import Request, read_chat, read_completion, read_generation
from sparrowrl._rollouts import Job
from sparrowrl._templates import NoRoomError
from sparrowrl._trainer.groups import Group

# Starts a job in a conversation without waiting for room.
Start = Callable[[Job, str | None], Future[Group]]

MOST_BODY_BYTES = 16 * 2**20
_MOST_BYTES_BEING_READ = 32 * MOST_BODY_BYTES
_TRANSFER_SECONDS = 600
_KEEP_ALIVE_SECONDS = 15
# A job that was dropped has had its attempts, and OpenAI's clients would give it more.
_ADVICE = {429: {"Retry-After": "1"}, 502: {"X-Should-Retry": "false"}}
# A job's options that a request has under another name.
_REQUEST_NAMES = {"greedy": "temperature", "stop_strings": "stop", "stop_tokens": "stop_token_ids"}


class _Route(NamedTuple):
    read: Callable[[Mapping[str, Any], ServedModel], Request]
    answer: Callable[[Request, Sequence[Group]], Answer]


class Routes:
    """`worker` has one thread, which does all the work with JSON and the tokenizer."""

    def __init__(
        self,
        model: ServedModel,
        answerer: Answerer,
        start: Start,
        worker: Executor,
        *,
        api_key: str,
        most_open: int,
    ) -> None:
        self._model, self._start, self._worker = model, start, worker
        self._key, self._most_open = api_key.encode(), most_open
        self._open = self._bytes_being_read = 0
        self._models = answerer.models()
        self._posts = {
            "/v1/chat/completions": _Route(read_chat, answerer.chat),
            "/v1/completions": _Route(read_completion, answerer.completion),
            "/inference/v1/generate": _Route(read_generation, answerer.generation),
        }

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            self._require_key(http)
            if (http.method, http.path) == ("GET", "/v1/models"):
                return web.json_response(self._models)
            if http.method == "GET" and http.path.startswith("/v1/models/"):
                return web.json_response(self._models["data"][0])
            if http.method != "POST" or http.path not in self._posts:
                served = ", ".join(self._posts)
                raise Refusal(
                    f"the routes, from the root, are GET /v1/models, and POST {served}", status=404
                )
            with self._admitted():
                return await self._serve(http, self._posts[http.path])
        except Exception as error:
            refusal = _as_refusal(error)
            headers = _ADVICE.get(refusal.status)
            return web.json_response(_error_of(refusal), status=refusal.status, headers=headers)

    def _require_key(self, http: web.BaseRequest) -> None:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        given = key.strip().encode(errors="surrogateescape")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, self._key):
            message = "send the gateway's api_key as a bearer token"
            raise Refusal(message, status=401, code="invalid_api_key")

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._open >= self._most_open:
            raise Refusal(f"{self._open} requests are open, which is the limit", status=429)
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def _serve(self, http: web.BaseRequest, route: _Route) -> web.StreamResponse:
        request = await self._read(http, route)
        conversation = http.headers.get("X-Session-ID", request.conversation)
        futures: list[Future[Group]] = []
        try:
            for job in request.jobs:
                futures.append(self._submit(job, conversation))
            if request.streams:
                return await self._stream(http, route, request, futures)
            groups = await _results(futures)
        finally:
            # aiohttp cancels this task if the caller hangs up.
            for future in futures:
                future.cancel()
        body = await self._work(lambda: json.dumps(route.answer(request, groups)).encode())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.content_length = len(body)
        await response.prepare(http)
        await _send(http, response, body)
        return response

    async def _read(self, http: web.BaseRequest, route: _Route) -> Request:
        size = MOST_BODY_BYTES if http.content_length is None else http.content_length
        too_large = Refusal(f"a request may take up to {MOST_BODY_BYTES >> 20} MiB", status=413)
        if size > MOST_BODY_BYTES:
            raise too_large
        if self._bytes_being_read + size > _MOST_BYTES_BEING_READ:
            raise Refusal("too many large requests are being read", status=429)
        self._bytes_being_read += size
        try:
            if http.headers.get("Expect", "").lower() == "100-continue":
                await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            # aiohttp refuses a body that reaches its limit.
            reading = http.clone(client_max_size=MOST_BODY_BYTES + 1).read()
            body = await asyncio.wait_for(reading, _TRANSFER_SECONDS)
            request: Request = await self._work(lambda: route.read(_object_in(body), self._model))
            return request
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except asyncio.TimeoutError:
            raise Refusal(f"the request took over {_TRANSFER_SECONDS} s", status=408) from None
        finally:
            self._bytes_being_read -= size

    def _submit(self, job: Job, conversation: str | None) -> Future[Group]:
        try:
            return self._start(job, conversation)
        except WaitTimeoutError as error:
            raise Refusal(str(error), status=429) from None

    async def _stream(
        self, http: web.BaseRequest, route: _Route, request: Request, futures: list[Future[Group]]
    ) -> web.StreamResponse:
        def events(groups: Sequence[Group]) -> bytes:
            chunks = chunks_of(route.answer(request, groups), with_usage=request.streams_usage)
            return b"".join(map(_event, chunks))

        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        await response.prepare(http)
        results = asyncio.ensure_future(_results(futures))
        try:
            # Comments keep clients and proxies from giving up on a long job.
            while not (await asyncio.wait([results], timeout=_KEEP_ALIVE_SECONDS))[0]:
                await _send(http, response, b": working\n\n")
            groups = results.result()
            last = await self._work(lambda: events(groups))
        except Exception as error:
            last = _event(_error_of(_as_refusal(error)))
        finally:
            results.cancel()
        await _send(http, response, last + b"data: [DONE]\n\n")
        return response

    def _work(self, task: Callable[[], Any]) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._worker, task)


async def _results(futures: Sequence[Future[Group]]) -> list[Group]:
    return [await asyncio.wrap_future(each) for each in futures]


async def _send(http: web.BaseRequest, response: web.StreamResponse, data: bytes) -> None:
    """Hangs up on a caller that does not read, so that it cannot keep its place for ever."""
    with suppress(ConnectionError):
        try:
            await asyncio.wait_for(response.write(data), _TRANSFER_SECONDS)
        except asyncio.TimeoutError:
            if http.transport is not None:
                http.transport.abort()


def _object_in(body: bytes) -> dict[str, Any]:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise Refusal("the body must be a JSON object")
    return found


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, DroppedError):
        if lacking := re.search(r"job_options lack (\w+)", str(error)):
            option = _REQUEST_NAMES.get(lacking[1], lacking[1])
            return Refusal(f"the actors' engine cannot honour {option}", option)
        # An actor's engine may have a shorter context than the model.
        if NoRoomError.__name__ in str(error):
            return Refusal(str(error), code="context_length_exceeded")
        return Refusal(str(error), status=502)
    if isinstance(error, InvalidError) and str(error).startswith("a job of"):
        return Refusal(str(error), status=413)
    if isinstance(error, SparrowError):
        return Refusal(str(error), status=504 if isinstance(error, WaitTimeoutError) else 503)
    logger.error("the gateway failed on a request", exc_info=error)
    return Refusal("the gateway failed: see the trainer's log", status=500)


def _error_of(refusal: Refusal) -> Answer:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    about = {"message": str(refusal), "type": kind, "param": refusal.option, "code": refusal.code}
    return {"error": about}


def _event(data: Answer) -> bytes:
    return b"data: " + json.dumps(data).encode() + b"\n\n"
