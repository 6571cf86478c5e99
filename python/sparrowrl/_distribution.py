"""The distribution that a job's tokens are drawn from. Engines and trainers must agree on it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_FIRST_NUCLEUS = 256
_SORTED_AT_ONCE = 2**24


def token_logprobs(
    logits: Tensor, tokens: Tensor, *, temperature: float = 1.0, top_p: float = 1.0, top_k: int = 0
) -> Tensor:
    """The logprob of each of `tokens`, as an actor with these `logits` would have reported it.

    `logits` has one more dimension than `tokens`, the vocabulary. A token that newer weights would
    cut off is kept, so that its logprob stays finite.
    """
    scaled = logits.float() / (temperature or 1)
    if temperature and (top_p < 1 or top_k):
        cut = cut_off(scaled, top_p, top_k).scatter_(-1, tokens[..., None], False)
        scaled = scaled.masked_fill(cut, -float("inf"))
    return scaled.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def cut_off(scaled: Tensor, top_p: float, top_k: int) -> Tensor:
    """True for the tokens that are never drawn. Those that tie with a kept one are kept."""
    import torch

    rows = scaled.detach().flatten(0, -2)
    pieces = torch.split(rows, max(_SORTED_AT_ONCE // rows.shape[-1], 1))
    least = torch.cat([_least_kept(piece, top_p, top_k) for piece in pieces])
    return (rows < least).view(scaled.shape)


def _least_kept(rows: Tensor, top_p: float, top_k: int) -> Tensor:
    most = min(top_k or rows.shape[-1], rows.shape[-1])
    if top_k:
        least = rows.topk(most).values[:, -1:]
        if top_p == 1:
            return least
        rows = rows.masked_fill(rows < least, -float("inf"))
    total = rows.logsumexp(-1, keepdim=True)
    # A nucleus is seldom large, so sort only as much of the vocabulary as it takes.
    count = min(_FIRST_NUCLEUS, most)
    while True:
        best = rows.topk(count).values
        is_short = (best - total).exp().cumsum(-1) < top_p
        if count == most or not is_short[:, -1].any():
            return best.gather(-1, is_short.sum(-1, keepdim=True).clamp(max=count - 1))
        count = min(16 * count, most)
