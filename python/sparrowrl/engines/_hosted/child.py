"""The process that holds an engine. Its main thread builds, stages and activates."""

import logging
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparrowrl._actor.abandonment import abandoned_by
from sparrowrl._actor.engine import Engine
from sparrowrl._actor.follower import Update
from sparrowrl._actor.managed_engine import read_settings, require_rollouts
from sparrowrl._rollouts import Job
from sparrowrl._side_files import read_files
from sparrowrl.engines._hosted.channel import Channel
from sparrowrl.engines._hosted.updates import mapped_update
from sparrowrl.engines._names import load_hosted_engine


def main(descriptor: int) -> None:
    # A supervisor may signal every process at once. The actor must hand its jobs back first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(descriptor, False)
    _Child(Channel(socket.socket(fileno=descriptor))).serve()


class _Child:
    _engine: Engine
    _staged: Update

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._calls: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._files: Mapping[str, bytes] = {}
        self._mapped = ExitStack()
        self._turns: dict[int, Future[None]] = {}

    def serve(self) -> None:
        log = logging.getLogger("sparrowrl")
        log.addHandler(_Forwarder(self._channel))
        log.setLevel(logging.INFO)
        log.propagate = False
        threading.Thread(target=self._read, daemon=True).start()
        verbs: dict[str, Callable[..., object]] = {
            "build": self._build,
            "stage": self._stage,
            "activate": self._activate,
            "close": lambda: self._engine.close(),
        }
        while True:
            call = self._calls.get()
            self._answer(call, verbs[call["verb"]])

    def _read(self) -> None:
        try:
            for call in self._channel:
                if call["verb"] == "abandon":
                    if (abandoned := self._turns.get(call["turn"])) is not None:
                        abandoned.set_result(None)
                elif call["verb"] == "generate":
                    self._turns[call["arguments"]["turn"]] = Future()
                    arguments = call, self._generate
                    threading.Thread(target=self._answer, args=arguments, daemon=True).start()
                else:
                    self._calls.put(call)
        finally:
            # The actor has gone, and nothing else would free the GPU.
            os.killpg(0, signal.SIGKILL)

    def _answer(self, call: Mapping[str, Any], work: Callable[..., object]) -> None:
        try:
            self._channel.send(number=call["number"], result=work(**call["arguments"]))
        except BaseException as error:
            self._channel.send(number=call["number"], kind=type(error).__name__, error=str(error))

    def _build(self, name: str, folder: str, options: Mapping[str, Any]) -> object:
        self._files = read_files(Path(folder))
        self._engine = load_hosted_engine(name)(Path(folder), **options)
        return *read_settings(self._engine), sorted(getattr(self._engine, "job_options", ()))

    def _stage(self, description: Mapping[str, Any]) -> bool:
        """Returns whether the engine needs whole tensors to activate it."""
        asked = threading.Event()
        self._mapped.close()
        self._staged = self._mapped.enter_context(
            mapped_update(description, self._files, asked.set)
        )
        self._engine.stage(self._staged)
        return asked.is_set()

    def _activate(self, is_whole: bool) -> None:
        update = self._staged
        del self._staged
        if not is_whole:
            patches = {name: replace(each, whole=None) for name, each in update.patches.items()}
            update = replace(update, patches=patches)
        with self._mapped:
            self._engine.activate(update)

    def _generate(self, turn: int, job: Mapping[str, Any]) -> object:
        try:
            with abandoned_by(self._turns[turn]):
                return require_rollouts(self._engine.generate(Job(**job)), "the engine")
        finally:
            del self._turns[turn]


class _Forwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(level=record.levelno, log=self.format(record))
