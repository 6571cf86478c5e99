"""Drives SGLang. It needs a process to itself: SGLang kills that process on any failure."""

import asyncio
import json
import os
import random
import threading
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sglang
import torch
from sglang.srt.managers import io_struct

from sparrowrl._actor.abandonment import abandonment
from sparrowrl._actor.engine import Engine
from sparrowrl._actor.follower import Update
from sparrowrl._binding.library import logger
from sparrowrl._errors import EngineLostError, SparrowError
from sparrowrl._rollouts import ALL_OPTIONS, Job, Rollout, Span
from sparrowrl._side_files import load_tokenizer
from sparrowrl._templates import NoRoomError
from sparrowrl.engines._patching.stager import Stager
from sparrowrl.engines._prompts import outgrown, room_after, tokenize
from sparrowrl.engines._sglang.options import FIXED, LOADER, check_options
from sparrowrl.engines._sglang.truncation import Truncation
from sparrowrl.engines._stops import Stops

_Result = TypeVar("_Result")
_USUAL_GROUP = 8
# SGLang's own limit is in the thousands, far more than a GPU's cache holds of long samples.
_MOST_SEQUENCES = 1024


class Core(Engine):
    """The process's parent bounds every call, and kills it to close it."""

    in_flight = True
    job_options = ALL_OPTIONS

    def __init__(self, folder: Path, *, capacity: int | None = None, **options: Any) -> None:  # noqa: ANN401
        check_options(options)
        # SGLang would take a missing folder for a name and ask the Hugging Face Hub.
        config = json.loads(Path(folder, "config.json").read_bytes())
        if config.get("quantization_config"):
            raise SparrowError("SGLang cannot load quantized weights again while it runs: use vllm")
        self._engine = sglang.Engine(model_path=os.fspath(folder), **options, **FIXED)
        self._manager = self._engine.tokenizer_manager
        self._model = self._manager.model_config
        threading.Thread(target=self._engine.loop.run_forever, name="sglang", daemon=True).start()
        [state] = self._call(self._manager.get_internal_state())
        sequences = state["effective_max_running_requests_per_dp"]
        usual = max(2, min(sequences, _MOST_SEQUENCES) // _USUAL_GROUP)
        self.capacity = usual if capacity is None else capacity
        logger.info(
            "SGLang runs up to %d sequences at once, of up to %d tokens each",
            sequences,
            self._manager.max_req_len,
        )
        self._stager = Stager(
            "SGLang",
            workers=len(self._engine.serialize_tensors_per_rank([], LOADER)),
            ties_head=getattr(self._model.hf_text_config, "tie_word_embeddings", False),
        )
        # SGLang uses its own on another thread, and a tokenizer is not thread-safe.
        self._tokenizer = load_tokenizer(folder)
        self._tokenizer_lock = threading.Lock()
        self._has_weights = False

    def stage(self, update: Update) -> None:
        self._stager.stage(update)

    def activate(self, update: Update) -> None:
        """If this raises, SGLang stays paused."""
        with self._stager.ordering(update) as order:
            self._call(self._send(order, update.version.number))
        resume = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
        self._call(self._manager.continue_generation(resume))
        self._has_weights = True

    def generate(self, job: Job) -> Sequence[Rollout]:
        if not self._has_weights:
            raise EngineLostError("SGLang has no weights yet")
        with self._tokenizer_lock:
            prompt = tokenize(self._tokenizer, job, self._model.vocab_size)
            stops = Stops(self._tokenizer, job)
        wanted = room_after(prompt, job.max_new_tokens, self._model.context_len)
        room = self._manager.max_req_len
        # SGLang takes no prompt that comes within a few tokens of its limit.
        if len(prompt) > (longest := self._manager.max_req_input_len):
            if room < self._model.context_len:
                raise outgrown(room, "context_length")
            raise NoRoomError(f"a prompt of {len(prompt)} tokens is above SGLang's {longest}")
        truncates = job.temperature > 0 and (job.top_p < 1 or job.top_k > 0)
        sampling = {
            "n": job.samples if job.temperature else 1,
            "temperature": job.temperature,
            "max_new_tokens": min(wanted, room - len(prompt)),
            "stop": list(job.stop_strings),
            "stop_token_ids": sorted(stops.tokens),
            "sampling_seed": random.Random(job.seed).getrandbits(62),
            "custom_params": {
                "temperature": job.temperature,
                "top_p": job.top_p,
                "top_k": job.top_k,
            }
            if truncates
            else None,
        }
        made = self._call(
            self._engine.async_generate(
                input_ids=prompt,
                sampling_params=sampling,
                return_logprob=True,
                custom_logit_processor=Truncation.to_str() if truncates else None,
            )
        )
        outputs = [each["meta_info"] for each in (made if isinstance(made, list) else [made])]
        # A sample cut short by GPU memory must not be trained on as if it had run too long.
        if any(
            _ending(each) == "length" and each["completion_tokens"] < wanted for each in outputs
        ):
            raise outgrown(room, "context_length")
        with self._tokenizer_lock:
            rollouts = [_rollout(prompt, output, stops) for output in outputs]
        return rollouts if job.temperature else rollouts * job.samples

    def _call(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._engine.loop)
        # SGLang aborts a request whose task is cancelled.
        abandonment().add_done_callback(lambda _: future.cancel())
        return future.result()

    async def _send(self, order: Mapping[str, Any], number: int) -> None:
        manager = self._manager
        named = [(json.dumps(order), torch.empty(0))]
        load = io_struct.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=self._engine.serialize_tensors_per_rank(named, LOADER),
            load_format=LOADER,
            weight_version=str(number),
            flush_cache=True,
        )
        # Retracted requests hold no cache, so it can be flushed. They compute theirs again.
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
        for call, request in (
            (manager.begin_weight_update, io_struct.BeginWeightUpdateReqInput()),
            (manager.update_weights_from_tensor, load),
            (manager.end_weight_update, io_struct.EndWeightUpdateReqInput()),
        ):
            succeeded, message = await call(request)
            if not succeeded:
                raise SparrowError(f"SGLang refused the update: {message}")


def _ending(output: Mapping[str, Any]) -> Any:  # noqa: ANN401
    return output["finish_reason"]["type"]


def _rollout(prompt: list[int], output: Mapping[str, Any], stops: Stops) -> Rollout:
    if _ending(output) not in ("stop", "length"):
        raise SparrowError(f"SGLang ended a sample with {output['finish_reason']}")
    sampled = output["output_token_logprobs"]
    return stops.rollout(
        prompt,
        [token for _, token, _ in sampled],
        [logprob for logprob, _, _ in sampled],
        [
            Span(int(each["version"]), each["start"], each["end"])
            for each in output["weight_versions"]
        ],
        _ending(output),
        by_token=isinstance(output["finish_reason"].get("matched"), int),
    )
