"""A model's logprobs of given tokens, with the logits of only a few positions in memory at once.

Model families differ around their head: a bias, a scale, a soft cap, another layer. So each piece
of the logits comes from the model's own forward(), with its body replaced by a stub that returns
hidden states computed earlier.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sparrowrl import InvalidError
from sparrowrl._distribution import cut_off

# A logit costs 12 to 16 bytes in the backward pass, so a piece costs at most 2.2 GB.
LOGITS_AT_ONCE = 2**27
_ENTROPY_LOGITS_AT_ONCE = 2**21


class Sampling(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


class Scores(NamedTuple):
    """For each token. Only `sampled` is after top-k and top-p, and `entropy` has no gradient."""

    sampled: Tensor
    whole: Tensor
    entropy: Tensor


class _Body(NamedTuple):
    """The part of a model that comes before its head, and what that returned."""

    module: nn.Module
    output: Any


def scores_of(
    targets: Tensor, model: nn.Module, inputs: Mapping[str, Any], sampling: Sampling
) -> Scores:
    """`targets` go with the last columns of `inputs`. The flat result omits negative targets."""
    real = targets >= 0

    def score(_: nn.Module, __: object, output: Any) -> Tensor:  # noqa: ANN401
        hooks.close()
        if not finished:
            raise InvalidError(f"cannot tell the head of {type(model).__name__} from its body")
        body = finished[-1]
        states = body.output[0][:, -targets.shape[1] :][real]
        rows = max(LOGITS_AT_ONCE // output.logits.shape[-1], 1)
        split = torch.split(states, rows), torch.split(targets[real], rows)
        *earlier, last = zip(*split, strict=True)
        # The backward pass starts at the last piece, so only the earlier ones are computed twice.
        pieces = [
            checkpoint(_score_piece, model, body, *each, sampling, use_reentrant=False)
            for each in earlier
        ]
        return torch.cat([*pieces, _score_piece(model, body, *last, sampling)])

    finished: list[_Body] = []
    with ExitStack() as hooks:
        for part in _parts_without_head(model):
            noting = part.register_forward_hook(lambda m, _, out: finished.append(_Body(m, out)))
            hooks.enter_context(noting)
        # Scoring ahead of FSDP2's hook keeps all pieces in one pass, with no extra collectives.
        hooks.enter_context(model.register_forward_hook(score, prepend=True))
        columns: Tensor = model(**inputs, logits_to_keep=1, use_cache=False)
    return Scores(columns[:, 0], columns[:, 1], columns[:, 2].detach())


def _parts_without_head(model: Any) -> list[nn.Module]:  # noqa: ANN401
    """Candidates for the body, which is the last to finish. It is not always `base_model`."""
    head = model.get_output_embeddings()
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    return [each for each in parts if head not in each.modules()]


def _score_piece(
    model: nn.Module, body: _Body, states: Tensor, targets: Tensor, sampling: Sampling
) -> Tensor:
    first_field = dataclasses.fields(body.output)[0].name
    with _answering(body.module, dataclasses.replace(body.output, **{first_field: states[None]})):
        # Call forward() directly, since model()'s hooks would start another FSDP2 pass.
        logits = model.forward(input_ids=targets[None], use_cache=False).logits.squeeze(0)
    logits = logits.float()
    logprobs = (logits if sampling.temperature == 1 else logits / sampling.temperature).log_softmax(
        -1
    )
    del logits
    sampled = whole = -nn.functional.nll_loss(logprobs, targets, reduction="none")
    if sampling.top_p < 1 or sampling.top_k:
        # The token was drawn, so it stays even if newer weights would cut it off.
        cut = cut_off(logprobs, sampling.top_p, sampling.top_k).scatter_(1, targets[:, None], False)
        sampled = whole - logprobs.masked_fill(cut, -torch.inf).logsumexp(-1)
    rows = torch.split(logprobs.detach(), max(_ENTROPY_LOGITS_AT_ONCE // logprobs.shape[-1], 1))
    entropy = torch.cat([-each.exp().mul_(each).nansum(-1) for each in rows])
    return torch.stack([sampled, whole, entropy], dim=1)


@contextmanager
def _answering(module: nn.Module, output: object) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own
