"""An engine for any causal language model built into Hugging Face transformers."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.initialization import no_init_weights

from sparrowrl._actor.abandonment import require_wanted
from sparrowrl._actor.follower import Patch, Update
from sparrowrl._architectures import auto_class, is_passed_over
from sparrowrl._attention import without_cudnn_attention
from sparrowrl._distribution import cut_off
from sparrowrl._errors import EngineLostError
from sparrowrl._rollouts import ALL_OPTIONS, Job, Rollout, Span
from sparrowrl._weights.quantizing import SCALE_ENDING
from sparrowrl._weights.reader import list_names
from sparrowrl._weights.slots import Slot, Slots
from sparrowrl.engines._dequantizing import QuantizedWeight, is_code, require_known_scheme
from sparrowrl.engines._prompts import room_after, tokenize
from sparrowrl.engines._stops import Stops


class TransformersEngine:
    """Built from a folder of config and tokenizer files; the weights come with the first update.

    On a GPU it computes in the serving dtype. On the CPU it computes in fp32, whose matrix
    products are several times faster than bf16's; widening loses nothing. In flight it switches
    between two tokens, and the samples under way keep the keys and values that they have.
    """

    capacity = 1
    in_flight = True
    job_options: Collection[str] = ALL_OPTIONS

    def __init__(self, folder: str | os.PathLike[str], *, device: str | None = None) -> None:
        folder = Path(folder)
        # transformers would take a missing folder for a name and ask the Hugging Face Hub.
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{folder} has no config.json")
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._widens = self._device.type == "cpu"
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        scheme = vars(config).pop("quantization_config", None)
        if scheme is not None:
            require_known_scheme(scheme)
        self._may_be_quantized = scheme is not None
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

        # Not the meta device: buffers that are never sent, such as RoPE's, must be computed.
        with no_init_weights(), self._device:
            self._model: Any = auto_class(config).from_config(
                config,
                dtype=torch.float32 if self._widens else config.dtype,
                trust_remote_code=False,
                # A config can name kernels, which transformers would download and run.
                attn_implementation=None,
                experts_implementation=None,
            )
        self._model.tie_weights()
        self._model.eval().requires_grad_(False)
        if (folder / "generation_config.json").is_file():
            self._model.generation_config = GenerationConfig.from_pretrained(folder)

        self._slots = Slots(self._model)
        self._written_dtypes: dict[str, torch.dtype] = {}
        self._quantized: dict[str, QuantizedWeight] = {}
        self._layers = {
            each.weight: each for each in self._model.modules() if isinstance(each, torch.nn.Linear)
        }
        self._staged: list[Callable[[], object]] = []
        self._all_written = False
        self._version: int | None = None
        self._in_use, self._next_in_line = threading.Lock(), threading.Lock()
        self._context_length: int | None = getattr(
            config.get_text_config(), "max_position_embeddings", None
        )
        self._vocabulary: int = self._model.get_input_embeddings().weight.shape[0]
        # transformers renamed it partway through version 5.
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        stops = self._model.generation_config.eos_token_id
        stops = stops if isinstance(stops, list) else [stops]
        self._stop_tokens = {*stops, self._tokenizer.eos_token_id} - {None}

    def _write_tensor(self, name: str, tensor: Tensor) -> None:
        """Replaces a whole tensor, given in its serving dtype."""
        if self._may_be_quantized and (is_code(tensor) or _is_scale(name)):
            self._write_quantized(name, tensor)
            return
        if name in self._quantized:
            raise ValueError(f"{name} was quantized, and cannot take {tensor.dtype}")
        weight, region = slot = self._slot(name)
        if tensor.shape != region.shape:
            raise ValueError(f"{name} has shape {list(region.shape)}, not {list(tensor.shape)}")
        if tensor.is_floating_point() != weight.is_floating_point():
            raise ValueError(f"{name} holds {weight.dtype} and cannot take {tensor.dtype}")
        dtype = torch.float32 if self._widens and tensor.is_floating_point() else tensor.dtype
        if tensor.dtype.itemsize > dtype.itemsize:
            raise ValueError(f"{name} is {tensor.dtype}, which {dtype} cannot hold exactly")
        if weight.dtype != dtype:
            weight.data = weight.to(dtype)
        slot.view().copy_(tensor.detach())
        self._written_dtypes[name] = tensor.dtype

    def _write_quantized(self, name: str, tensor: Tensor) -> None:
        of_codes = name.removesuffix(SCALE_ENDING)
        if of_codes not in self._quantized:
            slot = self._slot(of_codes)
            self._quantized[of_codes] = QuantizedWeight(
                of_codes, slot, self._layers.get(slot.weight)
            )
        self._quantized[of_codes].write(name, tensor)

    def _read_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Copies out the weights in use, under the names and dtypes that they were written with."""
        self._require_all_written()
        for name, dtype in self._written_dtypes.items():
            yield name, _narrow_exactly(name, self._slot(name).view().cpu(), dtype)
        for each in self._quantized.values():
            yield from each.tensors()

    def stage(self, update: Update) -> None:
        """Checks the patches and copies them to the device. Whole tensors wait for the pause."""
        self._staged = []
        self._staged = [
            self._stage_patch(name, patch)
            for name, patch in update.patches.items()
            if (len(patch.indices) or len(patch.values)) and self._has_use_for(name)
        ]

    def activate(self, update: Update) -> None:
        with self._exclusive():
            for name, tensor in update.tensors.items():
                if self._has_use_for(name):
                    self._write_tensor(name, tensor)
            for write in self._staged:
                write()
            self._staged = []
            self._require_all_written()
            self._version = update.version.number

    def generate(self, job: Job) -> list[Rollout]:
        self._require_all_written()
        # One job to a batch: sharing one would make a job's samples depend on its neighbours.
        return self._sample_group(job)

    def close(self) -> None:
        with self._exclusive():
            if self._model is not None:
                self._model, self._staged, self._quantized, self._layers = None, [], {}, {}
                del self._slots
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """A fair lock. With a plain one, generate() would retake it at once after every token."""
        with self._next_in_line:
            self._in_use.acquire()
        try:
            yield
        finally:
            self._in_use.release()

    def _stage_patch(self, name: str, patch: Patch) -> Callable[[], object]:
        quantized = self._quantized.get(name.removesuffix(SCALE_ENDING))
        weight = quantized.held(name) if quantized else self._slot(name).view()
        if weight is None or not (quantized or name in self._written_dtypes):
            raise ValueError(f"cannot patch {name}, which was never written")
        if patch.values.dtype != (dtype := self._written_dtypes.get(name, weight.dtype)):
            raise ValueError(f"{name} is {dtype}, not {patch.values.dtype}")
        if patch.indices.ndim != 1 or patch.indices.shape != patch.values.shape:
            raise ValueError(f"the patch for {name} must be flat, with one value for each index")
        # Checked first: a bad index would leave half a patch, or poison a CUDA context.
        lowest, highest = patch.indices.aminmax()
        if lowest < 0 or highest >= weight.numel():
            raise ValueError(f"the patch for {name} reaches outside its {weight.numel()} elements")
        indices = patch.indices.to(self._device, torch.int64, copy=True)
        values = patch.values.to(weight, copy=True)
        if quantized:
            return functools.partial(quantized.patch, name, indices, values)
        slot = self._slot(name)
        return lambda: slot.view().put_(indices, values)

    def _has_use_for(self, name: str) -> bool:
        name = name.removesuffix(SCALE_ENDING) if _is_scale(name) else name
        return self._slots.find(name) is not None or not is_passed_over(self._model, name)

    def _slot(self, name: str) -> Slot:
        if (slot := self._slots.find(name)) is None:
            # Listing the expected names beside this one reveals a wrapper's prefix.
            unwritten = self._list_unwritten()
            hint = f"; it still needs {unwritten}" if unwritten else ""
            raise ValueError(f"{type(self._model).__name__} has no tensor named {name}{hint}")
        return slot

    def _require_all_written(self) -> None:
        if not self._all_written and (unwritten := self._list_unwritten()):
            raise ValueError(f"tensors never written: {unwritten}")
        self._all_written = True

    def _list_unwritten(self) -> str:
        whole = [name for name, each in self._quantized.items() if each.is_whole]
        return list_names(self._slots.missing([*self._written_dtypes, *whole]))

    @torch.inference_mode()
    @without_cudnn_attention()
    def _sample_group(self, job: Job) -> list[Rollout]:
        prompt = tokenize(self._tokenizer, job, self._vocabulary)
        stops = Stops(self._tokenizer, job, self._stop_tokens)
        generator = torch.Generator().manual_seed(job.seed)
        completions: list[list[int]] = [[] for _ in range(job.samples)]
        logprobs: list[list[float]] = [[] for _ in range(job.samples)]
        versions: list[int | None] = []

        # Samples that agree so far share a row of the batch, so the prompt is computed once.
        row_of = dict.fromkeys(range(job.samples), 0)
        inputs, cache = [prompt], None
        steps = room_after(prompt, job.max_new_tokens, self._context_length)
        for step in range(1, steps + 1):
            require_wanted()
            with self._exclusive():
                if self._model is None:
                    raise EngineLostError("the engine is closed")
                versions.append(self._version)
                output = self._model(
                    input_ids=torch.tensor(inputs, device=self._device),
                    use_cache=True,
                    logits_to_keep=1,
                    **{self._cache_name: cache},
                )
            distributions = _distributions(output.logits[:, -1], job)
            uniforms = torch.rand(job.samples, generator=generator, dtype=torch.float64)
            rows = distributions[list(row_of.values())]
            drawn = _draw(rows, uniforms[list(row_of)] if job.temperature else None)

            next_rows: dict[tuple[int, int], int] = {}
            for (sample, row), (token, logprob) in zip(list(row_of.items()), drawn, strict=True):
                completions[sample].append(token)
                logprobs[sample].append(logprob)
                if step == steps or stops.has_ended(completions[sample]):
                    del row_of[sample]
                else:
                    row_of[sample] = next_rows.setdefault((row, token), len(next_rows))
            if not next_rows:
                break
            cache = output[self._cache_name]
            parents = [row for row, _ in next_rows]
            if parents != list(range(len(inputs))):
                cache.reorder_cache(torch.tensor(parents, device=self._device))
            inputs = [[token] for _, token in next_rows]

        samples = zip(completions, logprobs, strict=True)
        return [_rollout(prompt, *each, versions, stops) for each in samples]


def _is_scale(name: str) -> bool:
    return name.endswith(".weight" + SCALE_ENDING)


def _rollout(
    prompt: list[int],
    completion: list[int],
    logprobs: list[float],
    versions: list[int | None],
    stops: Stops,
) -> Rollout:
    text, stopped = stops.text(completion)
    return Rollout(
        prompt_tokens=prompt,
        completion_tokens=completion,
        logprobs=logprobs,
        text=text,
        finish_reason="stop" if stopped else "length",
        spans=_spans(versions[: len(completion)]),
    )


def _distributions(logits: Tensor, job: Job) -> Tensor:
    scaled = logits.float() / (job.temperature or 1)
    if job.temperature and (job.top_p < 1 or job.top_k):
        scaled = scaled.masked_fill(cut_off(scaled, job.top_p, job.top_k), -torch.inf)
    return scaled.log_softmax(-1)


def _spans(versions: list[int | None]) -> list[Span]:
    """Groups the tokens' versions into spans. Empty if any token came before an activation."""
    spans: list[Span] = []
    for version, run in groupby(versions):
        if version is None:
            return []
        start = spans[-1].stop if spans else 0
        spans.append(Span(version=version, start=start, stop=start + len(list(run))))
    return spans


def _draw(logprobs: Tensor, uniforms: Tensor | None) -> list[tuple[int, float]]:
    """Inverts each row's CDF, where multinomial would draw for every token. None is greedy."""
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise ValueError("the model's logits are not finite")
    if uniforms is None:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        tokens = torch.searchsorted(cumulative, uniforms.to(totals)[:, None] * totals, right=True)
    return list(zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True))


def _narrow_exactly(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts back to `dtype`, and fails rather than rounds, since rounding would hide damage."""
    if weight.dtype == dtype:
        return weight.clone()
    bits = weight.view(torch.int32)
    # A cast would rewrite the payload of a NaN.
    narrow = (bits >> 16).short().view(dtype) if dtype == torch.bfloat16 else weight.to(dtype)
    if not torch.equal(narrow.float().view(torch.int32), bits):
        raise ValueError(f"{name} holds values that are not exactly {dtype}")
    return narrow
