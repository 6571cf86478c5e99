"""run.gateway() with the real openai client, a real hub and actors."""

import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest
import torch

import sparrowrl
import tiny
from cluster import wait_for
from command import SPARROW
from sparrowrl._rollouts import ALL_OPTIONS
from sparrowrl._templates import NoRoomError

HELLO = [{"role": "user", "content": "Hello"}]
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    },
}
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}a={{ call.function.arguments.a }}{% endfor %}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/inference/v1/generate": {"token_ids": [5, 6]},
}


class Scripted:
    """An engine that says what the test tells it to, once the test lets it."""

    def __init__(self, tokenizer):
        self.reply, self.jobs, self.may_answer = "Hi", [], threading.Event()
        self.may_answer.set()
        script = self

        class Engine(sparrowrl.Engine):
            job_options = ALL_OPTIONS - {"top_k"}

            def __init__(self, folder):
                pass

            def activate(self, update):
                pass

            def generate(self, job):
                script.jobs.append(job)
                assert script.may_answer.wait(60)
                tokens = tokenizer.encode(script.reply)
                rollout = sparrowrl.Rollout(
                    prompt_tokens=job.prompt,
                    completion_tokens=tokens,
                    logprobs=[-0.5] * len(tokens),
                    text=script.reply,
                    finish_reason="stop",
                )
                return [rollout] * job.samples

        self.engine = Engine


@pytest.fixture
def tokenizer():
    made = tiny.make_tokenizer()
    made.chat_template = TEMPLATE
    return made


@pytest.fixture
def model():
    return tiny.make_model(max_position_embeddings=256)


@pytest.fixture
def run(hub, model, tokenizer):
    options = {"tokenizer": tokenizer, "step": 10, "timeout": 60}
    with sparrowrl.Trainer(hub.trainer_url, model, **options) as opened:
        yield opened


@pytest.fixture
def gateway(run):
    with run.gateway() as opened:
        yield opened


@pytest.fixture
def client(gateway):
    with client_of(gateway) as opened:
        yield opened


@pytest.fixture
def script(add_actor, tokenizer):
    scripted = Scripted(tokenizer)
    add_actor(scripted.engine)
    yield scripted
    scripted.may_answer.set()


def client_of(gateway):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=gateway.url, api_key=gateway.api_key, max_retries=0, timeout=60, http_client=direct
    )


def send(gateway, path, body, method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method, path, data, {"Authorization": f"Bearer {gateway.api_key}"} | headers)
    return connection


def ask(*request, **headers):
    with closing(send(*request, **headers)) as connection:
        answer = connection.getresponse()
        return answer.status, json.load(answer)


def assert_is_the_models(model, prompt, tokens, logprobs, **sampling):
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    own = sparrowrl.token_logprobs(logits, torch.tensor(tokens), **sampling)
    torch.testing.assert_close(own, torch.tensor(logprobs), rtol=0, atol=1e-4)


def test_every_route_gives_the_tokens_logprobs_and_version_of_the_newest_weights(
    run, model, tokenizer, gateway, client, add_actor
):
    add_actor(None)
    assert gateway.url.startswith("http://127.0.0.1:")
    [listed] = client.models.list()
    assert client.models.retrieve(listed.id).max_model_len == 256
    sampling = {"temperature": 0.7, "top_p": 0.9}
    for version in range(2):
        chat = client.chat.completions.create(
            model=listed.id, messages=HELLO, n=2, max_completion_tokens=6, logprobs=True, **sampling
        )
        assert tokenizer.decode(chat.prompt_token_ids).endswith("Hello<|im_start|>assistant\n")
        assert chat.usage.completion_tokens == sum(len(each.token_ids) for each in chat.choices)
        assert chat.choices[0].token_ids != chat.choices[1].token_ids
        for each in chat.choices:
            logprobs = [token.logprob for token in each.logprobs.content]
            assert_is_the_models(model, chat.prompt_token_ids, each.token_ids, logprobs, **sampling)
            assert each.message.content == tokenizer.decode(
                each.token_ids, skip_special_tokens=True
            )
            span = {"version": str(version), "step": 10 + version, "start": 0, "end": len(logprobs)}
            assert each.weight_versions == [span]

        text = client.completions.create(model="any", prompt=["a", [7, 8]], logprobs=1)
        assert [each.prompt_token_ids for each in text.choices] == [tokenizer.encode("a"), [7, 8]]
        for each in text.choices:
            logprobs = each.logprobs.token_logprobs
            assert_is_the_models(model, each.prompt_token_ids, each.token_ids, logprobs)

        body = {"token_ids": [9, 10], "sampling_params": {"max_tokens": 5, "logprobs": 1}}
        [made] = ask(gateway, "/inference/v1/generate", body)[1]["choices"]
        content = made["logprobs"]["content"]
        assert [each["token"] for each in content] == [f"token_id:{n}" for n in made["token_ids"]]
        assert_is_the_models(model, [9, 10], made["token_ids"], [e["logprob"] for e in content])
        assert made["weight_versions"][0]["version"] == str(version)

        model.model.norm.weight.detach()[:8] *= 2
        run.publish()


def test_a_seed_repeats_a_sample_and_no_seed_does_not(client, add_actor):
    add_actor(None)

    def sample(**options):
        choices = client.completions.create(model="m", prompt=["a", "a"], **options).choices
        return [each.token_ids for each in choices]

    assert sample(seed=-3) == sample(seed=-3) != sample(seed=4)
    assert len({tuple(each) for each in sample() + sample()}) == 4


def test_a_tool_is_called_and_its_answer_reaches_the_template(client, script, tokenizer):
    script.reply = 'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 17}}\n</tool_call>'
    [choice] = client.chat.completions.create(model="m", messages=HELLO, tools=[ADD]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Sure.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 17})

    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
    options = {"model": "m", "messages": messages, "tools": [ADD]}
    [unread] = client.chat.completions.create(**options, tool_choice="none").choices
    assert (unread.message.content, unread.message.tool_calls) == (script.reply, None)
    seen = tokenizer.decode(script.jobs[-1].prompt)
    assert seen.startswith("[add]")
    assert "Sure.a=17<|im_start|>tool\n42" in seen


@pytest.mark.parametrize("call", ["{oops", "[1]", '{"name": 3}', '{"arguments": {}}'])
def test_a_malformed_call_comes_as_text(client, script, call):
    script.reply = f"<tool_call>{call}</tool_call>"
    [choice] = client.chat.completions.create(model="m", messages=HELLO, tools=[ADD]).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", script.reply)


@pytest.mark.parametrize(
    ("template", "said"), [(TEMPLATE, "response_template"), ("{{ messages }}", "would not show")]
)
def test_tools_are_refused_for_a_model_that_cannot_use_them(hub, tokenizer, template, said):
    tokenizer.chat_template = template
    with (
        sparrowrl.Trainer(hub.trainer_url, tiny.make_model("llama"), tokenizer=tokenizer) as run,
        client_of(run.gateway()) as client,
        pytest.raises(openai.BadRequestError, match=said),
    ):
        client.chat.completions.create(model="m", messages=HELLO, tools=[ADD])


@pytest.mark.parametrize(("error", "status"), [(NoRoomError, 400), (RuntimeError, 502)])
def test_a_job_that_fails_everywhere_is_not_asked_for_again(client, add_actor, error, status):
    attempts = []

    def rollout(job, sampler):
        attempts.append(job)
        raise error("the cause")

    add_actor(None, rollout=rollout)
    with pytest.raises(openai.APIStatusError, match="the cause") as raised:
        client.with_options(max_retries=2).completions.create(model="m", prompt="a")
    assert (raised.value.status_code, len(attempts)) == (status, 3)


def test_a_stream_adds_up_to_the_whole_answer(client, script):
    script.reply = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    options = {"model": "m", "messages": HELLO, "tools": [ADD], "n": 2}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as stream:
        joined = stream.get_final_completion()
    assert (joined.usage, joined.prompt_token_ids) == (whole.usage, whole.prompt_token_ids)
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.finish_reason, ours.token_ids) == ("tool_calls", theirs.token_ids)
        assert ours.message.tool_calls[0].function.arguments == '{"a": 1}'
        assert ours.logprobs == theirs.logprobs

    script.reply = "one. two"
    chunks = client.completions.create(model="m", prompt="a", stop=[". "], stream=True)
    assert "".join(each.choices[0].text for each in chunks) == "one"


def test_a_killed_actor_is_invisible(hub, run, client, start, add_actor, tokenizer, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time, sparrowrl\n"
        "class Engine(sparrowrl.Engine):\n"
        "    def __init__(self, folder): pass\n"
        "    def activate(self, update): pass\n"
        "    def generate(self, job): print('running', flush=True); time.sleep(600)\n"
    )
    doomed = start(SPARROW, "actor", "--hub", hub.actor_url, "--engine=stuck:Engine", cwd=tmp_path)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(client.chat.completions.create, model="m", messages=HELLO)
        assert doomed.stdout.readline() == "running\n"
        doomed.kill()
        add_actor(Scripted(tokenizer).engine)
        assert asked.result().choices[0].message.content == "Hi"


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_hangs_up_frees_its_job_and_its_place(run, add_actor, tokenizer, stream):
    path = "/v1/completions"
    with run.gateway(max_open_requests=1) as gateway:
        with closing(send(gateway, path, {"prompt": [1], "stream": stream})):
            wait_for(run._singles._open_count, "the job to start")
            status, answer = ask(gateway, path, {"prompt": [2]})
            assert (status, "limit" in answer["error"]["message"]) == (429, True)
        wait_for(lambda: not run._singles._open_count(), "the job to be cancelled")
        script = Scripted(tokenizer)
        add_actor(script.engine)
        assert ask(gateway, path, {"prompt": [3]})[0] == 200
    assert [job.prompt for job in script.jobs] == [(3,)]


def test_closing_the_trainer_ends_open_requests_and_frees_the_port(run, gateway):
    with closing(send(gateway, "/v1/completions", {"prompt": "a"})) as connection:
        wait_for(run._singles._open_count, "the job to start")
        run.close()
        with pytest.raises(ConnectionError):
            connection.getresponse()
    with pytest.raises(ConnectionRefusedError):
        send(gateway, "/v1/models", None, "GET")


def test_each_bad_option_gets_a_400_that_names_it(gateway):
    strict = {"type": "function", "function": {"name": "f", "strict": True}}
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    sampling = [
        *[("n", each) for each in (0, 129, 1.5, True)],
        *[("temperature", each) for each in (-1, 1e-40, "hot", float("nan"), 10**400)],
        *[("stop", each) for each in (3, [""], ["a"] * 65)],
        *[("stop_token_ids", each) for each in ([257], ["a"], [-1])],
        ("top_p", 0),
        ("top_k", -2),
        ("seed", "1"),
        ("max_tokens", 0),
        ("logprobs", 5),
        ("frequency_penalty", 0.5),
        ("logit_bias", {"1": 2}),
        ("ignore_eos", True),
        ("no_such_option", 1),
    ]
    own = {
        "/v1/chat/completions": [
            *[("messages", each) for each in ([], "a", [1], [{}], [picture], [call])],
            ("messages", [{"role": "user", "content": "a" * 300}]),
            ("messages", [{"role": "user", "content": "\ud800"}]),
            *[("tools", each) for each in ([1], [{}], [strict])],
            ("tool_choice", "required"),
            ("top_logprobs", 2),
            ("response_format", {"type": "json_object"}),
            ("chat_template_kwargs", {"tokenize": True}),
        ],
        "/v1/completions": [
            *[("prompt", each) for each in ("", [[]], [257], [-1], HELLO, [1, "a"], ["a"] * 129)],
            ("echo", True),
        ],
        "/inference/v1/generate": [("token_ids", ["a"]), ("token_ids", [1] * 256), ("stream", 1)],
    }
    for path, good in ROUTES.items():
        is_nested = "token_ids" in good
        bodies = [(n, {"sampling_params": {n: v}} if is_nested else {n: v}) for n, v in sampling]
        for name, change in [*bodies, *((name, {name: value}) for name, value in own[path])]:
            status, answer = ask(gateway, path, good | change)
            assert status == 400, (path, change, answer)
            assert answer["error"]["param"].startswith(name), (path, change, answer)
            assert name in answer["error"]["message"], (path, change, answer)


def test_options_that_ask_for_nothing_pass_and_an_engines_lack_is_named(gateway, script):
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "top_k": -1, "user": "u", "audio": None}
    chat = ROUTES["/v1/chat/completions"]
    assert ask(gateway, "/v1/chat/completions", chat | idle | {"return_token_ids": True})[0] == 200
    status, answer = ask(gateway, "/v1/chat/completions", chat | {"top_k": 5})
    assert (status, answer["error"]["param"]) == (400, "top_k")


def test_a_key_is_needed_and_bodies_are_bounded(gateway):
    for key in ("", "Bearer wrong", "Bearer \xe9", f"Basic {gateway.api_key}"):
        assert ask(gateway, "/v1/models", None, "GET", Authorization=key)[0] == 401
        assert ask(gateway, "/v1/completions", {"prompt": "a"}, Authorization=key)[0] == 401
    assert ask(gateway, "/v1/embeddings", {})[0] == 404
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 100_000):
        assert ask(gateway, "/v1/completions", body)[0] == 400
    assert ask(gateway, "/v1/completions", None, **{"Content-Length": str(2**24 + 1)})[0] == 413
    assert ask(gateway, "/v1/completions", iter([b" " * 2**20] * 17))[0] == 413


def test_a_gateway_that_cannot_open_says_why(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            ({"listen": f"127.0.0.1:{taken.getsockname()[1]}"}, "in use"),
            ({"listen": "localhost"}, "HOST:PORT"),
            ({"api_key": ""}, "api_key"),
            ({"max_open_requests": 0}, "max_open_requests"),
        ]:
            with pytest.raises(sparrowrl.InvalidError, match=words):
                run.gateway(**options)


def test_a_gateway_needs_a_tokenizer(hub, clock):
    with (
        sparrowrl.Trainer(hub.trainer_url, clock, files={}) as bare,
        pytest.raises(sparrowrl.InvalidError, match="tokenizer"),
    ):
        bare.gateway()
