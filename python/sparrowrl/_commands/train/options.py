"""The options of `sparrow train`: as flags, and as the keys of a TOML file that flags override."""

from __future__ import annotations

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparrowrl._binding.abi import ENCODINGS
from sparrowrl._commands.console import UsageError, advice, number, positive_number, whole_number
from sparrowrl._commands.train.prompts import PROMPT_COLUMNS
from sparrowrl._commands.train.tables import read_text
from sparrowrl._trainer.rewards import MOST_AT_ONCE, MOST_RETRIES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SAVED_AS = "options.toml"
_REQUIRED = ("model", "dir", "prompts")
_MOST_FILE_BYTES = 1 << 20

logger = logging.getLogger("sparrowrl.train")


@dataclass(frozen=True)
class Option:
    """Without a `metavar` it is on or off. With `many`, argparse's action, it is a list."""

    name: str
    metavar: str | None
    text: str
    parse: Callable[[str], Any] = str
    default: Any = None
    many: str | None = None

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, not {text!r}")
        return text

    return parse


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(found := json.loads(text), dict):
            return found
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(
        f'must be JSON such as {{"enable_thinking": false}}, not {text!r}'
    )


def _failure_choice(text: str) -> str | float:
    try:
        return text if text in ("stop", "drop") else number()(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"must be stop, drop or a number, not {text!r}") from None


_COUNT, _FROM_ZERO, _NOT_NEGATIVE = whole_number(1), whole_number(0), number(0)

# fmt: off
SECTIONS = {
    "the run": (
        Option("model", "NAME", "a Hugging Face name or a model folder"),
        Option("dir", "DIR", "the folder for checkpoints and logs", Path),
        Option("hub", "URL", "the hub's trainer URL, or @FILE (default: $SPARROW_HUB)"),
        Option("steps", "N", "the step to stop at (default: one pass over the prompts)", _COUNT),
        Option("save-every", "N", "steps between checkpoints", _COUNT, 20),
        Option("keep-checkpoints", "N", "how many of the newest to keep", _COUNT, 2),
        Option("seed", "N", "for the prompts' order and the samples", _FROM_ZERO, 0),
        Option("encoding", "NAME", "adaptive, varint or dense", _one_of(*ENCODINGS), "adaptive"),
        Option("timeout", "SECONDS", "the longest wait (default: an hour, and four for a batch)",
               positive_number),
        Option("job-deadline", "SECONDS", "the longest that a job may run (default: an hour)",
               positive_number),
        Option("max-attempts", "N", "failures before a prompt is dropped (default: 3)", _COUNT),
        Option("task", "NAME", "use only the actors that run this --task or --rollout"),
    ),
    "prompts": (
        Option("prompts", "SOURCE", "JSON Lines, JSON, CSV, Parquet, or a data set"),
        Option("subset", "NAME", "the data set's configuration"),
        Option("split", "NAME", "the data set's split (default: train)"),
        Option("prompt-column", "NAME",
               f"the prompts (default: the first of {', '.join(PROMPT_COLUMNS)})"),
        Option("reply-is-answer", None, "take a chat's last reply out of it, as its answer"),
        Option("system", "TEXT", "a system message for the prompts that have none"),
        Option("raw", None, "continue text prompts as they are, with no chat template"),
        Option("tools", "FILE", "a JSON list of tools, for the chat template"),
        Option("chat-template-kwargs", "JSON", "arguments for the chat template", _json_object),
        Option("new-prompts", None, "resume although the prompts or --seed have changed"),
    ),
    "rewards": (
        Option("reward", "NAME", "math or module:function, each with an optional =WEIGHT "
               "(default: the actors send rewards)", many="append"),
        Option("answer-column", "NAME", "the right answers, for --reward math (default: answer)"),
        Option("reward-concurrency", "N", "calls of each function at once (default: 1, or 128 if "
               "it is async)", whole_number(1, MOST_AT_ONCE)),
        Option("reward-timeout", "SECONDS", "the longest call", positive_number),
        Option("reward-retries", "N", "more tries for a call", whole_number(0, MOST_RETRIES), 0),
        Option("reward-failure", "CHOICE", "stop, drop the group, or a number to use instead",
               _failure_choice, "stop"),
        Option("length-penalty-tokens", "N", "penalise the last N of --max-new-tokens", _COUNT),
        Option("length-penalty", "X", "what all of those tokens cost", positive_number, 1.0),
    ),
    "sampling": (
        Option("batch-size", "N", "prompts a step", _COUNT, 64),
        Option("group", "N", "samples a prompt", whole_number(2), 8),
        Option("max-new-tokens", "N", "the longest completion", _COUNT, 1024),
        Option("temperature", "T", "for sampling", positive_number, 1.0),
        Option("top-p", "P", "sample from the likeliest tokens with this mass", number(0, 1), 1.0),
        Option("top-k", "N", "sample from the N likeliest tokens; 0 is all", _FROM_ZERO, 0),
        Option("stop", "TEXT", "end a sample after any of these", many="extend"),
        Option("stop-tokens", "ID", "end a sample at any of these", _FROM_ZERO, many="extend"),
        Option("max-lag", "N", "how many versions old a sample may be", _FROM_ZERO, 1),
        Option("mean-lag", "N", "below --max-lag: train on the first groups to finish", _FROM_ZERO),
        Option("in-flight", None, "let actors take a version in the middle of a rollout"),
        Option("quantize", "FORMAT", "fp8, int8 or none: what the actors run",
               _one_of("fp8", "int8", "none")),
        Option("skip-uniform", None, "replace the groups whose rewards are all equal"),
    ),
    "learning": (
        Option("algorithm", "NAME", "grpo, rloo or opo", _one_of("grpo", "rloo", "opo"), "grpo"),
        Option("lr", "RATE", "AdamW's learning rate (default: 1e-6, or 1e-5 with LoRA)",
               positive_number),
        Option("warmup-steps", "N", "steps in which the rate rises to --lr", _FROM_ZERO, 0),
        Option("lr-decay", "NAME", "none, linear or cosine, to zero after the last step",
               _one_of("none", "linear", "cosine"), "none"),
        Option("weight-decay", "X", "AdamW's, for matrices", _NOT_NEGATIVE, 0.0),
        Option("kl", "X", "the weight of the KL to the starting model", _NOT_NEGATIVE, 0.0),
        Option("clip-low", "X", "the ratio is clipped at 1 - X; 0.65 in 8 bits", number(0, 1), 0.2),
        Option("clip-high", "X", "and at 1 + X; 2 in 8 bits", _NOT_NEGATIVE, 0.2),
        Option("average", "NAME", "of the loss: token, sequence or constant",
               _one_of("token", "sequence", "constant"), "token"),
        Option("mini-batches", "N", "split each batch into N updates", _COUNT, 1),
        Option("iterations", "N", "go over each batch N times", _COUNT, 1),
        Option("lora-rank", "N", "train LoRA adapters of this rank", whole_number(1, 4096)),
        Option("lora-alpha", "X", "their scale times the rank (default: twice the rank)",
               positive_number),
        Option("lora-targets", "NAME", "their layers (default: the linear ones)", many="extend"),
        Option("micro-batch-tokens", "N", "tokens a pass, on each rank", _COUNT, 4096),
        Option("recompute", None, "save memory by computing each layer again in the backward pass"),
        Option("precision", "NAME", "bf16 or fp32 (default: bf16 on a GPU)",
               _one_of("bf16", "fp32")),
    ),
    "watching": (
        Option("eval-prompts", "SOURCE", "held-out prompts, laid out as --prompts"),
        Option("eval-split", "NAME", "the held-out split of that data set, or of --prompts"),
        Option("eval-every", "N", "steps between evaluations (default: --save-every)", _COUNT),
        Option("eval-group", "N", "samples for each held-out prompt", _COUNT, 1),
        Option("eval-temperature", "T", "0 is greedy", _NOT_NEGATIVE, 0.0),
        Option("samples", "N", "groups a step to write to samples.jsonl", _FROM_ZERO, 1),
        Option("tensorboard", None, "also log to DIR/tensorboard"),
        Option("wandb", "PROJECT", "also log to Weights & Biases"),
    ),
}
# fmt: on
_BY_NAME = {option.name: option for section in SECTIONS.values() for option in section}
# Rounding to 8 bits moves the ratio five times as far as a step of lag does. The usual bounds would
# then drop a tenth of the tokens, and those with the largest gradients.
_QUANTIZED_DEFAULTS = {"clip_low": 0.65, "clip_high": 2.0}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of these options, which flags override"
    )
    for title, options in SECTIONS.items():
        section = parser.add_argument_group(title)
        for each in options:
            how: dict[str, Any] = {"metavar": each.metavar, "type": each.parse}
            if each.metavar is None:
                how = {"action": argparse.BooleanOptionalAction}
            elif each.many:
                how |= {"action": each.many, "nargs": "+"}
            text = each.text + ("" if each.default is None else f" (default: {each.default})")
            section.add_argument(f"--{each.name}", help=text, default=argparse.SUPPRESS, **how)


def resolve(given: argparse.Namespace) -> argparse.Namespace:
    """Every option: from its flag, or else from the file, or else its default."""
    values = {each.key: each.default if each.metavar else False for each in _BY_NAME.values()}
    flags = dict(vars(given))
    if "reward" in flags:
        *replaced, flags["reward"] = flags["reward"]
        if replaced:
            logger.warning("only the last --reward counts: to add rewards up, write --reward A B")
    chosen = (_read(given.config) if given.config else {}) | flags
    if chosen.get("quantize") == "none":
        del chosen["quantize"]
    values |= (_QUANTIZED_DEFAULTS if "quantize" in chosen else {}) | chosen
    if values["quantize"] and any(values[n] < wide / 2 for n, wide in _QUANTIZED_DEFAULTS.items()):
        logger.warning(
            "in 8 bits, so narrow a clip slows learning: try --clip-low 0.65 --clip-high 2"
        )
    if missing := [f"--{name}" for name in _REQUIRED if values[name] is None]:
        raise UsageError(f"the following arguments are required: {', '.join(missing)}")
    return argparse.Namespace(**values)


def as_table(flags: argparse.Namespace) -> dict[str, Any]:
    """The options that are set. A URL holds a token, so only a hub's @FILE is among them."""
    values = {name: getattr(flags, option.key) for name, option in _BY_NAME.items()}
    values |= {"dir": str(flags.dir), "hub": flags.hub if str(flags.hub).startswith("@") else None}
    return {name: value for name, value in values.items() if value is not None}


def as_toml(flags: argparse.Namespace) -> str:
    # But for one control character, JSON's text, numbers and lists are also TOML's.
    plain = {n: json.dumps(v) if isinstance(v, dict) else v for n, v in as_table(flags).items()}
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in plain.items())
    return "".join(lines).replace("\x7f", "\\u007f")


def _read(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, _MOST_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    values = {}
    for key, value in _flattened(table):
        if (option := _BY_NAME.get(_name_of(key))) is None:
            raise UsageError(
                f"{path} has no option {key}: {advice(_name_of(key), _BY_NAME, 'train')}"
            )
        if option.key in values:
            raise UsageError(f"{path} sets {option.name} twice")
        try:
            values[option.key] = _from_toml(option, value)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{path}: {key} {error}") from None
    return values


def _name_of(key: str) -> str:
    return key.strip("-").replace("_", "-").lower()


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Sections only group the keys for the reader."""
    for key, value in table.items():
        if isinstance(value, dict) and _name_of(key) != "chat-template-kwargs":
            yield from _flattened(value)
        else:
            yield key, value


def _from_toml(option: Option, value: Any) -> Any:  # noqa: ANN401
    if option.metavar is None:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"must be true or false, not {value!r}")
        return value
    if isinstance(value, dict):
        value = json.dumps(value, default=str)
    items = value if option.many and isinstance(value, list) else [value]
    if wrong := [each for each in items if type(each) not in (str, int, float)]:
        raise argparse.ArgumentTypeError(f"must be text or a number, not {wrong[0]!r}")
    parsed = [option.parse(str(each)) for each in items]
    return parsed if option.many else parsed[0]
