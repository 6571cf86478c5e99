"""TRL's own GRPOTrainer, on rollouts that it did not make."""

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer


def make_trainer(model, tokenizer, folder, **settings):
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    plain = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    config = GRPOConfig(
        str(folder), num_generations=2, per_device_train_batch_size=2, **plain | settings
    )
    rows = Dataset.from_list([{"prompt": "unused"}])
    trainer = GRPOTrainer(model, lambda **_: None, config, rows, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def pad(rows, value=0, side="right"):
    return pad_sequence(list(map(torch.as_tensor, rows)), True, value, side)


def inputs_of(rollouts, advantages, tokens):
    """What TRL's generation hands to its loss. `tokens` counts those of the whole batch."""
    return {
        "prompt_ids": pad([each.prompt_tokens for each in rollouts], side="left"),
        "prompt_mask": pad([[1] * len(each.prompt_tokens) for each in rollouts], side="left"),
        "completion_ids": pad([each.completion_tokens for each in rollouts]),
        "completion_mask": pad([[1] * len(each.logprobs) for each in rollouts]),
        "tool_mask": pad([each.loss_mask or [1] * len(each.logprobs) for each in rollouts]),
        "old_per_token_logps": pad([each.logprobs for each in rollouts]).clamp(min=-50),
        "advantages": torch.tensor(advantages, dtype=torch.float32),
        "num_items_in_batch": torch.tensor(float(tokens)),
    }
