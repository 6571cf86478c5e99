"""Real hubs and followers on loopback, as processes that a test starts and that end with it."""

import contextlib
import signal
import socket
import subprocess
import time
from pathlib import Path

import command


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process(contextlib.AbstractContextManager):
    """A `sparrow` command in the background, whose output goes to a file."""

    def __init__(self, log, *arguments, program=command.SPARROW, **options):
        self.log_path = Path(log)
        self.line = [program, *map(str, arguments)]
        self.options = options
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self.line, stdout=log, stderr=log, **self.options)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for_log(self, words, times=1):
        wait_for(lambda: self.log.count(words) >= times, f'"{words}" in {self.log_path}')

    def wait(self):
        return self.process.wait(timeout=60)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.wait() == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *exception):
        self.kill()


class Hub(Process):
    """`trainer_url` and `actor_url` are in the @FILE form. It keeps its port over restarts."""

    def __init__(self, folder, *flags, host="127.0.0.1", port=None, **options):
        self.folder = Path(folder)
        self.port = port or free_port()
        self.trainer_url = f"@{self.folder / 'trainer.url'}"
        self.actor_url = f"@{self.folder / 'actor.url'}"
        self.starts = 0
        line = ["hub", "--dir", folder, "--listen", f"{host}:{self.port}", *flags]
        super().__init__(f"{folder}.{self.port}.log", *line, **options)

    def start(self):
        super().start()
        self.starts += 1
        wait_for(
            lambda: (
                self.log.count("listening on") >= self.starts or self.process.poll() is not None
            ),
            "the hub to listen",
        )
        assert self.process.poll() is None, self.log

    def status(self):
        return command.run_json("status", "--hub", self.trainer_url)

    def followers(self):
        return {follower["name"]: follower for follower in self.status()["followers"]}

    def invite(self, name):
        return command.run("invite", name, "--dir", self.folder).stdout.strip()

    def revoke(self, name):
        command.run("revoke", name, "--dir", self.folder)

    def publish(self, checkpoint, *flags):
        return command.run_json("publish", checkpoint, "--hub", self.trainer_url, *flags)


class Follow(Process):
    """`sparrow follow`, named after its folder."""

    def __init__(self, folder, url, *flags, **options):
        self.folder = Path(folder)
        self.current = self.folder / "current"
        line = ["follow", "--dir", folder, "--hub", url, "--name", self.folder.name, *flags]
        super().__init__(f"{folder}.log", *line, **options)

    def wait_for_version(self, number, times=1):
        self.wait_for_log(f"version {number}: ", times)
