"""Kills a live run's hub, deletes its folder and starts it again, over and over.

The store's answers are delayed at random, so that many kills come in the middle of a version.
"""

import argparse
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import jobs

from cluster import free_port
from s3_proxy import S3Proxy
from s3_store import BUCKET, KIND, Store, environment

URL = f"s3://{BUCKET}/soak"


class Run(jobs.Run):
    def launch_hub(self):
        place = ["--dir", self.folder / "run", "--listen", f"127.0.0.1:{self.port}"]
        return self.start("hub", "sparrow", "hub", *place, "--bucket", URL, "--bucket-grace", 2)

    def start_hub(self):
        self.hub = self.launch_hub()
        self.wait_for(lambda: "listening on" in self.hub.log.read_text(), "the hub to listen")

    def acknowledged(self):
        return [
            (int(row[2]), row[3])
            for trainer, _, _ in self.trainers
            for row in trainer.records("version")
        ]

    def newest_in_bucket(self):
        out = self.folder / "exported"
        line = [
            self.build / "sparrow",
            "export",
            str(self.acknowledged()[-1][0]),
            "-o",
            out,
            "--bucket",
            URL,
        ]
        printed = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
        shutil.rmtree(out)
        number, digest = re.match(r"version (\d+): digest (\w+)", printed).groups()
        return int(number), digest

    def lose_host(self):
        with_trainer = self.random.random() < 0.15
        self.hub.kill()
        self.hub = None
        self.idle(0.1)  # The trainer may still be printing an answer that was on its way.
        assert self.newest_in_bucket() == self.acknowledged()[-1]
        shutil.rmtree(self.folder / "run")
        if with_trainer:
            self.trainer.kill()
            self.trainer = None
        if self.random.random() < 0.2:
            self.faults["while resuming"] += 1
            cut_short = self.launch_hub()
            self.idle(self.random.uniform(0, 1))
            cut_short.kill()
        self.start_hub()
        resumed = re.search(r"resuming at version (\d+)", self.hub.log.read_text())
        assert int(resumed[1]) >= self.acknowledged()[-1][0]
        if with_trainer:
            self.faults["with the trainer"] += 1
            trainer, first_step, _ = self.trainers[-1]
            self.start_trainer(first_step + len(trainer.records("trained")))

    def soak(self, kills):
        self.port = free_port()
        self.start_hub()
        self.actors = [self.start_actor() for _ in range(jobs.ACTORS)]
        self.start_trainer(0)
        self.await_progress()
        for _ in range(kills):
            count = len(self.acknowledged())
            # A hub that is lost again before it has made a version is a case too.
            if self.random.random() < 0.85 or not self.trainer.records("version"):
                self.wait_for(lambda known=count: len(self.acknowledged()) > known, "a version")
            self.idle(self.random.uniform(0, 1.2))
            self.lose_host()
        self.await_progress()


def check_numbers(run):
    """Every hub's log counts, since a follower may have had a version that no trainer heard of."""
    named, acknowledged = {}, dict(run.acknowledged())
    for process in run.processes:
        log = process.log.read_text() if process.name.startswith("hub") else ""
        assert "going on without" not in log, f"the bucket was not up for {process.name}"
        for number, digest in re.findall(r"version (\d+): .* digest (\w+)", log):
            assert named.setdefault(int(number), digest) == digest, number
    assert all(named.get(number, digest) == digest for number, digest in acknowledged.items())
    return len(acknowledged)


def check_nothing_is_abandoned(run, store):
    def is_clean():
        files = {each["id"] for each in store.index("soak")["files"]}
        return {name.partition(".")[0] for name in store.sizes("soak/parts/")} == files

    run.trainer.kill()
    run.trainer = None
    run.wait_for(is_clean, "the sweep")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the tests")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="sparrow-soak-"))
    print(f"Seed {options.seed}. A failure leaves its logs in {folder}", flush=True)
    run, delays = Run(options.build.resolve(), folder, options.seed), random.Random(options.seed)

    def delayed(request):
        time.sleep(delays.uniform(0, 0.06))
        response = request.forward()
        time.sleep(delays.uniform(0, 0.06) * (request.method == "PUT"))
        return response

    with Store(folder / "store") as store, S3Proxy(store.port) as front:
        front.rule = delayed
        settings = environment(front.endpoint)
        os.environ.clear()
        os.environ.update(settings)
        try:
            run.soak(options.kills)
            check_nothing_is_abandoned(run, store)
        finally:
            for process in run.processes:
                process.kill()
    counts, versions = jobs.check(run), check_numbers(run)
    shutil.rmtree(folder)
    print(f"Passed on {KIND}: {options.kills} hubs lost, {versions} versions acknowledged")
    print("{trained} steps, {result} results, {dropped} dropped on purpose".format_map(counts))
    print(", ".join(f"{count} {name}" for name, count in sorted(run.faults.items())))


if __name__ == "__main__":
    main()
