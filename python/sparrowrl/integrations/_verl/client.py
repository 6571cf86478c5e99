"""What verl's agent loops generate through. verl sends a copy to each of their workers."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from verl.utils.rollout_trace import rollout_trace_op
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from sparrowrl._addresses import allow_connections
from sparrowrl._errors import InvalidError, SparrowError, UnreachableError
from sparrowrl._trainer.single_jobs import MOST_OPEN_JOBS

_CONNECT_SECONDS = 60
_RETRY_SECONDS = 1.0
_MOST_BROKEN_CONNECTIONS = 3
# The gateway has no room only while a whole run's worth of requests is open.
_MOST_WAITS_FOR_ROOM = 3600


class GatewayClient(LLMServerClient):  # type: ignore[misc]
    def __init__(self, config: Any, url: str, api_key: str) -> None:  # noqa: ANN401
        super().__init__(config)
        self._url = url.removesuffix("/v1") + "/inference/v1/generate"
        self._api_key = api_key

    @rollout_trace_op  # type: ignore[untyped-decorator]
    async def generate(
        self,
        request_id: str,
        *,
        prompt_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        **others: object,
    ) -> TokenOutput:
        for kind in ("image_data", "video_data", "audio_data"):
            if others.get(kind):
                raise InvalidError(f"Sparrow's jobs are text, and this prompt has {kind}")
        sampling, rollout = dict(sampling_params), self.config.actor_rollout_ref.rollout
        wants_logprobs = sampling.pop("logprobs", False)
        # The same budget as verl's own servers give a turn.
        left = rollout.prompt_length + rollout.response_length - len(prompt_ids)
        budget = sampling.pop("max_new_tokens", min(rollout.response_length, left))
        sampling["max_tokens"] = max(sampling.get("max_tokens", budget), 1)
        body = {"token_ids": list(map(int, prompt_ids)), "sampling_params": sampling}
        [choice] = (await self._post(body | {"prompt_cache_key": str(request_id)}))["choices"]

        steps = [each["step"] for each in choice["weight_versions"]]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        return TokenOutput(
            token_ids=choice["token_ids"],
            log_probs=logprobs if wants_logprobs else None,
            stop_reason="completed",
            extra_fields={
                "global_steps": steps[-1],
                "min_global_steps": min(steps),
                "max_global_steps": max(steps),
            },
        )

    async def _post(self, body: Mapping[str, Any]) -> Any:  # noqa: ANN401
        # Each open turn has a connection.
        allow_connections(MOST_OPEN_JOBS)
        broken = 0
        # The Trainer's timeout bounds the wait for an answer.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        headers = {"Authorization": f"Bearer {self._api_key}"}
        for _ in range(_MOST_WAITS_FOR_ROOM):
            try:
                async with aiohttp.request(
                    "POST", self._url, json=body, headers=headers, timeout=timeout
                ) as response:
                    answer = await response.json()
            except aiohttp.ClientError as error:
                if (broken := broken + 1) == _MOST_BROKEN_CONNECTIONS:
                    raise UnreachableError(f"cannot reach the trainer's rank 0: {error}") from error
            else:
                if response.ok:
                    return answer
                if response.status != 429:
                    raise SparrowError(answer["error"]["message"])
            await asyncio.sleep(_RETRY_SECONDS)
        raise SparrowError("the gateway has had no room for an hour")
