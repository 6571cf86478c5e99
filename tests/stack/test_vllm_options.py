"""What vLLM's own argument handling makes of an actor's options. No engine is started."""

import subprocess
import sys

import pytest
from test_vllm_families import FAMILIES
from test_vllm_families import make_model as make_family
from vllm.engine import arg_utils
from vllm_lab import make_model

import command
import sparrowrl
import tiny
from sparrowrl.engines._vllm import options

GIB = 1 << 30


class Card:
    """Answers the questions that choose defaults as a GPU would. The CPU answers the rest."""

    def __init__(self, name, gib):
        self._real = options.current_platform
        self.get_device_name = lambda: name
        self.get_device_total_memory = lambda: gib * GIB
        self.is_device_capability = lambda _: False
        self.is_cpu = lambda: False
        self.is_cuda_alike = lambda: True

    def __getattr__(self, name):
        return getattr(self._real, name)


@pytest.fixture
def config_on(tmp_path, monkeypatch):
    def make(model, name="NVIDIA H100", gib=80, **given):
        card = Card(name, gib)
        with monkeypatch.context() as patched:
            patched.setattr(options, "current_platform", card)
            patched.setattr(arg_utils, "current_platform", card)
            return options.make_config(tiny.write_side_files(tmp_path, model), given)

    return make


@pytest.mark.parametrize(
    ("name", "gib", "sequences", "tokens"),
    [("NVIDIA GeForce RTX 4090", 24, 256, 8192), ("NVIDIA H100 80GB HBM3", 80, 1024, 16384)],
)
def test_the_batch_suits_the_card(config_on, name, gib, sequences, tokens):
    config = config_on(make_model("qwen3"), name, gib)
    assert config.scheduler_config.max_num_seqs == sequences
    assert config.scheduler_config.max_num_batched_tokens == tokens


def test_experts_get_the_kernel_that_can_be_patched_unless_the_user_chooses(config_on):
    model = make_model("qwen3_moe")
    assert config_on(model).kernel_config.moe_backend == "triton"
    assert config_on(model, moe_backend="auto").kernel_config.moe_backend == "auto"
    chosen = config_on(model, kernel_config={"moe_backend": "flashinfer_cutlass"})
    assert chosen.kernel_config.moe_backend == "flashinfer_cutlass"
    latent = make_family("deepseek_v3", FAMILIES["deepseek_v3"][0])
    assert config_on(latent).kernel_config.moe_backend == "auto"


def test_a_hybrid_model_needs_no_room_for_every_sequences_state(tmp_path):
    """The CPU platform turns all CUDA graphs off, so this looks at what vLLM is given."""
    tiny.write_side_files(tmp_path, make_family("qwen3_5_text", FAMILIES["qwen3_5_text"][0]))
    model = arg_utils.AsyncEngineArgs(model=str(tmp_path)).create_model_config()
    given = arg_utils.AsyncEngineArgs(str(tmp_path), **options._gpu_defaults(model, {}))
    assert given.compilation_config.cudagraph_mode.name == "PIECEWISE"
    assert not options._gpu_defaults(model, {"max_num_seqs": 64})


def test_the_kv_cache_that_each_update_would_free_is_turned_off(config_on, monkeypatch):
    if not hasattr(arg_utils.EngineArgs, "enable_extensible_kv_cache"):
        pytest.skip("this release has no such cache")
    # Left unset, it is turned off for the CPU's sake, which would prove nothing.
    monkeypatch.setattr(options.VllmConfig, "_resolve_extensible_kv_cache", lambda _: None)
    assert config_on(make_model("qwen3")).cache_config.enable_extensible_kv_cache is False


def test_a_misspelt_option_is_named():
    with pytest.raises(sparrowrl.InvalidError, match="max_num_seq: did you mean max_num_seqs"):
        options.check_options({"max_num_seq": 4})


def test_dockers_shared_memory_is_refused_before_the_hub_is_dialled(monkeypatch):
    monkeypatch.setenv("SPARROW_PYTHON", sys.executable)
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    line = ["unshare", "--mount", "sh", "-c", script, "-", command.SPARROW, "actor"]
    line += ["--hub", "@absent.url", "--engine", "vllm"]
    line += ["--engine-option", "tensor_parallel_size=2"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 1
    assert "needs 256 MiB in /dev/shm, which has 64 MiB free" in done.stderr
