"""The commands that `sparrow` hands to Python."""

import argparse
import itertools
import sys
import traceback

from sparrowrl._commands import actor, export
from sparrowrl._commands.console import Log, Parser, UsageError, advice, check_flags
from sparrowrl._commands.demo import command as demo
from sparrowrl._commands.train import command as train
from sparrowrl._errors import SparrowError


def _parse(words: list[str]) -> argparse.Namespace:
    parser: argparse.ArgumentParser = Parser(prog="sparrow")
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", required=True)
    train.register(commands)
    actor.register(commands)
    demo.register(commands)
    export.register(commands)

    for each in commands.choices.values():
        each.add_argument(
            "--log",
            metavar="FORMAT",
            choices=("text", "json"),
            help="how events are written to stderr: text (the default) or json",
        )
    if words and not {"-h", "--help"} & set(words):
        name = words[0]
        if name not in commands.choices:
            parser.error(f'there is no command "{name}": {advice(name, commands.choices)}')
        check_flags(commands.choices[name], name, words[1:])
    return parser.parse_args(words)


def main() -> int:
    words = sys.argv[1:]
    # Checked before parsing, so that usage errors are also written as JSON.
    as_json = "--log=json" in words or ("--log", "json") in itertools.pairwise(words)
    log = Log(words[0] if words else "", as_json=as_json)
    log.install()
    try:
        arguments = _parse(words)
        arguments.run(arguments)
    except (UsageError, SparrowError, OSError) as error:
        log.fail(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except Exception:
        if not as_json:
            raise
        log.fail(traceback.format_exc())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
