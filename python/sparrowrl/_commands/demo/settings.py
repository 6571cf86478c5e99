"""Sized so that the demo takes a few minutes on two cores."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK_MODEL = "distilbert/distilgpt2"
DEFAULT_STEPS = 12
PROMPTS_PER_STEP = 4
SAMPLES_PER_PROMPT = 8
# How long the killed actor's jobs wait for it to come back.
LEASE_SECONDS = 3.0
