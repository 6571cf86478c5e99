"""The families that people train, each as a tiny model of its own architecture."""

import pytest
import torch
import vllm
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from vllm_lab import IN_PLACE, make_rig, nudge

import sparrowrl

pytestmark = pytest.mark.timeout(3600)

TEXT = {
    "vocab_size": 257,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
GROUPED_EXPERTS = EXPERTS | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
QWEN3_5 = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
GEMMA3 = TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 64,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    # The published config has these, and vLLM reads them.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}

# transformers' name for each, its settings, and how versions should reach it.
FAMILIES = {
    "qwen3_5_text": (QWEN3_5, "patched"),
    "qwen3_5_moe_text": (QWEN3_5_MOE, "patched"),
    "qwen3_5": (
        {
            "text_config": QWEN3_5,
            "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
        },
        "patched",
    ),
    "gemma3_text": (GEMMA3, "patched"),
    "gemma3": (
        {
            "text_config": GEMMA3,
            "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
        },
        "patched",
    ),
    "glm4": (TEXT, "patched"),
    "glm4_moe": (TEXT | GROUPED_EXPERTS, "patched"),
    "gpt_oss": (
        TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32},
        "reloaded",
    ),
    "deepseek_v3": (TEXT | GROUPED_EXPERTS | LATENT, "reloaded"),
}


def make_model(family, settings):
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    return kind.from_config(AutoConfig.for_model(family, **settings), dtype=torch.float32).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_two_deltas_equal_a_cold_start(family, tmp_path):
    settings, way = FAMILIES[family]
    model = make_model(family, settings)
    if family == "gpt_oss" and vllm.__version_tuple__ < (0, 35):
        with pytest.raises(sparrowrl.SparrowError, match=r"stale: .* vLLM 0\.35 or later"):
            make_rig(tmp_path, model, **IN_PLACE)
        return
    # Text gives a vision tower no gradient.
    trained = [
        tensor
        for name, tensor in model.state_dict().items()
        if not any(part in name for part in ("visual", "vision", "multi_modal"))
    ]
    with make_rig(tmp_path, model, **IN_PLACE) as rig:
        seen = [rig.probe()]
        for _ in range(2):
            nudge(*trained, share=0.02)
            # However small a tensor is, it changes.
            for tensor in trained:
                tensor.view(-1)[-1] += 0.25
            assert rig.step(model) == way, rig.log
            seen.append(rig.probe())
            assert seen[-1] not in seen[:-1]
        assert seen[-1] == rig.probe_cold()
