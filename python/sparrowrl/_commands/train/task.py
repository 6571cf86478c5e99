"""What a run asks of the model: its prompts, how they are sampled, and its rewards."""

from __future__ import annotations

import functools
import inspect
import json
import logging
import traceback
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from sparrowrl import Group, InvalidError, Job, Reward, Rollout, SparrowError
from sparrowrl._commands.console import UsageError, number
from sparrowrl._commands.train.prompts import ANSWER_COLUMNS, Prompts
from sparrowrl._commands.train.tables import read_text
from sparrowrl._loading import load_function, require_packages
from sparrowrl._trainer.evaluation import MOST_EVALUATED
from sparrowrl._trainer.rewards import is_async

_MOST_TOOL_BYTES = 4 << 20

logger = logging.getLogger("sparrowrl.train")


class Task:
    """`sampling` has the arguments that training and evaluation share."""

    def __init__(self, flags: Namespace) -> None:
        weights = dict(map(_weighted, flags.reward or ()))
        if len(weights) < len(flags.reward or ()):
            raise UsageError("--reward names a function twice")
        if "math" in weights:
            require_packages("--reward math", "math_verify", extra="train")
        self.sampling: dict[str, Any] = {
            "max_new_tokens": flags.max_new_tokens,
            "top_p": flags.top_p,
            "top_k": flags.top_k,
            "stop_strings": flags.stop or (),
            "stop_tokens": flags.stop_tokens or (),
            "tools": _read_tools(flags.tools) if flags.tools else (),
            "chat_template_kwargs": flags.chat_template_kwargs or {},
        }
        try:
            self._template = Job(prompt="", samples=1, seed=0, **self.sampling)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if any("\\n" in each for each in flags.stop or ()):
            logger.warning("--stop has a backslash and an n: a line break is $'\\n' in bash")
        answer_column = flags.answer_column if flags.answer_column != "answer" else None
        read = functools.partial(
            Prompts,
            column=flags.prompt_column,
            answer_column=(answer_column or ANSWER_COLUMNS) if "math" in weights else None,
            reply_is_answer=flags.reply_is_answer,
            system=flags.system,
            raw=flags.raw,
        )
        self.prompts = read(flags.prompts, subset=flags.subset, split=flags.split, seed=flags.seed)
        self.held_out = None
        if flags.eval_prompts or flags.eval_split:
            source = flags.eval_prompts or flags.prompts
            subset = flags.subset if source == flags.prompts else None
            self.held_out = read(source, subset=subset, split=flags.eval_split)
            _check_held_out(self.held_out, self.prompts)
        self._flags, self._weights = flags, weights
        self._loaded = {name: load_function(name) for name in weights if name != "math"}
        for name, function in self._loaded.items():
            _require_two_arguments(name, function)

    def fit_to(self, tokenizer: Any, config: Any) -> None:  # noqa: ANN401
        """Checks what needs the model's tokenizer and config, but not its weights."""
        self._tokenizer, self.has_chat_template = tokenizer, bool(tokenizer.chat_template)
        vocabulary = config.get_text_config().vocab_size
        if (token := max(self._template.stop_tokens, default=0)) >= vocabulary:
            raise InvalidError(
                f"--stop-tokens: token {token} is not among the model's {vocabulary}"
            )
        for prompts in filter(None, (self.prompts, self.held_out)):
            prompts.fit_to(tokenizer, config.get_text_config(), self._template)

    def rewards(self, prompts: Prompts) -> list[Reward]:
        flags, rewards = self._flags, []
        short = [name.rpartition(":")[2] for name in self._weights]
        for (name, weight), label in zip(self._weights.items(), short, strict=True):
            on_failure: Any = "raise" if flags.reward_failure == "stop" else flags.reward_failure
            if name == "math":
                from sparrowrl._commands.train import maths

                # math-verify bounds its own time, with signals that only the main thread gets.
                function = functools.partial(maths.reward, prompts.answer_of, self._tokenizer)
                reward = Reward(_naming_failures(function), name=name)
            else:
                reward = Reward(
                    _naming_failures(self._loaded[name]),
                    name=label if short.count(label) == 1 else name,
                    concurrency=flags.reward_concurrency,
                    timeout=flags.reward_timeout,
                    retries=flags.reward_retries,
                )
            rewards.append(replace(reward, weight=weight, on_failure=on_failure))
        return rewards


def _weighted(text: str) -> tuple[str, float]:
    name, weight = text, 1.0
    if "=" in text.rpartition(":")[2]:
        name, _, given = text.rpartition("=")
        try:
            weight = number()(given)
        except ArgumentTypeError:
            raise UsageError(f"the weight of --reward {name} is a number, not {given!r}") from None
    if name != "math" and ":" not in name:
        raise UsageError(f"--reward is math or module:function, not {name!r}")
    return name, weight


def _read_tools(path: str) -> Any:  # noqa: ANN401
    try:
        return json.loads(read_text(path, _MOST_TOOL_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidError(f"{path} is not valid JSON: {error}") from None


def _check_held_out(held_out: Prompts, trained: Prompts) -> None:
    if len(held_out) > MOST_EVALUATED:
        raise InvalidError(
            f"there are {len(held_out):,} held-out prompts, of {MOST_EVALUATED:,} at most"
        )
    kept = {repr(row["prompt"]) for row in held_out.rows}
    if shared := kept.intersection(repr(row["prompt"]) for row in trained.rows):
        logger.warning("%d of the held-out prompts are also trained on", len(shared))


def _require_two_arguments(name: str, function: Callable[..., Any]) -> None:
    try:
        with suppress(ValueError):  # It has no signature to read.
            bound = inspect.signature(function, follow_wrapped=False).bind(None, None)
            if "completions" in bound.arguments:
                logger.warning(
                    "the reward %s looks like one of TRL's, but gets a group and one rollout", name
                )
    except TypeError:
        raise InvalidError(
            f"the reward {name} must take two arguments: a group and a rollout"
        ) from None


def _naming_failures(function: Callable[..., Any]) -> Callable[[Group, Rollout], Any]:
    def plain(group: Group, rollout: Rollout) -> Any:  # noqa: ANN401
        with _naming(group, rollout):
            return function(group, rollout)

    async def awaited(group: Group, rollout: Rollout) -> Any:  # noqa: ANN401
        with _naming(group, rollout):
            return await function(group, rollout)

    return awaited if is_async(function) else plain


@contextmanager
def _naming(group: Group, rollout: Rollout) -> Iterator[None]:
    try:
        yield
    except SparrowError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise InvalidError(
            f"the reward raised {error!r} at {place.filename}:{place.lineno}, for the prompt "
            f"{group.prompt!r:.200} and the completion {rollout.text!r:.200}"
        ) from error
