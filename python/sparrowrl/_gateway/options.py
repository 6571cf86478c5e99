"""Reads a request's options. Each is honoured, or harmless, or refused by name."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

# The values at which an option that a job cannot carry asks for nothing.
_NEUTRAL: Mapping[str, Collection[object]] = {
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "frequency_penalty": [0],
    "ignore_eos": [False],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
    "presence_penalty": [0],
    "priority": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "skip_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "top_logprobs": [0],
}
# These change nothing that is sampled, or ask for what every answer has anyway.
_HARMLESS = {
    "cache_salt",
    "metadata",
    "model",
    "request_id",
    "return_token_ids",
    "return_weight_versions",
    "safety_identifier",
    "service_tier",
    "user",
}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Refusal(Exception):
    """Becomes an error in OpenAI's form. `option` is the one at fault."""

    def __init__(
        self, message: str, option: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.option, self.status, self.code = option, status, code


class Options:
    """Each option is taken once, and finish() refuses those that are left. Null means absent."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in given.items() if value is not None}

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:  # noqa: ANN401
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if type(value) in kinds or (type(value) is int and float in kinds):
            return value
        expected = " or ".join(_KINDS[kind] for kind in kinds)
        raise Refusal(f"{name} must be {expected}, not {reprlib.repr(value)}", name)

    def require(self, name: str, *kinds: type) -> Any:  # noqa: ANN401
        if not (value := self.take(name, *kinds)):
            raise Refusal(f"{name} is missing or empty", name)
        return value

    def count(self, name: str, least: int, most: int, default: int | None = None) -> Any:  # noqa: ANN401
        value = self.take(name, int, default=default)
        if value is not None and not least <= value <= most:
            raise Refusal(f"{name} must be from {least} to {most}, not {reprlib.repr(value)}", name)
        return value

    def finish(self) -> None:
        for name, value in self._left.items():
            if name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
                raise cannot_honour(name[:100], value)


def cannot_honour(name: str, value: object) -> Refusal:
    return Refusal(f"the actors cannot honour {name}={reprlib.repr(value)}", name)
