"""Kills and pauses a real hub, its actors and its trainer at random, and checks from outside.

The faults follow from the seed; their timing against the processes does not.
"""

import argparse
import collections
import json
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

ACTORS = 4
JOBS = 12  # this and the next are as in job_trainer.c
WEIGHT_BYTES = 100_000
PATIENCE_SECONDS = 120
FAULTS_BETWEEN_CALMS = 8
# Past the time after which a silent connection is given up.
LONG_PAUSE_SECONDS = 22


class Process:
    def __init__(self, folder, name, *line):
        self.name = name
        self.out, self.log = folder / f"{name}.out", folder / f"{name}.log"
        self.paused_until = None
        with self.out.open("wb") as out, self.log.open("wb") as log:
            self.process = subprocess.Popen([*map(str, line)], stdout=out, stderr=log)

    def pause(self, seconds):
        self.process.send_signal(signal.SIGSTOP)
        self.paused_until = time.monotonic() + seconds

    def resume(self):
        self.process.send_signal(signal.SIGCONT)
        self.paused_until = None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def has_ended(self):
        return self.process.poll() is not None

    def records(self, kind=None):
        whole_lines = self.out.read_text().split("\n")[:-1]
        rows = [line.split("\t") for line in whole_lines]
        return [row for row in rows if kind in (None, row[0])]


class Run:
    def __init__(self, build, folder, seed):
        self.build, self.folder = build, folder
        self.random = random.Random(seed)
        self.trainer_url = f"@{folder}/run/trainer.url"
        self.processes, self.trainers = [], []
        self.faults = collections.Counter()
        self.port = 0
        self.actors = []
        self.hub = self.trainer = None

    def start(self, role, program, *arguments):
        name = f"{role}{len(self.processes)}"
        line = [argument if argument != "NAME" else name for argument in arguments]
        self.processes.append(Process(self.folder, name, self.build / program, *line))
        return self.processes[-1]

    def start_hub(self):
        address = f"127.0.0.1:{self.port}"
        self.hub = self.start(
            "hub", "sparrow", "hub", "--dir", self.folder / "run", "--listen", address
        )
        self.wait_for(lambda: "listening on" in self.hub.log.read_text(), "the hub to listen")
        url = Path(self.trainer_url[1:]).read_text()
        self.port = int(url.rsplit(":", 1)[1].split("/")[0])

    def start_actor(self):
        url = f"@{self.folder}/run/actor.url"
        return self.start("actor", "tests/c/example_actor", url, "NAME")

    def start_trainer(self, first_step):
        lag = self.random.choice([0, 1, 1, 2])
        self.trainer = self.start(
            "trainer", "tests/c/job_trainer", self.trainer_url, "NAME", first_step, lag
        )
        self.trainers.append((self.trainer, first_step, lag))

    def next_step(self):
        return self.trainers[-1][1] + len(self.trainer.records("trained"))

    def tend(self):
        for process in self.processes:
            if process.paused_until and process.paused_until < time.monotonic():
                process.resume()
        for process in filter(None, (self.hub, self.trainer)):
            assert not process.has_ended(), f"{process.name} ended: {process.log.read_text()}"
        for at, actor in enumerate(self.actors):
            if actor.has_ended():
                # Only one that has never reached the hub gives up this soon.
                log = actor.log.read_text()
                assert "tried for 10 seconds" in log, f"{actor.name} ended: {log}"
                self.actors[at] = self.start_actor()

    def wait_for(self, condition, what):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            self.tend()
            time.sleep(0.02)

    def idle(self, seconds):
        until = time.monotonic() + seconds
        self.wait_for(lambda: time.monotonic() >= until, "time to pass")

    def done_by_batch(self):
        line = [self.build / "sparrow", "status", "--json", "--hub", self.trainer_url]
        status = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
        return {batch["number"]: batch["done"] for batch in status["batches"]}

    def pause_length(self):
        is_long = self.random.random() < 0.06
        return LONG_PAUSE_SECONDS if is_long else self.random.uniform(0.1, 3)

    def checkpoint(self):
        """Usually the newest, of one every third step; sometimes an older one."""
        return max(0, self.next_step() // 3 - self.random.choice([0, 0, 0, 1])) * 3

    def await_takeover(self):
        self.wait_for(lambda: self.trainer.records("version"), "the trainer to take over")

    def kill_hub(self):
        self.hub.resume()
        self.await_takeover()
        before = self.done_by_batch()
        self.hub.kill()
        self.hub = None
        self.idle(self.random.uniform(0, 1))
        self.start_hub()
        after = self.done_by_batch()
        for batch, done in before.items():
            if batch in after:
                assert after[batch] >= done, f"batch {batch} lost results: {before}, then {after}"
            else:
                assert batch < self.next_step(), f"batch {batch} was lost"

    def pause_hub(self):
        self.hub.pause(self.pause_length())

    def kill_actor(self):
        at = self.random.randrange(ACTORS)
        self.actors[at].kill()
        self.actors[at] = self.start_actor()

    def kill_all_actors(self):
        for actor in self.actors:
            actor.kill()
        self.actors = [self.start_actor() for _ in range(ACTORS)]

    def pause_actor(self):
        self.random.choice(self.actors).pause(self.pause_length())

    def preempt_actor(self):
        at = self.random.randrange(ACTORS)
        self.actors[at].process.terminate()
        self.actors[at] = self.start_actor()

    def kill_trainer(self):
        self.trainer.kill()
        self.start_trainer(self.checkpoint())

    def pause_trainer(self):
        self.trainer.pause(self.pause_length())

    def replace_trainer(self):
        self.await_takeover()
        old = self.trainer
        old.pause(PATIENCE_SECONDS)
        self.start_trainer(self.checkpoint())
        self.await_takeover()
        old.resume()
        self.wait_for(old.has_ended, "the old trainer to be locked out")
        assert "taken over" in old.log.read_text(), old.log.read_text()

    def await_progress(self):
        goal = self.next_step() + 3
        self.wait_for(lambda: self.next_step() >= goal, "the run to advance")

    def soak(self, seconds):
        self.start_hub()
        self.actors = [self.start_actor() for _ in range(ACTORS)]
        self.start_trainer(0)
        weights = {
            self.kill_hub: 3,
            self.pause_hub: 2,
            self.kill_actor: 3,
            self.kill_all_actors: 1,
            self.pause_actor: 3,
            self.preempt_actor: 2,
            self.kill_trainer: 1,
            self.pause_trainer: 1,
            self.replace_trainer: 1,
        }
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            for fault in self.random.choices(
                [*weights], [*weights.values()], k=FAULTS_BETWEEN_CALMS
            ):
                self.idle(self.random.uniform(0, 1.5))
                self.faults[fault.__name__] += 1
                fault()
            self.await_progress()


def check_trainer(trainer, step, lag, counts):
    """Only its own versions count: a result made on any other is beyond the lag."""
    published, index = {}, 0
    for kind, at, *rest in trainer.records():
        where = f"{trainer.name}, step {step}, job {index}: {kind} {rest}"
        assert int(at) == step, where
        counts[kind] += 1
        must_fail = step % 5 == 4 and index == step % JOBS
        if kind == "version":
            published[tuple(rest)] = step
        elif kind == "trained":
            assert index == JOBS, where
            step, index = step + 1, 0
        elif kind == "dropped":
            assert "3 attempts" in rest[0], where
            assert '"expired"' in rest[0] or (must_fail and "too long" in rest[0]), where
            index += 1
        else:
            answer, *version = rest
            made_at = published.get(tuple(version))
            assert made_at is not None and step - lag <= made_at <= step, where
            wanted = f"{made_at % 251 * WEIGHT_BYTES} {trainer.name.upper()}/{step}/{index}"
            assert answer.rstrip(".") == wanted and not must_fail, where
            index += 1
    return [int(number) for number, _ in published]


def check(run):
    counts = collections.Counter()
    numbers = [n for trainer in run.trainers for n in check_trainer(*trainer, counts)]
    assert numbers == sorted(set(numbers)), f"version numbers did not grow: {numbers}"
    for process in run.processes:
        status = process.process.returncode
        assert status in (0, 1, -signal.SIGKILL, -signal.SIGTERM), f"{process.name} crashed"
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the tests")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="sparrow-soak-"))
    print(f"Seed {options.seed}. A failure leaves its logs in {folder}", flush=True)
    run = Run(options.build.resolve(), folder, options.seed)
    try:
        run.soak(options.seconds)
    finally:
        for process in run.processes:
            process.kill()
    counts = check(run)
    shutil.rmtree(folder)
    print("Passed: {trained} steps, {result} results, {dropped} dropped".format_map(counts))
    print(", ".join(f"{name} {count}" for name, count in sorted(run.faults.items())))


if __name__ == "__main__":
    main()
