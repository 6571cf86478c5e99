"""Splits rollouts into forward passes, and runs one: packed end to end, or else padded."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sparrowrl import InvalidError, Rollout
from sparrowrl._commands.train import head, models, world

_PACKED = "sparrow_packed"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}

_longest_packed: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


def plan(model: Any, rollouts: Sequence[Rollout], tokens: int) -> list[list[int]]:  # noqa: ANN401
    """This rank's passes, as places in `rollouts`. Empty ones make every rank's list as long."""
    limit, switch = _packing_limit(model), models.rope_switch(model.config) or 0
    lengths = [_length(each) for each in rollouts]
    shares: list[list[int]] = [[] for _ in range(world.size())]
    loads = [0] * world.size()
    for place in sorted(range(len(rollouts)), key=lambda n: -lengths[n]):
        rank = loads.index(min(loads))
        shares[rank].append(place)
        loads[rank] += lengths[place]
    plans: list[list[list[int]]] = [[] for _ in shares]
    for share, passes in zip(shares, plans, strict=True):
        # One long rollout would change LongRoPE's frequencies for all in its pass.
        kinds = itertools.groupby(share, lambda n: (lengths[n] <= limit, lengths[n] > switch))
        for (is_packed, _), places in kinds:
            passes += (
                _pack(list(places), lengths, tokens)
                if is_packed
                else _pad_alike(list(places), rollouts, tokens)
            )
    own = plans[world.rank()]
    return own + [[]] * (max(map(len, plans)) - len(own))


@contextmanager
def scoring(
    model: nn.Module, rollouts: Sequence[Rollout], sampling: head.Sampling
) -> Iterator[head.Scores]:
    """The scores of every completion token, one rollout after another. Go backward in the block."""
    _require_known_tokens(model, rollouts)
    if max(map(_length, rollouts)) > _packing_limit(model):
        yield _score_padded(model, rollouts, sampling)
    else:
        with _attending_apart(model):
            yield _score_packed(model, rollouts, sampling)


def _length(rollout: Rollout) -> int:
    """The last token is only predicted."""
    return len(rollout.prompt_tokens) + len(rollout.completion_tokens) - 1


def _pack(longest_first: list[int], lengths: list[int], tokens: int) -> list[list[int]]:
    passes: list[list[int]] = []
    room: list[int] = []
    for place in longest_first:
        at = next((n for n, left in enumerate(room) if left >= lengths[place]), len(room))
        if at == len(room):
            passes.append([])
            room.append(tokens)
        passes[at].append(place)
        room[at] -= lengths[place]
    return passes


def _pad_alike(places: list[int], rollouts: Sequence[Rollout], tokens: int) -> list[list[int]]:
    """Passes of at most `tokens`, padding included. A longer rollout goes alone."""
    passes: list[list[int]] = []
    widths = (0, 0)
    for place in reversed(places):
        prompt, completion = (
            len(rollouts[place].prompt_tokens),
            len(rollouts[place].completion_tokens),
        )
        widths = max(widths[0], prompt), max(widths[1], completion)
        if passes and (len(passes[-1]) + 1) * sum(widths) <= tokens:
            passes[-1].append(place)
        else:
            passes.append([place])
            widths = prompt, completion
    return passes


def _score_padded(model: Any, rollouts: Sequence[Rollout], sampling: head.Sampling) -> head.Scores:  # noqa: ANN401
    device = model.get_input_embeddings().weight.device
    # Prompts are padded on the left, so that all completions start in one column.
    prompts = _pad([rollout.prompt_tokens for rollout in rollouts], "left").to(device)
    completions = _pad([rollout.completion_tokens for rollout in rollouts], "right").to(device)
    tokens = torch.cat([prompts, completions[:, :-1]], dim=1)
    mask = (tokens >= 0).long()
    lengths = torch.tensor([[_length(each)] for each in rollouts], device=device)
    inputs = {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0).minimum(lengths - 1),
    }
    return head.scores_of(completions, model, inputs, sampling)


def _score_packed(model: Any, rollouts: Sequence[Rollout], sampling: head.Sampling) -> head.Scores:  # noqa: ANN401
    tokens, targets, positions = list[int](), list[int](), list[int]()
    for each in rollouts:
        tokens += [*each.prompt_tokens, *each.completion_tokens[:-1]]
        targets += [*[-1] * (len(each.prompt_tokens) - 1), *each.completion_tokens]
        positions += range(_length(each))
    rows = torch.tensor(
        [tokens, targets, positions], device=model.get_input_embeddings().weight.device
    )
    inputs = {
        "input_ids": rows[:1],
        "position_ids": rows[2:],
        "packed_lengths": list(map(_length, rollouts)),
    }
    return head.scores_of(rows[1:2], model, inputs, sampling)


def _attend_apart(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_lengths: list[int],
    **options: Any,  # noqa: ANN401
) -> tuple[Tensor, None]:
    """Each rollout attends alone. A mask over all of them would cost the square of their total."""
    if attention_mask is not None:
        raise TypeError("the model makes a mask of its own")
    split = (torch.split(each, packed_lengths, dim=2) for each in (query, key, value))
    pieces = zip(*split, strict=True)
    attended = [sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in pieces]
    return torch.cat(attended, dim=1), None


AttentionInterface.register(_PACKED, _attend_apart)


@contextmanager
def _attending_apart(model: Any) -> Iterator[None]:  # noqa: ANN401
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, _PACKED  # noqa: SLF001
    try:
        yield
    finally:
        config._attn_implementation = before  # noqa: SLF001


def _packing_limit(model: Any) -> float:  # noqa: ANN401
    """The longest rollout that can be packed, which is 0 for some models. Every rank calls it."""
    if model not in _longest_packed:
        config = model.config.get_text_config()
        # Recurrent and convolving layers would carry one rollout into the next.
        only_attends = (
            config._attn_implementation == "sdpa"  # noqa: SLF001
            and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
            and not any(isinstance(each, nn.Conv1d) for each in model.get_decoder().modules())
        )
        window = getattr(config, "sliding_window", None) or torch.inf
        _longest_packed[model] = window if only_attends and _keeps_rollouts_apart(model) else 0
    return _longest_packed[model]


@torch.no_grad()
def _keeps_rollouts_apart(model: Any) -> bool:  # noqa: ANN401
    """Tries it: a rollout's scores must not depend on the one before it."""
    firsts = [_trial(range(1, 4)), _trial(range(9, 6, -1))]
    second, is_apart = _trial(range(4, 9)), False
    with suppress(TypeError, ValueError, RuntimeError, KeyError), _attending_apart(model):
        one, other = (
            _score_packed(model, [each, second], head.Sampling()).whole[-4:] for each in firsts
        )
        is_apart = torch.allclose(one, other, rtol=0, atol=1e-5)
    return not world.add_up(torch.tensor(int(not is_apart)))


def _trial(tokens: range) -> Rollout:
    first, *rest = tokens
    return Rollout(
        prompt_tokens=[first],
        completion_tokens=rest,
        logprobs=[0.0] * len(rest),
        text="",
        finish_reason="length",
    )


def _require_known_tokens(model: Any, rollouts: Sequence[Rollout]) -> None:  # noqa: ANN401
    """Tokens come from other machines, and on a GPU a bad index ends the process."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    highest = max(max(*each.prompt_tokens, *each.completion_tokens) for each in rollouts)
    if highest >= vocabulary:
        raise InvalidError(f"a rollout has token {highest}, but the model has only {vocabulary}")


def _pad(rows: Sequence[Sequence[int]], side: str) -> Tensor:
    """Pads with -1, which is never a token."""
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
