"""An actor's SGLang arguments: those that Sparrow fixes, and those that it refuses."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs

from sparrowrl._errors import InvalidError

LOADER = "sparrowrl.engines._sglang.loader.carry_out"
# Sparrow supplies the weights, runs no remote code, and truncates the distribution itself.
FIXED = {
    "load_format": "dummy",
    "trust_remote_code": False,
    "custom_weight_loader": [LOADER],
    "enable_custom_logit_processor": True,
    "skip_tokenizer_init": False,
    "allow_auto_truncate": False,
    "preferred_sampling_params": None,
    "tokenizer_worker_num": 1,
}
# With these, weights or cached prefixes lie where an update does not reach them.
_REFUSED = (
    "cpu_offload_gb",
    "enable_eplb",
    "enable_lmcache",
    "enable_lora",
    "enable_memory_saver",
    "hicache_storage_backend",
    "lora_paths",
    "quantization",
    "speculative_algorithm",
)
_KNOWN = set(inspect.signature(ServerArgs).parameters)


def check_options(options: Mapping[str, Any]) -> None:
    """Checks what it can without the model, which an actor has only after a long download."""
    if fixed := options.keys() & {"model_path", *FIXED}:
        raise InvalidError(f"Sparrow sets SGLang's {', '.join(sorted(fixed))} itself")
    for name in sorted(options.keys() - _KNOWN - {"capacity"}):
        close = difflib.get_close_matches(name, _KNOWN, 1)
        hint = "".join(f": did you mean {each}?" for each in close)
        raise InvalidError(f"SGLang has no server argument {name}{hint}")
    for name in _REFUSED:
        if options.get(name):
            raise InvalidError(f"Sparrow cannot update SGLang with {name}")
    if options.get("dp_size", 1) != 1:
        raise InvalidError("Sparrow cannot update SGLang with dp_size: use --replicas")
    if options.get("nnodes", 1) != 1:
        raise InvalidError("Sparrow cannot update an SGLang engine on several hosts")
    if envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
        raise InvalidError("unset SGLANG_RETURN_ORIGINAL_LOGPROB: jobs need tempered logprobs")
