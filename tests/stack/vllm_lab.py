"""Real vLLM engines on the CPU: one that a hub updates, and stock ones started cold to judge it."""

import contextlib
import copy
import logging
import os
import random
import tempfile
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path

if len(Path("/proc/self/net/route").read_text().splitlines()) > 1:
    raise RuntimeError("run this through tools/loopback-only, as make test-vllm does")
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_LOGGING_LEVEL="WARNING",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    VLLM_ENGINE_READY_TIMEOUT_S="1800",
    # These spare a process and a compilation at each start.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TORCHDYNAMO_DISABLE="1",
)
# The newer runner needs Triton for the CPU, so the older is used for as long as there is one.
if Path(find_spec("vllm").origin).with_name("v1").joinpath("worker/cpu_model_runner.py").exists():
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"

import torch
from vllm import LLM, SamplingParams

import command
import sparrowrl
import tiny
from cluster import Hub, wait_for
from sparrowrl._actor.follower import SharingFollower
from sparrowrl._weights import Reader, serving_tensors
from sparrowrl._weights.quantizing import Quantizer
from sparrowrl.engines.vllm import VllmEngine

# PyTorch may have been imported already. A cold engine runs in this process, and with more threads
# than the other it would round latent attention differently.
torch.set_num_threads(1)

OPTIONS = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 25,
    "max_num_seqs": 16,
    "block_size": 32,
    "enable_prefix_caching": True,
}
IN_PLACE = {"worker_extension_cls": "vllm_in_place.Extension"}
# The prompt fills two blocks of the prefix cache, so every probe would meet a stale prefix.
PROBE = sparrowrl.Job(prompt=list(range(1, 71)), samples=1, max_new_tokens=12, seed=5)
PROBE_SEED = random.Random(PROBE.seed).getrandbits(62)


def make_model(family, **settings):
    """Sized for the CPU's kernels, and with weights large enough for each to show in the output."""
    if family == "qwen3_moe":
        settings["moe_intermediate_size"] = 64
    return tiny.make_model(family, head_dim=32, initializer_range=0.2, **settings)


@torch.no_grad()
def nudge(*tensors, share=0.05):
    for tensor in tensors:
        tensor += 0.2 * torch.randn_like(tensor) * (torch.rand_like(tensor) < share)


def logprobs_by_pytorch(model, rollout, temperature):
    tokens = torch.tensor([[*rollout.prompt_tokens, *rollout.completion_tokens]])
    with torch.no_grad():
        logits = copy.deepcopy(model).bfloat16().float()(tokens).logits[0] / temperature
    start = len(rollout.prompt_tokens)
    return logits[start - 1 : -1].log_softmax(-1).gather(1, tokens[0, start:, None])[:, 0]


def tensors_of(model):
    return {each.name: each.cast().clone() for each in serving_tensors(model)}


def export(hub, number):
    folder = Path(tempfile.mkdtemp(dir=hub.folder.parent), "model")
    command.run("export", number, "-o", folder, "--hub", hub.trainer_url)
    return folder


def probe_cold(hub, number, **options):
    """The tokens and logprobs of a stock engine, started on the exported version."""
    engine = LLM(str(export(hub, number)), language_model_only=True, **OPTIONS | options)
    try:
        sampling = SamplingParams(max_tokens=PROBE.max_new_tokens, seed=PROBE_SEED, logprobs=0)
        [result] = engine.generate({"prompt_token_ids": list(PROBE.prompt)}, sampling)
    finally:
        engine.llm_engine.engine_core.shutdown()
    [output] = result.outputs
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return [(token, logprobs[token].logprob) for token, logprobs in pairs]


class Rig(contextlib.ExitStack):
    """A hub, and an engine that follows it one step at a time. `first` is version 0."""

    def __init__(self, folder, first, files, follower=SharingFollower, quantize=None, **options):
        super().__init__()
        self.options, self.quantize = options, quantize
        self._log = BufferingHandler(10_000)
        logging.getLogger("sparrowrl").setLevel(logging.INFO)
        logging.getLogger("sparrowrl").addHandler(self._log)
        self.callback(logging.getLogger("sparrowrl").removeHandler, self._log)
        with contextlib.ExitStack() as stack:
            self.hub = stack.enter_context(Hub(folder / "hub"))
            self.publisher = stack.enter_context(sparrowrl.Publisher(self.hub.trainer_url))
            self.follower = stack.enter_context(follower(self.hub.actor_url))
            (folder / "files").mkdir()
            served = files
            if quantize:
                with Reader().open(first, quantize=quantize) as opened:
                    served = Quantizer(quantize).files(files, opened.table)
            for name, contents in served.items():
                (folder / "files" / name).write_bytes(contents)
            self.engine = VllmEngine(folder / "files", **OPTIONS | options)
            stack.callback(self.engine.close)
            self.step(first, files=files)
            self.push(stack.pop_all())

    @property
    def log(self):
        return [record.getMessage() for record in self._log.buffer]

    def step(self, weights, **options):
        """Publishes and activates a version. Returns "patched" or "reloaded"."""
        self.number = self.publisher.publish(weights, quantize=self.quantize, **options)
        wait_for(lambda: self.follower.staged == self.number, "the version to arrive")
        with self.follower.update() as update:
            assert update.version.number == self.number
            self.engine.stage(update)
            self.engine.activate(update)
        return "patched" if "was patched" in self.log[-1] else "reloaded"

    def probe(self):
        [rollout] = self.engine.generate(PROBE)
        assert rollout.spans == ((self.number, 0, len(rollout.completion_tokens)),)
        return list(zip(rollout.completion_tokens, rollout.logprobs, strict=True))

    def probe_cold(self):
        options = {key: value for key, value in self.options.items() if key not in IN_PLACE}
        return probe_cold(self.hub, self.number, **options)


def make_rig(folder, model, **options):
    return Rig(folder, model, sparrowrl.side_files(model, tiny.make_tokenizer()), **options)
