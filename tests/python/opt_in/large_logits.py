"""The loss of a long rollout with a real model's vocabulary. `make test-memory` runs this."""

import pytest

from cli.test_train_head import make_narrow_model, peak_bytes


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_32k_tokens_of_a_150k_vocabulary_take_under_4_gb(family):
    peak = peak_bytes(make_narrow_model(family, 151_936), 32_768)
    print(f"\n{family}: the loss and its gradient peaked at {peak:,} bytes")
    assert peak < 4e9
