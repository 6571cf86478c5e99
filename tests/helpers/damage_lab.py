"""A run with every kind of stored file and an open batch, and what must hold after damage."""

import contextlib
import ctypes
import shutil

import command
from cluster import wait_for
from sparrowrl._binding import abi
from sync_lab import assert_same, stored
from toy_run import PATIENCE_MS, ToyActor, ToyTrainer

JOBS = [b"1234+1111", b"2345+2222" * 1000, b"3456+3333"]
CREDENTIALS = ["hub.pem", "tokens.json", "publisher.json", "status.token", "invitations.json"]
URLS = ["trainer.url", "actor.url"]
RECORDS = [f"versions/{number:012}.json" for number in range(3)]
OLD_WEIGHTS = ["versions/000000000000.anchor", "versions/000000000001.delta"]
NEEDED_WEIGHTS = ["versions/000000000001.anchor", "versions/000000000002.delta"]
FILES = [*CREDENTIALS, *URLS, *RECORDS, *OLD_WEIGHTS, *NEEDED_WEIGHTS, "ledger.sqlite"]


def flip(path, at, bit=0):
    """In place, as rot would."""
    with path.open("r+b") as file:
        file.seek(at)
        [byte] = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1 << bit]))


def flip_what_matters(path):
    """Most of a ledger's file is unused, so there it picks a job."""
    data = path.read_bytes()
    flip(path, data.index(JOBS[0]) + 3 if "ledger" in path.name else len(data) // 2)


def as_bytes(given):
    return ctypes.string_at(given.data, given.size)


def as_struct(data):
    return abi.spw_bytes(ctypes.cast(data, ctypes.c_void_p), len(data))


class BusyRun(contextlib.ExitStack):
    """Three versions with anchors at 0 and 1, and a live trainer whose batch waits for an actor.
    Clients have URLs of their own, as they would on other machines."""

    def __init__(self, lab, steps, name="run"):
        super().__init__()
        self.lab, self.steps = lab, steps[:3]
        self.hub = hub = lab.hub(name=name)
        self.callback(hub.kill)
        self.urls = {each: (hub.folder / each).read_text() for each in URLS}
        self.trainer = self.enter_context(ToyTrainer(self.urls["trainer.url"].strip()))
        for number, step in enumerate(self.steps):
            self.trainer.publish(step, 10 * number)
        self.trainer.call("wait", PATIENCE_MS, None)
        jobs = (abi.spw_bytes * len(JOBS))(*map(as_struct, JOBS))
        self.trainer.call("submit", 0, 2, jobs, len(JOBS))
        self.await_batch()
        self.version = self.status()["version"] | {"age_seconds": None}
        self.invited_url = hub.invite("host")
        command.run("rotate", "status", "--dir", hub.folder)
        # Stopping moves the ledger's rows from its log into its file.
        hub.stop()
        command.write_anchor(steps[1], stored(hub, 1, "anchor"))

    def status(self):
        return command.run_json("status", "--hub", self.urls["actor.url"].strip())

    def await_batch(self):
        wait_for(lambda: self.status()["batches"], "the batch")

    def start_or_refusal(self):
        """None if the hub has started, and otherwise its last words."""
        with contextlib.suppress(AssertionError):
            self.hub.start()
            return None
        assert self.hub.wait() == 1, self.hub.log
        return self.hub.log.splitlines()[-1]

    def await_mending(self, name):
        self.hub.wait_for_log("mended: ")
        assert f"found a damaged file: {self.hub.folder / name}" in self.hub.log
        status = self.status()
        assert status["damage_found"] == status["damage_mended"]
        assert sum(status["damage_found"].values()) == 1 and name in status["last_damage"]

    def assert_weights_are_right(self, numbers=(2,)):
        assert self.status()["version"] | {"age_seconds": None} == self.version
        out = self.lab.folder / "exported"
        for number in numbers:
            command.run("export", number, "-o", out, "--hub", self.urls["actor.url"].strip())
            assert_same(out, self.steps[number])
            shutil.rmtree(out)

    def assert_jobs_are_right(self):
        def serve():
            while True:
                actor.update(0)
                if job := actor.take(20):
                    given.append(as_bytes(job.contents.payload))
                    answer = given[-1][::-1]
                    actor.call("finish_job", job, as_struct(answer), 1)

        given = []
        results = ctypes.POINTER(abi.spw_result)()
        with ToyActor(self.urls["actor.url"].strip(), "actor") as actor:
            actor.keep(serve)
            self.trainer.call("collect", 0, PATIENCE_MS, results, ctypes.c_size_t())
        assert set(given) == set(JOBS)
        assert [as_bytes(each.payload)[::-1] for each in results[: len(JOBS)]] == JOBS

    def assert_all_is_right(self):
        self.assert_weights_are_right()
        self.assert_jobs_are_right()
        command.run("status", "--hub", self.invited_url)
        assert {each: (self.hub.folder / each).read_text() for each in URLS} == self.urls
