"""Turns the body of each route's request into jobs.

Prompts are tokenized here, so that a bad one gets its error at once and costs no actor an attempt.
"""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sparrowrl._gateway.model import ServedModel
from sparrowrl._gateway.options import Options, Refusal, cannot_honour
from sparrowrl._rollouts import Job
from sparrowrl.engines._prompts import tokenize

MOST_CHOICES = 128
_MOST_TOKENS = 2**31 - 1
# vLLM samples at no lower one, and far lower ones overflow in any engine.
_LEAST_TEMPERATURE = 0.01
_COMPLETION_TOKENS = 16
_TOKENS_IN_AN_UNKNOWN_CONTEXT = 4096


@dataclass(frozen=True, kw_only=True)
class Request:
    """`tools` are those whose calls are to be read from the replies."""

    jobs: Sequence[Job]
    conversation: str | None
    streams: bool
    streams_usage: bool
    keeps_stop_string: bool
    names_tokens_by_id: bool
    tools: Sequence[Mapping[str, Any]] = ()


def read_chat(body: Mapping[str, Any], model: ServedModel) -> Request:
    options = Options(body)
    messages, tools = options.require("messages", list), options.take("tools", list, default=[])
    choice = options.take("tool_choice", str, dict, default="auto")
    if choice not in ("auto", "none"):
        raise cannot_honour("tool_choice", choice)
    options.take("logprobs", bool)
    limit = options.count("max_tokens", 1, _MOST_TOKENS)
    job = _sampling(options, options.count("max_completion_tokens", 1, _MOST_TOKENS, limit), model)
    job = _with(job, "tools", tools=tools)
    arguments = options.take("chat_template_kwargs", dict, default={})
    job = _with(job, "chat_template_kwargs", chat_template_kwargs=arguments)
    request = _answering(options)
    options.finish()

    if job.tools and "tools" not in str(model.tokenizer.chat_template):
        raise Refusal("tools: this model's chat template would not show them to it", "tools")
    called = job.tools if choice == "auto" else ()
    _require_plain_tools(called, model)
    with _blaming("messages"):
        job = replace(job, prompt=[_for_the_template(each, model) for each in messages])
    return replace(request, jobs=[_tokenized(job, "messages", model)], tools=called)


def read_completion(body: Mapping[str, Any], model: ServedModel) -> Request:
    options = Options(body)
    given = options.require("prompt", str, list)
    prompts = given if isinstance(given, list) and isinstance(given[0], str | list) else [given]
    _take_logprobs(options)
    job = _sampling(
        options, options.count("max_tokens", 1, _MOST_TOKENS, _COMPLETION_TOKENS), model
    )
    request = _answering(options)
    options.finish()
    if len(prompts) * job.samples > MOST_CHOICES:
        raise Refusal(f"n times the number of prompts must be at most {MOST_CHOICES}", "prompt")
    jobs = [_with(job, "prompt", prompt=_without_messages(each, "prompt")) for each in prompts]
    if body.get("seed") is None:
        jobs = [replace(each, seed=secrets.randbits(63)) for each in jobs]
    return replace(request, jobs=[_tokenized(each, "prompt", model) for each in jobs])


def read_generation(body: Mapping[str, Any], model: ServedModel) -> Request:
    options = Options(body)
    tokens = _without_messages(options.require("token_ids", list), "token_ids")
    sampling = Options(options.take("sampling_params", dict, default={}))
    _take_logprobs(sampling)
    # The first two shape text, and the third the experts' routes. This answer has neither.
    sampling.take("skip_special_tokens", bool)
    sampling.take("detokenize", bool)
    sampling.take("routed_experts_prompt_start", int)
    job = _sampling(sampling, sampling.count("max_tokens", 1, _MOST_TOKENS), model)
    request = _answering(options)
    sampling.finish()
    options.finish()
    job = _tokenized(_with(job, "token_ids", prompt=tokens), "token_ids", model)
    return replace(request, jobs=[job], names_tokens_by_id=True)


def _sampling(options: Options, limit: int | None, model: ServedModel) -> Job:
    job = Job(
        prompt="",
        samples=options.count("n", 1, MOST_CHOICES, 1),
        max_new_tokens=limit or model.context or _TOKENS_IN_AN_UNKNOWN_CONTEXT,
        seed=options.take("seed", int, default=secrets.randbits(63)) % 2**63,
    )
    job = _with(job, "temperature", temperature=options.take("temperature", float, default=1.0))
    if 0 < job.temperature < _LEAST_TEMPERATURE:
        raise Refusal(f"temperature must be 0, or at least {_LEAST_TEMPERATURE}", "temperature")
    job = _with(job, "top_p", top_p=options.take("top_p", float, default=1.0))
    job = _with(job, "top_k", top_k=max(options.count("top_k", -1, _MOST_TOKENS, 0), 0))
    stop = options.take("stop", str, list) or []
    job = _with(job, "stop", stop_strings=[stop] if isinstance(stop, str) else stop)
    job = _with(job, "stop_token_ids", stop_tokens=options.take("stop_token_ids", list, default=[]))
    if max(job.stop_tokens, default=0) >= model.vocabulary:
        raise Refusal(f"stop_token_ids must be below {model.vocabulary}", "stop_token_ids")
    return job


def _take_logprobs(options: Options) -> None:
    """Clients send 1 for the sampled token's logprob. A job brings back no other token's."""
    if (count := options.take("logprobs", int, bool, default=0)) not in (0, 1):
        raise cannot_honour("logprobs", count)


def _answering(options: Options) -> Request:
    stream = Options(options.take("stream_options", dict, default={}))
    request = Request(
        jobs=(),
        conversation=options.take("prompt_cache_key", str),
        streams=options.take("stream", bool, default=False),
        streams_usage=stream.take("include_usage", bool, default=False),
        keeps_stop_string=options.take("include_stop_str_in_output", bool, default=False),
        names_tokens_by_id=options.take("return_tokens_as_token_ids", bool, default=False),
    )
    stream.take("include_obfuscation", bool)
    stream.finish()
    return request


def _require_plain_tools(tools: Sequence[Mapping[str, Any]], model: ServedModel) -> None:
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise Refusal(f"tools[{index}] must be a function with a name", f"tools[{index}]")
        if function.get("strict"):
            raise cannot_honour(f"tools[{index}].function.strict", True)
    if tools and model.response_template is None:
        raise Refusal(
            "tools: transformers cannot read this model's calls. Set its tokenizer's "
            'response_template, or send tool_choice="none" and read them from the text',
            "tools",
        )


def _for_the_template(message: object, model: ServedModel) -> Any:  # noqa: ANN401
    """OpenAI's calls have their arguments as text, and chat templates take them as data."""
    if not isinstance(message, dict):
        raise ValueError("a message must be an object with a role and content")
    message = {key: value for key, value in message.items() if value is not None}
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if message.get("role") == "developer" and "developer" not in str(model.tokenizer.chat_template):
        message["role"] = "system"
    try:
        for call in message.get("tool_calls", ()):
            if isinstance(arguments := call["function"].get("arguments"), str):
                call["function"]["arguments"] = json.loads(arguments or "{}")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("a tool call must have a function whose arguments are JSON") from None
    return message


def _without_messages(prompt: Any, option: str) -> Any:  # noqa: ANN401
    if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) == {int}):
        return prompt
    raise Refusal(f"{option} has something that is neither text nor a list of token ids", option)


def _tokenized(job: Job, option: str, model: ServedModel) -> Job:
    with _blaming(option):
        tokens = tokenize(model.tokenizer, job, model.vocabulary)
    if model.context is not None and len(tokens) >= model.context:
        # Clients look for OpenAI's wording and code.
        raise Refusal(
            f"{option}: this model's maximum context length is {model.context} tokens, "
            f"and the prompt has {len(tokens)}",
            option,
            code="context_length_exceeded",
        )
    return replace(job, prompt=tokens, tools=(), chat_template_kwargs={})


def _with(job: Job, option: str, **change: Any) -> Job:  # noqa: ANN401
    with _blaming(option):
        return replace(job, **change)


@contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = (
            str(error).replace("stop_strings", "stop").replace("stop_tokens", "stop_token_ids")
        )
        raise Refusal(
            message if message.startswith(option) else f"{option}: {error}", option
        ) from None
