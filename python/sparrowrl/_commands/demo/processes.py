"""Starts the demo's processes, reads their messages, and makes sure that none outlives it."""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sparrowrl._binding.library import DEFAULT_TIMEOUT, StrPath, library_path
from sparrowrl._errors import SparrowError

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_EXIT_PATIENCE = 5.0
_PREFIX = "sparrow: "

_Found = TypeVar("_Found")


class Child:
    """Sends lines of JSON on its standard output. Its standard error goes to a log."""

    def __init__(self, title: str, process: subprocess.Popen[bytes], log: Path) -> None:
        assert process.stdin and process.stdout
        self.title, self.process, self.log = title, process, log
        self.input, self.output = process.stdin, process.stdout
        self.messages: deque[dict[str, Any]] = deque()
        self._partial = b""

    def cue(self) -> None:
        # If the child has died, the next wait reports why.
        with suppress(BrokenPipeError):
            self.input.write(b"\n")

    def read(self) -> None:
        data = os.read(self.output.fileno(), 1 << 16)
        *lines, self._partial = (self._partial + data).split(b"\n")
        self.messages.extend(json.loads(line) for line in lines if line.startswith(b"{"))

    def cause_of_death(self) -> str:
        code = self.process.returncode
        if code < 0:
            return f"{self.title} was killed by signal {-code} ({signal.strsignal(-code)})"
        last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        if code and last.startswith(_PREFIX):
            return f"{self.title} stopped: {last.removeprefix(_PREFIX)}"
        return f"{self.title} exited with status {code}: {last or 'no message'} (see {self.log})"


class Children:
    def __init__(self, *, logs: Path, scratch: Path) -> None:
        logs.mkdir()
        self._logs = logs
        self._running: list[Child] = []
        self._sparrow = _find_sparrow()
        # A killed child cannot remove its temporary files, so put them where the demo will.
        self._environment = {
            **os.environ,
            "TMPDIR": str(scratch.resolve()),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DISABLE_SAFETENSORS_CONVERSION": "1",
        }

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        for child in reversed(self._running):
            child.process.terminate()
        for child in list(self._running):
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_EXIT_PATIENCE)
            self.kill(child)

    def start_hub(self, folder: Path, listen: str) -> Child:
        line = [self._sparrow, "hub", "--dir", str(folder), "--listen", listen]
        return self._start("the hub", "hub", line)

    def start_python(self, title: str, name: str, module: str, *arguments: StrPath) -> Child:
        line = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
        return self._start(title, name, line)

    def kill(self, child: Child) -> None:
        child.process.kill()
        child.process.wait()
        child.input.close()
        child.output.close()
        self._running.remove(child)

    def ask_sparrow(self, *arguments: StrPath) -> str:
        """Runs a short command, and returns its output."""
        done = subprocess.run(
            [self._sparrow, *arguments],
            capture_output=True,
            text=True,
            env=self._environment,
            start_new_session=True,
            preexec_fn=_die_with(os.getpid()),
        )
        if done.returncode:
            self._require_all_running()
            raise SparrowError(done.stderr.strip().rpartition("\n")[2].removeprefix(_PREFIX))
        return done.stdout

    def wait_for(self, awaited: str, look: Callable[[], _Found | None]) -> _Found:
        """Returns what `look` finds. Fails as soon as any child dies."""
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        while True:
            self._require_all_running()
            if (found := look()) is not None:
                return found
            if time.monotonic() > deadline:
                raise SparrowError(f"gave up waiting for {awaited}: see {self._logs}")
            by_output = {child.output: child for child in self._running}
            for output in select.select(list(by_output), [], [], _POLL_SECONDS)[0]:
                by_output[output].read()

    def next_message(self, child: Child) -> dict[str, Any]:
        return self.wait_for(
            child.title, lambda: child.messages.popleft() if child.messages else None
        )

    def _start(self, title: str, name: str, line: Sequence[StrPath]) -> Child:
        log = self._logs / f"{name}.log"
        with log.open("wb") as errors:
            # In its own session the child gets no Ctrl-C, so the demo can stop things in order.
            process = subprocess.Popen(
                line,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self._environment,
                start_new_session=True,
                preexec_fn=_die_with(os.getpid()),
            )
        self._running.append(Child(title, process, log))
        return self._running[-1]

    def _require_all_running(self) -> None:
        for child in self._running:
            if child.process.poll() is not None:
                raise SparrowError(child.cause_of_death())


def _die_with(parent: int) -> Callable[[], None]:
    """Has the kernel kill the child when the demo ends, even by kill -9."""
    prctl = ctypes.CDLL(None).prctl

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def _find_sparrow() -> str:
    """The command that was built or installed with this library."""
    folders = [library_path().parent, sysconfig.get_path("scripts"), *os.get_exec_path()]
    if found := shutil.which("sparrow", path=os.pathsep.join(map(str, folders))):
        return found
    raise SparrowError("the sparrow command is neither beside this Python nor on PATH")
