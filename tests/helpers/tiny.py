"""Tiny, randomly initialised models with a tokenizer made on the spot: no network needed."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sparrowrl import side_files
from sparrowrl._weights import serving_tensors
from sparrowrl.engines.transformers import TransformersEngine

END = "<|end|>"
CONTEXT = 128
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_DECODER = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
_FAMILY_SETTINGS = {
    "qwen3": _DECODER,
    "llama": _DECODER,
    "qwen3_moe": {
        **_DECODER,
        "moe_intermediate_size": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "gpt2": {},
}
FAMILIES = list(_FAMILY_SETTINGS)


def make_tokenizer():
    """One token for each byte, and one that ends a completion."""
    symbols = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, chat_template=_CHAT_TEMPLATE
    )


def make_model(family="qwen3", *, seed=0, tied=True, **settings):
    """An fp32 model whose weights are exact bf16 values, like a freshly loaded checkpoint's."""
    common = {
        "vocab_size": 257,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": tied,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = AutoConfig.for_model(family, **common | _FAMILY_SETTINGS.get(family, {}) | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model.eval()


def add_lora(model, *, seed=0, **settings):
    """Wraps the model in an adapter that already changes its output, as a trained one would."""
    import peft

    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"], **settings}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.data += 0.02 * torch.randn_like(parameter)
    return wrapped.eval()


def save(model, folder):
    """What transformers and peft alone make of an unsharded model: its bf16 tensors, by name."""
    model = copy.deepcopy(model)
    if hasattr(model, "peft_config"):
        model = model.merge_and_unload()
    model.bfloat16().save_pretrained(folder)
    return load_file(Path(folder, "model.safetensors"))


def make_folder(folder, family="qwen3", *, seed=0, **settings):
    """Saves a whole bf16 model folder and returns its path."""
    make_model(family, seed=seed, **settings).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def write_side_files(folder, model):
    for name, contents in side_files(model, make_tokenizer()).items():
        Path(folder, name).write_bytes(contents)
    return Path(folder)


def make_engine(folder, model):
    """An engine on the CPU that holds the model's serving weights."""
    engine = TransformersEngine(write_side_files(folder, model), device="cpu")
    for each in serving_tensors(model):
        engine._write_tensor(each.name, each.cast())
    return engine
