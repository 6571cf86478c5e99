"""Randomly initialised models of Qwen3's shapes."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_QWEN3 = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128}
_SHAPES = {
    "Qwen3-1.7B": ((2048, 6144, 28, 16), _QWEN3 | {"tie_word_embeddings": True}),
    "Qwen3-8B": ((4096, 12288, 36, 32), _QWEN3 | {"tie_word_embeddings": False}),
    # As above, it has more tokens than the tokenizer knows.
    "tiny": (
        (256, 512, 2, 2),
        _QWEN3 | {"vocab_size": 1024, "num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
}


def make_model(shape, device, dtype, *, seed=0):
    """Made on the device: a CPU would take minutes over the larger ones."""
    sizes, settings = _SHAPES[shape]
    config = Qwen3Config(**dict(zip(_FIELDS, sizes, strict=True)), **settings, eos_token_id=0)
    torch.manual_seed(seed)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)
