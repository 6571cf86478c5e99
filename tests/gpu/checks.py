"""What a run of the main job must show. Nothing here uses Sparrow's digests or codec."""

import torch
from safetensors import safe_open

# In nats a token. Rounding to bf16 gives far less, and a model with other weights far more.
MAX_LOGPROB_GAP = 0.1
MAX_FP8_GAP = 0.3


def require_same_bits(masters_file, engine_file):
    """The engine's tensors must be a checkpoint's fp32 masters, rounded to bf16."""
    with safe_open(masters_file, "pt") as masters, safe_open(engine_file, "pt") as engine:
        names = sorted(masters.keys())
        assert names == sorted(engine.keys()), "the engine and the trainer name other tensors"
        differing = [
            name
            for name in names
            if not torch.equal(
                masters.get_tensor(name).bfloat16().view(torch.int16),
                engine.get_tensor(name).flatten().view(torch.int16),
            )
        ]
    assert not differing, f"{len(differing)} of {len(names)} tensors differ: {differing[:5]}"


def require_same_codes(masters_file, engine_file):
    """The engine's FP8 tensors must be the masters in bf16, over the scales that it holds."""
    with safe_open(masters_file, "pt") as masters, safe_open(engine_file, "pt") as engine:
        scaled = [name for name in sorted(masters.keys()) if name.endswith("_proj.weight")]
        assert scaled, "nothing is quantized"
        for name in scaled:
            codes, scales = engine.get_tensor(name), engine.get_tensor(f"{name}_scale").float()
            rows = masters.get_tensor(name).bfloat16().float().view(codes.shape) / scales
            wanted = rows.to(torch.float8_e4m3fn).view(torch.uint8)
            assert torch.equal(wanted, codes.view(torch.uint8)), f"{name} differs"
            largest = rows.abs().amax(1)
            assert ((largest > 448 * 8 / 9.001) & (largest <= 448)).all(), (
                f"{name}'s scales are off"
            )


def require_sound_steps(log, steps, most_gap=MAX_LOGPROB_GAP):
    assert [line["step"] for line in log] == list(range(1, steps + 1)), "steps are missing"
    for line in log:
        [gap] = line["logprob_gaps"].values()
        assert gap < most_gap, f"step {line['step']} has a logprob gap of {gap}"
        assert not line["dropped"], f"step {line['step']} dropped a prompt"
        # Weights that stood still would match without a single patch.
        assert line["gradient_norm"] > 0, f"step {line['step']} had no gradient"
        assert line["share_changed"] > 0, f"step {line['step']} changed no weight"
