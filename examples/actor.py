"""An actor. Its weights, config and tokenizer all come from the hub.

python examples/actor.py @run/actor.url
"""

import argparse
import sys

import sparrowrl

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Generates for a hub until it is stopped.")
    parser.add_argument("hub", help="the line in the hub's actor.url, or @ and that file's path")
    try:
        sparrowrl.run_actor(parser.parse_args().hub)
    except sparrowrl.SparrowError as error:
        sys.exit(f"actor.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
