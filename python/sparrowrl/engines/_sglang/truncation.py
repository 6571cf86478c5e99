"""Applies top-k and top-p before SGLang samples.

SGLang's own would leave its logprobs those of the whole vocabulary, and takes the two jointly.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from torch import Tensor

from sparrowrl._distribution import cut_off


class Truncation(CustomLogitProcessor):  # type: ignore[misc]
    # It reads no earlier token, so SGLang may overlap its steps.
    supports_uncommitted_output_ids = True

    def __call__(self, logits: Tensor, custom_param_list: Sequence[Mapping[str, Any]]) -> Tensor:
        alike: dict[tuple[float, float, int], list[int]] = {}
        for row, each in enumerate(custom_param_list):
            alike.setdefault((each["temperature"], each["top_p"], each["top_k"]), []).append(row)
        for (temperature, top_p, top_k), rows in alike.items():
            cut = cut_off(logits[rows].float() / temperature, top_p, top_k)
            logits[rows] = logits[rows].masked_fill(cut, -float("inf"))
        return logits
