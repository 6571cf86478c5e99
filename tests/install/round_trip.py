"""Takes two versions through an installed Sparrow, over loopback, with the standard library alone.

Its arguments are modules to import first. It works in the current folder.
"""

import importlib
import json
import random
import struct
import subprocess
import sys
import time
from pathlib import Path

SPARROW = Path(sys.executable).with_name("sparrow")


def save(name, data):
    entry = {"dtype": "BF16", "shape": [len(data) // 2], "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    Path(name).write_bytes(struct.pack("<Q", len(header)) + header + data)
    return name


def sparrow(*arguments):
    subprocess.run([SPARROW, *arguments], check=True, timeout=300)


def main():
    for name in [*sys.argv[1:], "sparrowrl"]:
        sparrowrl = importlib.import_module(name)
    assert Path(sparrowrl.__file__).is_relative_to(sys.prefix), sparrowrl.__file__

    weights = bytearray(random.Random(0).randbytes(1 << 18))
    first = save("0.safetensors", weights)
    weights[::200] = bytes(byte ^ 1 for byte in weights[::200])
    second = save("1.safetensors", weights)

    with subprocess.Popen([SPARROW, "hub", "--dir", "run", "--listen", "127.0.0.1:0"]) as hub:
        try:
            deadline = time.monotonic() + 300
            while not Path("run/trainer.url").exists():
                assert hub.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            sparrow("publish", first, "--hub", "@run/trainer.url")
            with sparrowrl.Publisher("@run/trainer.url", timeout=300) as publisher:
                assert publisher.publish(second) == 1
                assert publisher.wait().changed == len(weights[::200])
            sparrow("follow", "--dir", "model", "--hub", "@run/actor.url", "--until", "1")
        finally:
            hub.terminate()
    assert hub.returncode == 0
    [arrived] = Path("model/current").glob("*.safetensors")
    assert arrived.read_bytes().endswith(weights)
    print("version 1 arrived")


if __name__ == "__main__":
    main()
