"""An engine that runs vLLM."""

import asyncio
import os
import random
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from vllm import CompletionOutput, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from sparrowrl._actor.abandonment import abandonment, require_wanted
from sparrowrl._actor.engine import MAX_CAPACITY, Engine
from sparrowrl._actor.follower import Update
from sparrowrl._binding.library import logger
from sparrowrl._errors import EngineLostError, SparrowError
from sparrowrl._rollouts import ALL_OPTIONS, Job, Rollout, Span
from sparrowrl.engines._prompts import outgrown, room_after, tokenize
from sparrowrl.engines._stops import Stops
from sparrowrl.engines._vllm.options import check_options, make_config
from sparrowrl.engines._vllm.orphans import own_later_processes
from sparrowrl.engines._vllm.updater import Updater

__all__ = ["VllmEngine"]

# vLLM would silently raise a lower temperature to this.
_MIN_TEMPERATURE = 0.01
_USUAL_GROUP = 8
_CLOSE_SECONDS = 10


class VllmEngine(Engine):
    """Built from a folder of config and tokenizer files; the weights come with the first update.

    `options` are vLLM's engine arguments, such as tensor_parallel_size. `capacity` is how many jobs
    to hold at once: by default, as many groups of 8 as fit vLLM's max_num_seqs.
    """

    in_flight = True
    job_options = ALL_OPTIONS

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        capacity: int | None = None,
        **options: Any,  # noqa: ANN401
    ) -> None:
        # vLLM would take a missing folder for a name and ask the Hugging Face Hub.
        if not Path(folder, "config.json").is_file():
            raise FileNotFoundError(f"{folder} has no config.json")
        check_options(options)
        # A forked worker would inherit the follower's sockets and memory, but not its threads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        own_later_processes()
        config = make_config(folder, options)
        sequences = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        usual = min(max(2, sequences // _USUAL_GROUP), MAX_CAPACITY)
        self.capacity = usual if capacity is None else capacity

        # vLLM lowers max_model_len as it starts, if that is more than the GPU has room for.
        self._context = config.model_config.max_model_len
        self._client = AsyncLLM.from_vllm_config(
            config, disable_log_stats=options.get("disable_log_stats", True)
        )
        logger.info(
            "vLLM runs up to %d sequences at once, of up to %d tokens each",
            sequences,
            self._client.model_config.max_model_len,
        )
        self._tokenizer = self._client.get_tokenizer()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True)
        self._thread.start()
        self._updater = Updater(self._client, self._loop)
        # Guards the tokenizer, which is not thread-safe, and keeps jobs from racing an outage.
        self._lock = threading.Lock()
        self._outage: str | None = "vLLM has no weights yet"
        self._running: set[Future[list[CompletionOutput]]] = set()

    def stage(self, update: Update) -> None:
        self._updater.stage(update)

    def activate(self, update: Update) -> None:
        try:
            self._updater.activate(update, "keep")
        except BaseException:
            self._leave_service("vLLM's last update failed")
            raise
        self._outage = None

    def generate(self, job: Job) -> Sequence[Rollout]:
        if 0 < job.temperature < _MIN_TEMPERATURE:
            raise ValueError(f"vLLM cannot sample at a temperature below {_MIN_TEMPERATURE}")
        config = self._client.model_config
        with self._lock:
            if self._outage:
                raise EngineLostError(self._outage)
            prompt = tokenize(self._tokenizer, job, config.get_vocab_size())
            stops = Stops(self._tokenizer, job)
            wanted = room_after(prompt, job.max_new_tokens, self._context)
            if len(prompt) >= config.max_model_len:
                raise outgrown(config.max_model_len, "max_model_len")
            sampling = SamplingParams(
                # vLLM refuses to make several greedy samples, which would all be the same.
                n=job.samples if job.temperature else 1,
                temperature=job.temperature,
                top_p=job.top_p,
                top_k=job.top_k,
                stop=list(job.stop_strings),
                stop_token_ids=sorted(stops.tokens),
                max_tokens=min(wanted, config.max_model_len - len(prompt)),
                # vLLM adds each sample's index, so jobs with close seeds would share samples.
                seed=random.Random(job.seed).getrandbits(62),
                logprobs=0,
                detokenize=bool(job.stop_strings),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            future = asyncio.run_coroutine_threadsafe(self._sample(prompt, sampling), self._loop)
            self._running.add(future)
        # vLLM aborts a request whose task is cancelled.
        abandonment().add_done_callback(lambda _: future.cancel())
        try:
            outputs = future.result()
        except Exception as error:
            require_wanted()
            if future.cancelled() or self._client.errored:
                raise EngineLostError(self._outage or "vLLM has died") from error
            raise
        finally:
            with self._lock:
                self._running.discard(future)
        # A sample cut short by GPU memory must not be trained on as if it had run too long.
        if sampling.max_tokens < wanted and any(o.finish_reason == "length" for o in outputs):
            raise outgrown(config.max_model_len, "max_model_len")
        with self._lock:
            rollouts = [_rollout(prompt, output, stops) for output in outputs]
        return rollouts if job.temperature else rollouts * job.samples

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._leave_service("vLLM was closed")
        self._updater.discard()
        # End vLLM's own tasks first, or they would report the shutdown as a crash.
        asyncio.run_coroutine_threadsafe(_end_tasks(), self._loop).result()
        self._client.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _leave_service(self, reason: str) -> None:
        with self._lock:
            self._outage = reason
            for future in self._running:
                future.cancel()

    async def _sample(self, prompt: list[int], sampling: SamplingParams) -> list[CompletionOutput]:
        [rendered] = await self._client.renderer.render_cmpl_async([{"prompt_token_ids": prompt}])
        results = self._client.generate(rendered, sampling, uuid.uuid4().hex)
        outputs = [output async for result in results for output in result.outputs]
        return sorted(outputs, key=lambda output: output.index)


def _rollout(prompt: list[int], output: CompletionOutput, stops: Stops) -> Rollout:
    if output.finish_reason not in ("stop", "length"):
        raise SparrowError(f"vLLM ended a sample with {output.finish_reason!r}")
    sampled = list(zip(output.token_ids, output.logprobs, strict=False))
    return stops.rollout(
        prompt,
        output.token_ids,
        [each[token].logprob for token, each in sampled],
        [Span(int(each.version), each.start, each.end) for each in output.weight_versions],
        output.finish_reason,
        by_token=output.finish_reason == "stop" and not isinstance(output.stop_reason, str),
    )


async def _end_tasks() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)
