"""The model as the gateway knows it: its tokenizer, its limits, and how it writes tool calls."""

import functools
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sparrowrl._errors import InvalidError
from sparrowrl._result_checks import vocabulary_of
from sparrowrl._side_files import load_tokenizer, write_files

_MOST_CACHED_TOKENS = 2**19


class ServedModel:
    """Use it from one thread, since a tokenizer is not thread-safe."""

    def __init__(self, files: Mapping[str, bytes], name: str) -> None:
        if not {"config.json", "tokenizer_config.json"} <= files.keys():
            raise InvalidError("a gateway needs the model's config and tokenizer among its files")
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            self.tokenizer = load_tokenizer(folder)
        config = json.loads(files["config.json"])
        self.name = name
        self.context: int | None = _context_of(config.get("text_config") or config)
        self.vocabulary: int = vocabulary_of(files) or len(self.tokenizer)
        self._model_type = config.get("model_type")
        self.text_of = functools.lru_cache(_MOST_CACHED_TOKENS)(self._decode_one)

    @functools.cached_property
    def response_template(self) -> Any:  # noqa: ANN401
        """The tokenizer's own, or else the one that transformers has for the model's family."""
        if own := getattr(self.tokenizer, "response_template", None):
            return own
        try:
            from transformers.cli.serving.utils import get_response_template
        except ImportError:
            return None
        config: Any = SimpleNamespace(model_type=self._model_type)
        return get_response_template(self.tokenizer, config)

    def message_with_calls(
        self, prompt: Sequence[int], reply: Sequence[int], tools: Sequence[Mapping[str, Any]]
    ) -> dict[str, Any] | None:
        """None if the reply has no tool call, or a malformed one."""
        try:
            message: dict[str, Any] = self.tokenizer.parse_response(
                list(reply), self.response_template, prefix=list(prompt), tools=list(tools)
            )
            calls = [each["function"] for each in message.get("tool_calls") or ()]
            functions = [
                {"name": each["name"], "arguments": _as_text(each.get("arguments", {}))}
                for each in calls
            ]
        # A model in training writes anything, and the parser has no error class of its own.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        if not functions or not all(isinstance(each["name"], str) for each in functions):
            return None
        return message | {"tool_calls": functions}

    def _decode_one(self, token: int) -> str:
        return str(self.tokenizer.decode([token]))


def _context_of(config: Mapping[str, Any]) -> int | None:
    return config.get("max_position_embeddings") or config.get("n_positions")


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
