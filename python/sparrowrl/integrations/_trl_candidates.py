"""Under top-k and top-p, TRL normalises each logprob over the tokens that could have been drawn.

Its own workers send those sets with every token, which a thin link cannot carry. So they are made
here from the trainer's weights, between the model's body and TRL's fused head.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sparrowrl._distribution import cut_off
from sparrowrl._errors import InvalidError
from sparrowrl._weights import unwrap

_LOGITS_AT_ONCE = 2**25
_OTHER_SCALES = ("output_multiplier", "lm_head_multiplier", "logits_scaling")


def supply_candidates(model: nn.Module, temperature: float, top_p: float, top_k: int) -> None:
    bare: Any = unwrap(model)
    config = bare.config.get_text_config()
    if top_p < 1 and any(getattr(config, name, None) not in (None, 1) for name in _OTHER_SCALES):
        raise InvalidError("this model scales its logits, so remote actors need top_p=1.0")
    width = min(top_k, config.vocab_size)
    awaited: list[tuple[Tensor, Tensor]] = []

    def before_the_model(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:  # noqa: ANN401
        if not keywords.get("fused_lm_head") or keywords.get("support_ids") is not None:
            return None
        labels = keywords["shift_labels"]
        awaited[:] = [(labels, labels.new_full((*labels.shape, width + 1), -1))]
        return arguments, keywords | {"support_ids": awaited[0][1]}

    @torch.no_grad()
    def after_the_body(_: nn.Module, __: object, output: Any) -> None:  # noqa: ANN401
        if not awaited:
            return
        labels, support = awaited.pop()
        states, head = output.last_hidden_state[labels >= 0], bare.get_output_embeddings()
        rows = max(_LOGITS_AT_ONCE // config.vocab_size, 1)
        pieces = zip(torch.split(states, rows), torch.split(labels[labels >= 0], rows), strict=True)
        if len(states):
            found = [candidates(head(part.to(head.weight.dtype)), drawn) for part, drawn in pieces]
            support[labels >= 0] = torch.cat(found)

    def candidates(logits: Tensor, drawn: Tensor) -> Tensor:
        logits = logits.float() * (getattr(config, "logit_scale", None) or 1)
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        best = logits.topk(width).indices
        is_cut = cut_off(logits / temperature, top_p, top_k).gather(-1, best)
        # The token that was drawn comes first, whatever these weights make of it.
        return torch.cat(
            [drawn[:, None], best.masked_fill(is_cut | (best == drawn[:, None]), -1)], -1
        )

    model.register_forward_pre_hook(before_the_model, with_kwargs=True)
    bare.base_model.register_forward_hook(after_the_body)
