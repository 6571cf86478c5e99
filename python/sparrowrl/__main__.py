"""The commands that `sparrow` hands to Python."""

import argparse
import sys

from sparrowrl._demo import command as demo
from sparrowrl._errors import SparrowError


def main() -> int:
    parser = argparse.ArgumentParser(prog="sparrow")
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", required=True)
    demo.register(commands)
    arguments, unknown = parser.parse_known_args()
    if unknown:  # argparse would show the usage of the wrong level
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        arguments.run(arguments)
    except (SparrowError, OSError) as error:
        print(f"sparrow: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
