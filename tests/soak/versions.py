"""Publishes many versions of a small model through random kills and partitions.

It fails if a version that was acknowledged is lost or has the wrong weights anywhere, if a process
ends or hangs by itself, or if one's memory, descriptors, threads or disk grow.
"""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from lab import PATIENCE, Lab, LabError, Shape, wait_for
from programs import RELAY_PORT, SPARROW, start_client, start_hub
from versions_record import Record, hash_of_file
from versions_usage import SLACK, Usage

MAX_DISK = 4 * 2**20
# "folder" is `sparrow follow`. The rest mirror an engine, and "steady" is never killed.
FOLLOWERS = ["relay", "steady", "restless", "folder"]
# These are spared for the last part of the run, so that a leak has time to show.
SPARED_LATE, SPARED_FROM = ["hub", "publisher", "relay", "folder"], 0.6
# Chances for each version.
KILL_CHANCE, CUT_CHANCE, EXPORT_CHANCE = 0.02, 0.01, 0.005
# About as long as a version takes, so that kills land in every part of one.
KILL_WITHIN_SECONDS = 0.015
CUT_SECONDS = 0.3
# Past the point where both ends give a connection up. Publishing would only wait for it.
LONG_CUT_SECONDS, LONG_CUT_SHARE = 25, 0.1
SAMPLES = 200
# Buffers are touched as steps come to need them, so in a shorter run memory is still settling.
LEAST_VERSIONS_FOR_FLATNESS = 5000


class Soak:
    def __init__(self, lab, folder, seed):
        self.folder, self.run = folder, folder / "hub"
        self.random = random.Random(seed)
        self.record, self.usage, self.tally = Record(seed), Usage(), Counter()
        self.hosts = {name: lab.host(f"{name}-host") for name in ["hub", "publisher", *FOLLOWERS]}
        pairs = [("hub", name) for name in ["publisher", *FOLLOWERS]]
        pairs += [("relay", name) for name in FOLLOWERS[1:]]
        self.links = {(a, b): lab.link(self.hosts[a], self.hosts[b], Shape()) for a, b in pairs}
        self.mend_at, self.processes, self.newest = {}, {}, {}
        self.unchecked_folders = []
        for name in self.hosts:
            (folder / name).mkdir()
            self.start(name)

    def start(self, name):
        host, own = self.hosts[name], self.folder / name
        if name == "hub":
            process = start_hub(host, self.run, "--max-disk", MAX_DISK)
        elif name == "publisher":
            process = start_client(host, "publisher", name, self.run, scratch=own)
        elif name == "folder":
            process = host.start(
                name,
                *(SPARROW, "follow", "--dir", own, "--hub", f"@{self.run}/actor.url", "--json"),
                *("--name", name, "--region", "far", "--timeout", PATIENCE),
            )
        else:
            settings = {"scratch": own, "region": "far", "mirror": "yes"}
            if name == "relay":
                settings["relay"] = f"{host.address}:{RELAY_PORT}"
            process = start_client(host, "follower", name, self.run, **settings)
        self.processes[name] = process
        self.newest[name] = -1

    def read_follower(self, name):
        for report in self.processes[name].reports():
            version = report["version"]
            if version < self.newest[name]:
                raise LabError(f"{name} went back from {self.newest[name]} to {version}")
            self.newest[name] = version
            self.record.note_version(name, version, report["step"])
            if name != "folder":
                self.record.check_weights(name, version, report["sha256"])

    def check_folder(self):
        """Whenever `follow` dies, `current` must be a whole version, and the one it is named as."""
        current = self.folder / "folder/current"
        if current.is_symlink():
            version = int(current.readlink().name.split("-")[1])
            sha256 = hash_of_file(current / "model.safetensors")
            self.unchecked_folders.append((version, sha256))

    def watch(self):
        for pair, due in list(self.mend_at.items()):
            if time.monotonic() >= due:
                self.links[pair].mend()
                del self.mend_at[pair]
        for process in self.processes.values():
            process.check_alive()
        for name in FOLLOWERS:
            self.read_follower(name)

    def hear_publisher(self):
        deadline = time.monotonic() + PATIENCE
        while not (line := self.processes["publisher"].line(patience=0.02)):
            self.watch()
            if time.monotonic() > deadline:
                raise self.processes["publisher"].failure("has hung")
        report = json.loads(line)
        if report["version"] >= 0:
            self.record.note_newest(report)
        return report

    def kill(self, name):
        self.processes[name].check_alive()
        self.processes[name].kill()
        self.tally[f"kills of {name}"] += 1
        if name in FOLLOWERS:
            self.read_follower(name)
        if name == "publisher":
            for report in self.processes[name].reports():
                self.record.note_newest(report)
        if name == "folder":
            self.check_folder()
        self.start(name)

    def cut(self):
        pair = self.random.choice(list(self.links))
        long = self.random.random() < LONG_CUT_SHARE and "publisher" not in pair
        seconds = LONG_CUT_SECONDS if long else self.random.expovariate(1 / CUT_SECONDS)
        self.links[pair].cut()
        self.mend_at[pair] = max(self.mend_at.get(pair, 0), time.monotonic() + seconds)
        self.tally["long partitions" if long else "short partitions"] += 1

    def ask_hub(self, *command):
        url = f"@{self.run}/actor.url"
        return json.loads(self.hosts["hub"].run(SPARROW, *command, "--hub", url, "--json"))

    def check_export(self, version):
        out = self.folder / "export"
        self.record.note_version(
            "export", version, self.ask_hub("export", version, "-o", out)["step"]
        )
        self.record.check_weights("export", version, hash_of_file(out / "model.safetensors"))
        shutil.rmtree(out)
        self.tally["exports"] += 1

    def check_some_export(self):
        status = self.ask_hub("status")
        oldest, newest = status["oldest_version"], status["version"]["number"]
        # The oldest may go at any moment, to make room for an anchor.
        self.check_export(self.random.randint((oldest + newest) // 2, newest))

    def publish(self, victims):
        path = self.folder / "next.safetensors"
        step = self.record.write_next_step(path)
        if self.random.random() < CUT_CHANCE:
            self.cut()
        self.processes["publisher"].tell(f"{step} {path}\n")
        victim = self.random.choice(victims) if self.random.random() < KILL_CHANCE else None
        if victim:
            time.sleep(self.random.uniform(0, KILL_WITHIN_SECONDS))
            self.kill(victim)
        report = self.hear_publisher()
        if victim != "publisher" and report["step"] != step:
            raise LabError(f"step {step} was acknowledged as step {report['step']}")
        if self.random.random() < EXPORT_CHANCE and self.record.acknowledged >= 0:
            self.check_some_export()
        self.watch()

    def go(self, versions):
        self.hear_publisher()
        while (done := self.record.acknowledged + 1) < versions:
            self.publish(["restless", *(SPARED_LATE if done < SPARED_FROM * versions else [])])
            if done % max(versions // SAMPLES, 1) == 0:
                for name, process in self.processes.items():
                    # A client that is cut off holds less, and its return would look like growth.
                    if not any({name, "hub"} == set(pair) for pair in self.mend_at):
                        self.usage.note(name, process, self.folder / name)
            if done % 1000 == 0:
                print(f"version {done}", file=sys.stderr)

    def finish(self):
        """Everyone must reach the last version, and the hub must keep it through a kill."""
        last = self.record.acknowledged
        self.mend_at = dict.fromkeys(self.mend_at, 0)

        def all_have_it():
            self.watch()
            return all(self.newest[name] == last for name in FOLLOWERS)

        try:
            wait_for(all_have_it, f"every follower to reach version {last}")
        except LabError as error:
            raise LabError(f"{error}\n{self.newest}\n{self.ask_hub('status')}") from None
        self.check_folder()
        for version, sha256 in self.unchecked_folders:
            self.record.check_weights("the folder", version, sha256)
        self.kill("hub")
        self.check_export(last)
        self.check_export(self.ask_hub("status")["oldest_version"])
        if missing := set(range(last + 1)) - self.record.step_of_version.keys():
            raise LabError(f"nobody saw version {min(missing)}")


def summarise(soak, seconds):
    record = soak.record
    print(f"{record.acknowledged + 1} versions in {seconds:.0f} s; {record.checked} copies exact")
    print(", ".join(f"{count} {what}" for what, count in sorted(soak.tally.items())), end="\n\n")
    print(f"| Early to late in its longest life | {' | '.join(SLACK)} |")
    print("|---" * (1 + len(SLACK)) + "|")
    problems = []
    for name in ["steady", *SPARED_LATE]:
        cells, grown = soak.usage.judge(name)
        print(f"| {name} | {' | '.join(cells)} |")
        problems += grown
    if record.acknowledged + 1 < LEAST_VERSIONS_FOR_FLATNESS:
        print(f"\nGrowth is not judged in under {LEAST_VERSIONS_FOR_FLATNESS} versions.")
    elif problems:
        raise LabError(f"not flat: {'; '.join(problems)}")


def main():
    parser = argparse.ArgumentParser(prog="make soak-versions ARGS=", description=__doc__)
    parser.add_argument("--versions", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1, help="for the weights and the faults")
    parser.add_argument("--dir", default="/var/tmp", help="where to work")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    folder = Path(tempfile.mkdtemp(prefix="sparrow-soak-", dir=arguments.dir))
    began = time.monotonic()
    try:
        with Lab(folder / "logs", arguments.seed) as lab:
            soak = Soak(lab, folder, arguments.seed)
            soak.go(arguments.versions)
            soak.finish()
        summarise(soak, time.monotonic() - began)
    except LabError as error:
        kept = f"\nThe logs and the run are in {folder}" if any(folder.iterdir()) else ""
        sys.exit(f"soak-versions: {error}{kept}")
    except (KeyboardInterrupt, SystemExit):
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
