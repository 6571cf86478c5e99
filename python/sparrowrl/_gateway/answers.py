"""Puts rollouts into the shapes of OpenAI's and vLLM's answers."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparrowrl._gateway.model import ServedModel
from sparrowrl._gateway.requests import Request
from sparrowrl._rollouts import Rollout
from sparrowrl._trainer.groups import Group

Answer = dict[str, Any]


class Answerer:
    """`step_of` gives the step label of a version."""

    def __init__(self, model: ServedModel, step_of: Callable[[int], int]) -> None:
        self._model, self._step_of = model, step_of

    def models(self) -> Answer:
        model = {"id": self._model.name, "object": "model", "created": 0, "owned_by": "sparrow"}
        return {"object": "list", "data": [model | {"max_model_len": self._model.context}]}

    def chat(self, request: Request, groups: Sequence[Group]) -> Answer:
        def own(rollout: Rollout) -> Answer:
            choice = {"logprobs": {"content": self._logprobs(request, rollout)}}
            calling = request.tools and self._model.message_with_calls(
                rollout.prompt_tokens, rollout.completion_tokens, request.tools
            )
            if not calling:
                return choice | {
                    "message": {"role": "assistant", "content": _text(request, rollout)}
                }
            reason = "tool_calls" if rollout.finish_reason == "stop" else rollout.finish_reason
            return choice | {"message": _with_call_ids(calling), "finish_reason": reason}

        return self._answer("chatcmpl", "chat.completion", groups, own)

    def completion(self, request: Request, groups: Sequence[Group]) -> Answer:
        def own(rollout: Rollout) -> Answer:
            lengths = (len(self._model.text_of(token)) for token in rollout.completion_tokens[:-1])
            logprobs = {
                "tokens": [self._name(request, token) for token in rollout.completion_tokens],
                "token_logprobs": rollout.logprobs,
                "text_offset": [0, *itertools.accumulate(lengths)],
                "top_logprobs": None,
            }
            text = _text(request, rollout)
            return {"text": text, "logprobs": logprobs, "prompt_token_ids": rollout.prompt_tokens}

        return self._answer("cmpl", "text_completion", groups, own)

    def generation(self, request: Request, groups: Sequence[Group]) -> Answer:
        def own(rollout: Rollout) -> Answer:
            return {"logprobs": {"content": self._logprobs(request, rollout)}}

        answer = self._answer("generate", "generation", groups, own)
        return answer | {"request_id": answer["id"]}

    def _answer(
        self, prefix: str, kind: str, groups: Sequence[Group], own: Callable[[Rollout], Answer]
    ) -> Answer:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        prompts = [group.rollouts[0].prompt_tokens for group in groups]
        read, made = sum(map(len, prompts)), sum(len(each.completion_tokens) for each in rollouts)
        return {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model.name,
            "prompt_token_ids": prompts[0] if len(prompts) == 1 else None,
            "choices": [
                self._choice(index, each) | own(each) for index, each in enumerate(rollouts)
            ],
            "usage": {
                "prompt_tokens": read,
                "completion_tokens": made,
                "total_tokens": read + made,
            },
        }

    def _choice(self, index: int, rollout: Rollout) -> Answer:
        return {
            "index": index,
            "finish_reason": rollout.finish_reason,
            "token_ids": rollout.completion_tokens,
            "weight_versions": [
                {
                    "version": str(version),
                    "step": self._step_of(version),
                    "start": start,
                    "end": end,
                }
                for version, start, end in rollout.spans
            ],
        }

    def _logprobs(self, request: Request, rollout: Rollout) -> list[Answer]:
        return [
            {
                "token": self._name(request, token),
                "token_id": token,
                "logprob": logprob,
                "bytes": None if request.names_tokens_by_id else self._bytes(token),
                "top_logprobs": [],
            }
            for token, logprob in zip(rollout.completion_tokens, rollout.logprobs, strict=True)
        ]

    def _name(self, request: Request, token: int) -> str:
        return f"token_id:{token}" if request.names_tokens_by_id else self._model.text_of(token)

    def _bytes(self, token: int) -> list[int] | None:
        """None for a token that is only part of a character."""
        text = self._model.text_of(token)
        return None if "\N{REPLACEMENT CHARACTER}" in text else list(text.encode())


def chunks_of(answer: Answer, *, with_usage: bool) -> Iterator[Answer]:
    """A stream's events: each whole choice, and then the usage."""
    common = {key: value for key, value in answer.items() if key not in ("choices", "usage")}
    if common["object"] == "chat.completion":
        common["object"] = "chat.completion.chunk"
    for choice in answer["choices"]:
        if (message := choice.pop("message", None)) is not None:
            # OpenAI's client takes vLLM's fields only from a choice's first event, and would count
            # that event's logprobs twice.
            opening = {key: choice.pop(key) for key in ("token_ids", "weight_versions")}
            opening |= {"index": choice["index"], "delta": {"role": message.pop("role")}}
            yield common | {"choices": [opening | {"finish_reason": None}]}
            for index, call in enumerate(message.get("tool_calls", ())):
                call["index"] = index
            choice["delta"] = message
        yield common | {"choices": [choice]}
    if with_usage:
        yield common | {"choices": [], "usage": answer["usage"]}


def _text(request: Request, rollout: Rollout) -> str:
    """A rollout's text ends with the stop string, and OpenAI's ends before it."""
    stops = () if request.keeps_stop_string else request.jobs[0].stop_strings
    found = (rollout.text.find(each) for each in stops if each in rollout.text)
    return rollout.text[: min(found, default=None)]


def _with_call_ids(parsed: Answer) -> Answer:
    calls = [
        # Mistral's templates take only ids of nine letters and digits.
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
        for function in parsed["tool_calls"]
    ]
    return parsed | {"role": "assistant", "content": parsed.get("content"), "tool_calls": calls}
