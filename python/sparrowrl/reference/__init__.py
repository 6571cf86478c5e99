"""The reference trainer: a small task, the GRPO loss, and the policy that it trains."""
