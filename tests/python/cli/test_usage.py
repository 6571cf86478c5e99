"""What every command has in common, in C or Python: help, suggestions and logs."""

import json
import re
import shlex
import sys

import pytest

from command import ROOT, failure, run

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
COMMANDS = re.findall(r'^    \{(?:\.name = )?"(\w+)"', (ROOT / "src/cli/main.c").read_text(), re.M)


@pytest.fixture(autouse=True)
def _this_python(start):
    """The `start` fixture has the Python commands run this checkout."""


def swapped(word):
    return word[:-2] + word[-1] + word[-2] if word[-1] != word[-2] else word[:-1]


def test_the_overview_lists_every_command():
    assert re.findall(r"^  (\w+)  ", run("--help").stdout, re.M) == COMMANDS
    assert {"hub", "status", "demo"} <= set(COMMANDS)
    assert run("help", "hub").stdout == run("hub", "--help").stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_with_an_example_and_suggests(name):
    text = run(name, "--help").stdout
    layout = rf"usage: sparrow {name} .+?\n\n.+\noptions:\n(.+)\nexamples?:\n(  .+)"
    options, examples = re.fullmatch(layout, text, re.S).groups()
    entries = re.findall(r"^  (-.*(?:\n   .*)*)", options, re.M)
    assert all(re.search(r"\s\s\w", entry) for entry in entries), "a flag has no description"
    flags = re.findall(r"^  (?:-\w, )?(--?[\w-]+)", options, re.M)
    example = shlex.split(re.search(f"sparrow {name} (.*)", examples.replace("\\\n", ""))[1])
    used = {word for word in example if re.fullmatch(r"--?[a-z-]+", word)}
    assert example and used <= set(flags) and "--log" in flags

    slip = swapped(name)
    assert (
        failure(slip, status=2) == f'sparrow: there is no command "{slip}": did you mean {name}?\n'
    )
    flag = max(flags, key=len)
    assert (
        failure(name, f"{swapped(flag)}=secret", status=2)
        == f"sparrow: {name} has no flag {swapped(flag)}: did you mean {flag}?\n"
    )
    event = json.loads(failure(name, "--zzz", "--log", "json", status=2))
    assert re.fullmatch(TIME, event.pop("time"))
    message = f"{name} has no flag --zzz: see sparrow {name} --help"
    assert event == {"level": "error", "command": name, "message": message}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("stat", "did you mean status?"),
        ("Status", "did you mean status?"),
        ("version", "did you mean --version?"),
        ("x" * 100, "see sparrow --help"),
        ("status -json", "did you mean --json?"),
        ("diff a b --output c", "did you mean -o?"),
        ("hub --liste 127.0.0.1:0", "did you mean --listen?"),
        ("diff a b -oc", "has no flag -oc"),
        ("digest a -o c", "has no flag -o"),
        ("status --json=1", "--json takes no value"),
        ("status --json --json", "--json is given twice"),
        ("status --hub", "--hub needs a value"),
        ("diff a b -o", "-o needs a value"),
        ("digest -- --json a", "usage: sparrow digest"),
        ("hub --max_disk 1G", "did you mean --max-disk?"),
        ("status --log xml", 'takes text or json, not "xml"'),
        ("demo --step 1", "did you mean --steps?"),
        ("demo --log xml", "invalid choice"),
    ],
)
def test_common_slips_get_advice(line, advice):
    assert advice in failure(*line.split(), status=2)


@pytest.mark.parametrize("log", ["text", "json"])
def test_python_logs_one_line_an_event(log, start):
    script = f"""
import logging, warnings
from sparrowrl._commands.console import Log
Log("actor", as_json={log == "json"}).install()
logging.getLogger("sparrowrl.x").info("%s joined", "a\\nb\\x1b[2J\\u202e sparrow://0af@h")
warnings.warn("careful")
try:
    1 / 0
except ArithmeticError:
    logging.getLogger("engine").exception("it broke")
"""
    lines = start(sys.executable, "-c", script).communicate(timeout=60)[1].splitlines()
    if log == "json":
        events = [json.loads(line) for line in lines]
        assert [event["level"] for event in events] == ["info", "info", "error"]
        lines = ["{time} {message}".format(**event) for event in events]
    joined, warned, broke = (re.fullmatch(f"{TIME} (.*)", line)[1] for line in lines)
    assert joined == "a b?[2J? sparrow://***@h joined"
    assert "careful" in warned and re.match("it broke: Traceback.*ZeroDivisionError", broke)
