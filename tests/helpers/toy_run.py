"""A real trainer and real actors on the C library, with no PyTorch: their work is a sleep."""

import contextlib
import ctypes
import itertools
import threading
import time

from sparrowrl import WaitTimeoutError
from sparrowrl._binding import abi
from sparrowrl._binding.handle import Handle
from sparrowrl._binding.library import sized

PATIENCE_MS = 60_000
TOKENS_A_JOB = 200


class Client(contextlib.AbstractContextManager):
    def __init__(self, kind, url, name, **options):
        options = {"hub": url, "name": name, "threads": 1, "streams": 2, **options}
        encoded = {key: v.encode() if isinstance(v, str) else v for key, v in options.items()}
        self.handle = Handle(self, kind, **encoded)
        self.call = self.handle.call
        self.thread, self.failure = None, None

    def keep(self, working):
        """Works on a thread until it is closed."""

        def work():
            try:
                working()
            except Exception as error:
                self.failure = None if self.handle.closed else error

        self.thread = threading.Thread(target=work)
        self.thread.start()

    def tries(self, verb, *arguments):
        try:
            self.call(verb, *arguments)
        except WaitTimeoutError:
            return False
        return True

    def __exit__(self, *exception):
        self.handle.close()
        if self.thread:
            self.thread.join()
        if self.failure:
            raise self.failure


class ToyTrainer(Client):
    def __init__(self, url, name="trainer", **options):
        super().__init__("publisher", url, name, **options)

    def publish(self, checkpoint, step=0):
        self.call("wait", PATIENCE_MS, None)
        self.call("checkpoint", bytes(checkpoint), sized(abi.spw_publish_options, step=step))

    def submit(self, batch, min_version, jobs):
        self.call("submit", batch, min_version, (abi.spw_bytes * jobs)(), jobs)

    def collect(self, batch, timeout_ms=50):
        results = ctypes.POINTER(abi.spw_result)()
        return self.tries("collect", batch, timeout_ms, results, ctypes.c_size_t())

    def train(self, checkpoints, jobs, seconds):
        """With a lag of one. It goes through the checkpoints forwards and backwards."""
        self.publish(checkpoints[0])
        self.submit(0, 0, jobs)
        for step, checkpoint in enumerate(itertools.cycle(checkpoints[1:] + checkpoints[-2::-1])):
            self.submit(step + 1, step, jobs)
            while not self.collect(step):
                pass
            self.call("release", step)
            time.sleep(seconds)
            self.publish(checkpoint, step + 1)


class ToyActor(Client):
    def __init__(self, url, name, **options):
        super().__init__("follower", url, name, capacity=1, **options)

    def update(self, timeout_ms=PATIENCE_MS, seconds=0):
        if self.tries("begin_update", timeout_ms, ctypes.POINTER(abi.spw_update)()):
            time.sleep(seconds)
            self.call("end_update", 1)

    def take(self, timeout_ms=PATIENCE_MS):
        job = ctypes.POINTER(abi.spw_job)()
        return job if self.tries("take_job", timeout_ms, job) else None

    def finish(self, job):
        self.call("finish_job", job, abi.spw_bytes(), TOKENS_A_JOB)

    def serve(self, seconds_a_job, seconds_an_update=0):
        while True:
            self.update(0, seconds_an_update)
            if job := self.take(50):
                time.sleep(seconds_a_job)
                self.finish(job)
