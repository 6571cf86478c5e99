"""Scores a group with TRL's kind of reward functions, and gives it the shape that TRL trains on."""

import asyncio
import dataclasses
import inspect
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import Rollout
from sparrowrl._trainer.groups import Group
from sparrowrl._trainer.rewards import on_a_thread
from sparrowrl.integrations._trl_names import RolloutSample

_SPREAD_FLOOR = 1e-8


async def samples_of(
    group: Group,
    index: int,
    row: Mapping[str, Any],
    reward_funcs: Sequence[Callable[..., Any]],
    version: int,
) -> tuple[list[object], dict[str, object]]:
    """Returns the samples (none if all rewards are equal), and metrics as (sum, count)."""
    completions = [_completion(row["prompt"], each) for each in group.rollouts]
    columns = [await _call(function, group, row, completions) for function in reward_funcs]
    columns.append([each.reward for each in group.rollouts])
    rewards = [_total(parts) for parts in zip(*columns, strict=True)]
    scored = [each for each in rewards if not math.isnan(each)]
    all_equal = len(set(scored)) < 2
    metrics: dict[str, object] = {"frac_zero_std_groups": (float(all_equal), 1.0)}
    if scored:
        metrics["reward"] = (sum(scored), float(len(scored)))
    if all_equal:
        return [], metrics
    mean, spread = statistics.fmean(scored), statistics.pstdev(scored)
    return [
        RolloutSample(
            prompt=row["prompt"],
            completion=completion,
            advantage=0.0 if math.isnan(reward) else (reward - mean) / (spread + _SPREAD_FLOOR),
            model_version=version,
            group_id=index,
            metrics={"reward_trained": reward, "reward_group_std": spread},
            enqueued_at=time.time(),
            **_token_arrays(rollout),
        )
        for rollout, completion, reward in zip(group.rollouts, completions, rewards, strict=True)
    ], metrics


def _completion(prompt: object, rollout: Rollout) -> object:
    if isinstance(prompt, str):
        return rollout.text
    return [{"role": "assistant", "content": rollout.text}]


async def _call(
    function: Callable[..., Any],
    group: Group,
    row: Mapping[str, Any],
    completions: list[object],
) -> list[float | None]:
    count = len(completions)
    arguments = {name: [value] * count for name, value in row.items() if name != "prompt"}
    arguments |= {
        "prompts": [row["prompt"]] * count,
        "completions": completions,
        "completion_ids": [list(each.completion_tokens) for each in group.rollouts],
    }
    result = await asyncio.wrap_future(on_a_thread(lambda: function(**arguments)))
    rewards = list(await result if inspect.iscoroutine(result) else result)
    if len(rewards) != count:
        raise InvalidError(f"{function} gave {len(rewards)} rewards for {count} completions")
    return rewards


def _total(parts: Sequence[float | None]) -> float:
    """None or NaN means that a function does not apply."""
    given = [float(each) for each in parts if each is not None and not math.isnan(each)]
    return sum(given) if given else math.nan


def _token_arrays(rollout: Rollout) -> dict[str, object]:
    prompt = [0] * len(rollout.prompt_tokens)
    length = len(prompt) + len(rollout.completion_tokens)
    arrays: dict[str, object] = {
        "input_ids": np.array([*rollout.prompt_tokens, *rollout.completion_tokens], np.int64),
        "completion_mask": np.array([*prompt, *rollout.loss_mask], np.int64),
        "old_log_probs": np.array([*prompt, *rollout.logprobs], np.float32),
        "sampler_ids": np.zeros((length, 0), np.int64),
        "sampler_log_probs": np.zeros((length, 0), np.float32),
    }
    # No candidate sets come with a rollout, which TRL's releases spell in two ways.
    if any(each.name == "sampling_mask_counts" for each in dataclasses.fields(RolloutSample)):
        counts = np.zeros(length, np.int64)
        return arrays | {"sampling_mask": np.zeros(0, np.int64), "sampling_mask_counts": counts}
    return arrays | {"sampling_mask": [[] for _ in range(length)]}
