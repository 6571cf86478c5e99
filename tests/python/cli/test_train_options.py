"""Options from flags and from TOML, and the mistakes that are told before a model loads."""

import argparse
import shutil

import pytest

import command
import tiny
from sparrowrl import InvalidError
from sparrowrl._commands.console import Parser, UsageError
from sparrowrl._commands.train import loop, models, options
from sparrowrl._commands.train.task import Task

CONFIG = """
model = "m"
dir = "run"
prompts = "a.csv"
raw = true

[sampling]
batch_size = 4
top-p = 0.9
stop = ["\\n", 'é\\"']
chat-template-kwargs = { enable_thinking = false }

[learning]
lr = "3e-6"
reward = "math"
"""


def resolve(*words):
    parser = Parser()
    options.add_flags(parser)
    return options.resolve(parser.parse_args(list(map(str, words))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_flags_override_the_file_and_the_saved_file_gives_the_same(tmp_path, encoding):
    (path := tmp_path / "a.toml").write_text(CONFIG, encoding=encoding, newline="\r\n")
    flags = resolve("--config", path, "--batch-size", 2, "--no-raw", "--hub", "sparrow://secret@h")
    assert (flags.batch_size, flags.raw, flags.top_p, flags.lr, flags.group) == (
        2,
        False,
        0.9,
        3e-6,
        8,
    )
    assert (flags.stop, flags.reward) == (["\n", 'é\\"'], ["math"])
    assert flags.chat_template_kwargs == {"enable_thinking": False}
    assert resolve("--config", path, "--stop", "a", "--stop", "b").stop == ["a", "b"]
    path.write_text(options.as_toml(flags))
    assert resolve("--config", path) == argparse.Namespace(**vars(flags) | {"hub": None})


def test_quantizing_widens_only_the_clip_bounds_that_were_not_given(caplog):
    required = "--model=m", "--dir=d", "--prompts=p", "--reward=math"
    assert (resolve(*required).clip_low, resolve(*required).clip_high) == (0.2, 0.2)
    flags = resolve(*required, "--quantize=int8", "--clip-high=0.2")
    assert (flags.clip_low, flags.clip_high) == (0.65, 0.2)
    assert caplog.text.count("so narrow a clip") == 1
    assert resolve(*required, "--quantize=none") == resolve(*required)


def test_a_later_reward_flag_replaces_an_earlier_one(caplog):
    required = "--model=m", "--dir=d", "--prompts=p"
    assert resolve(*required, "--reward", "math", "--reward", "a:b", "c:d=2").reward == [
        "a:b",
        "c:d=2",
    ]
    assert "only the last --reward counts" in caplog.text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("bach-size = 4", "has no option bach-size: did you mean batch-size"),
        ("group = 1", "group must be a whole number from 2"),
        ("steps = true", "steps must be text or a number"),
        ("raw = 'yes'", "raw must be true or false"),
        ("lr = 1\n[more]\nlr = 2", "sets lr twice"),
        ("lr: 1", "not valid TOML.*line 1"),
        ("model = 'm'", "required: --dir, --prompts"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, complaint):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        resolve("--config", tmp_path / "a.toml")


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tiny.make_folder(tmp_path_factory.mktemp("model"))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("prompt", "flags", "complaint"),
    [
        ("x" * 200, [], "line 2: a prompt of 217 tokens leaves no room"),
        ("Hi", ["--stop-tokens", 999], "--stop-tokens: token 999 is not among"),
        (
            "Hi",
            ["--lora-rank", 2, "--lora-targets", "query"],
            "no linear layer query, only down_proj",
        ),
        ("Hi", ["--reward", "math:sqrt"], "must take two arguments"),
        ("Hi", ["--chat-template-kwargs", '{"strict": true}'], "line 2: the chat template refused"),
        ("Hi", ["--eval-prompts", "absent.csv"], "cannot read absent.csv"),
    ],
)
def test_a_mistake_is_told_without_the_weights(weightless, tmp_path, prompt, flags, complaint):
    model = shutil.copytree(weightless, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(
        "{% if strict %}{{ raise_exception('no') }}{% endif %}" + template.read_text()
    )
    (tmp_path / "a.csv").write_text(f"prompt\n{prompt}\n")
    given = resolve(
        "--model", model, "--dir", tmp_path / "run", "--prompts", tmp_path / "a.csv", *flags
    )
    with pytest.raises(InvalidError, match=complaint):
        loop.train(given, Task(given))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--stop", r"\n"], "a backslash and an n"),
        (["--reward", "trl_style.py:score"], "looks like one of TRL's"),
        (["--tools", "tools.json"], "has no place for tools"),
    ],
)
def test_a_likely_mistake_gets_a_warning(weightless, tmp_path, monkeypatch, caplog, flags, warning):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("prompt\nHi\n")
    (tmp_path / "trl_style.py").write_text("def score(prompts, completions, **columns): ...")
    (tmp_path / "tools.json").write_text('[{"type": "function", "function": {"name": "add"}}]')
    tokenizer, config = models.load_description(weightless)
    tokenizer.chat_template = "{{ messages[0].content }}"
    task = Task(resolve("--model", weightless, "--dir", "run", "--prompts", "a.csv", *flags))
    task.fit_to(tokenizer, config)
    assert [warning in each.message for each in caplog.records] == [True]


def test_an_actors_url_is_told_before_the_model_loads(hub, start, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nHi\n")
    line = (
        "train",
        "--hub",
        hub.actor_url,
        "--model",
        "absent",
        "--prompts",
        "a.csv",
        "--dir",
        "run",
    )
    assert "use trainer.url" in command.failure(*line, cwd=tmp_path)
    assert "joined" not in hub.log
