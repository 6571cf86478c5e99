"""The commands that `sparrow` hands to Python."""

import argparse
import sys

from sparrowrl._demo import command as demo
from sparrowrl._errors import SparrowError


def main() -> int:
    parser = argparse.ArgumentParser(prog="sparrow")
    demo.register(parser.add_subparsers(metavar="COMMAND", required=True))
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except (SparrowError, OSError) as error:
        print(f"sparrow: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
