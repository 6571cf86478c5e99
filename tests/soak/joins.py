"""Starts followers late by every route, and kills them, their relays and the hub at random.

It fails if a follower ever shows wrong weights or files, ends by itself or does not catch up, if a
forged snapshot is accepted, or if one of the routes was never taken.
"""

import argparse
import hashlib
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import synthetic
from lab import PATIENCE, PROGRAMS, Lab, LabError, Shape, wait_for
from programs import SPARROW, start_client, start_hub
from versions_record import hash_of_file

SHAPES = {"embedding": (3000, 2048), "norm": (2048,), "projection": (1024, 2048)}
CONFIG = b'{"model_type": "soak"}'
# Four anchors, so that the base soon outlives its version.
MAX_DISK = 45 * 10**6
WAN = Shape(bits_per_second=200e6, round_trip=0.01)
# Each of these is `sparrow follow`, and starts from an empty folder.
FOLDERS = {
    "auto-1": ["--region", "auto"],
    "auto-2": ["--region", "auto"],
    "auto-3": ["--region", "auto"],
    "deceived": ["--region", "forged"],
    "seeded": [],
}
VICTIMS = [*FOLDERS, *FOLDERS, "kept", "kept", "hub"]
# A join takes about this long, so kills land in every part of one.
PAUSE_SECONDS = 0.25
SETTLE_EVERY = 25
ROUTES = {
    "from a relay alone": ("auto-?", "with 0 B from the hub"),
    "from the base model": ("seeded", "the changes since the base model"),
    "from a kept folder": ("kept", "the steps that it lacks"),
    "forged weights refused": ("deceived", "its snapshot is false: the result has digest"),
    "forged files refused": ("deceived", "its snapshot is false: it is not what the hub vouches"),
}


class Soak:
    def __init__(self, lab, folder, seed):
        self.lab, self.folder, self.run = lab, folder, folder / "hub"
        self.random, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.home, self.region = lab.host("home"), lab.host("region")
        lab.link(self.home, self.region, WAN)
        elements = sum(map(synthetic.size_of, SHAPES.values())) // synthetic.ELEMENT_BYTES
        masters = self.noise.standard_normal(elements, dtype=np.float32)
        self.weights = synthetic.round_to_bf16(synthetic.WEIGHT_DEVIATION * masters)
        self.hashes, self.newest, self.processes, self.tally = [], {}, {}, Counter()
        self.start("hub")
        self.publisher = start_client(self.home, "publisher", "publisher", self.run)
        self.publisher.report()
        self.publish(folder / "base")
        for name in ["forger", "kept", *FOLDERS]:
            self.start(name)

    def start(self, name):
        own, self.newest[name] = self.folder / name, -1
        if name == "hub":
            process = start_hub(self.home, self.run, "--max-disk", MAX_DISK)
        elif name == "kept":
            process = start_client(self.region, "follower", name, self.run, keep=own, mirror="yes")
        elif name == "forger":
            settings = {"region": "forged", "relay": "127.0.0.1:0", "mirror": "yes"}
            forger = PROGRAMS / "wan_forger"
            process = start_client(
                self.region, "follower", name, self.run, program=forger, **settings
            )
        else:
            shutil.rmtree(own, ignore_errors=True)
            process = self.region.start(
                name,
                *(SPARROW, "follow", "--dir", own, "--hub", f"@{self.run}/actor.url", "--json"),
                *("--name", name, "--timeout", PATIENCE, *FOLDERS[name]),
                *(["--seed", self.folder / "base"] if name == "seeded" else []),
            )
        self.processes[name] = process

    def publish(self, path):
        self.weights[self.noise.integers(0, self.weights.size, self.weights.size // 100)] ^= 1
        path.mkdir(exist_ok=True)
        (path / "config.json").write_bytes(CONFIG)
        (path / "model.safetensors").write_bytes(
            synthetic.shard_header(SHAPES) + self.weights.tobytes()
        )
        self.hashes.append(hashlib.sha256(self.weights).hexdigest())
        self.publisher.tell(f"{len(self.hashes)} {path}\n")
        if self.publisher.report()["version"] != len(self.hashes) - 1:
            raise LabError(f"step {len(self.hashes)} got another version")

    def check(self, name, version, sha256):
        if sha256 != self.hashes[version]:
            raise LabError(f"{name} has the wrong weights as version {version}")
        self.tally["copies exact"] += 1

    def check_folder(self, name):
        current = self.folder / name / "current"
        if current.is_symlink():
            version = int(current.readlink().name.split("-")[1])
            self.check(name, version, hash_of_file(current / "model.safetensors"))
            if (current / "config.json").read_bytes() != CONFIG:
                raise LabError(f"{name} has a forged config as version {version}")

    def watch(self):
        for name, process in self.processes.items():
            process.check_alive()
            for report in process.reports():
                self.newest[name] = report["version"]
                if name not in FOLDERS:
                    self.check(name, report["version"], report["sha256"])

    def kill(self, name):
        self.watch()
        self.tally["kills of the hub" if name == "hub" else "kills of followers"] += 1
        self.tally["of them while joining"] += name != "hub" and self.newest[name] < 0
        self.processes[name].kill()
        if name in FOLDERS:
            self.check_folder(name)
        self.start(name)

    def settle(self):
        def all_are_current():
            self.watch()
            return all(
                self.newest[name] == len(self.hashes) - 1 for name in self.newest if name != "hub"
            )

        try:
            wait_for(all_are_current, f"every follower to reach version {len(self.hashes) - 1}")
        except LabError as error:
            status = self.home.run(SPARROW, "status", "--hub", f"@{self.run}/actor.url")
            raise LabError(f"{error}\n{status}") from None
        for name in FOLDERS:
            self.check_folder(name)

    def go(self, rounds):
        for done in range(1, rounds + 1):
            self.publish(self.folder / "next")
            victim = self.random.choice(VICTIMS)
            for name in (victim, self.random.choice([victim, *VICTIMS]))[
                : self.random.randint(1, 2)
            ]:
                self.kill(name)
                time.sleep(self.random.uniform(0, PAUSE_SECONDS))
            if done % SETTLE_EVERY == 0 or done == rounds:
                self.settle()

    def count_routes(self):
        for route, (names, words) in ROUTES.items():
            logs = self.lab.folder.glob(f"{names}.log")
            self.tally[route] = sum(log.read_text().count(words) for log in logs)
        print(", ".join(f"{count} {what}" for what, count in self.tally.items()))
        if unused := [route for route in ROUTES if not self.tally[route]]:
            raise LabError(f"too short to have seen any join {', or '.join(unused)}")


def main():
    parser = argparse.ArgumentParser(prog="make soak-joins ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500, help="each has a step and a kill or two")
    parser.add_argument("--seed", type=int, default=1, help="for the weights and the faults")
    parser.add_argument("--dir", default="/var/tmp", help="where to work")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    folder = Path(tempfile.mkdtemp(prefix="sparrow-soak-", dir=arguments.dir))
    try:
        with Lab(folder / "logs", arguments.seed) as lab:
            soak = Soak(lab, folder, arguments.seed)
            soak.go(arguments.rounds)
            soak.count_routes()
    except LabError as error:
        sys.exit(f"soak-joins: {error}\nThe logs and the run are in {folder}")
    except (KeyboardInterrupt, SystemExit):
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
