"""Wraps one engine from construction to close, and keeps the rules that Engine documents."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sparrowrl._actor.engine import MAX_CAPACITY, Engine, Replicated
from sparrowrl._actor.follower import Update
from sparrowrl._binding.library import logger
from sparrowrl._binding.version import Version
from sparrowrl._errors import EngineLostError, InvalidError
from sparrowrl._result_checks import vocabulary_of
from sparrowrl._rollouts import Job, Rollout, Span, options_used
from sparrowrl._side_files import load_tokenizer, write_files


class EngineFailure(Exception):
    """Distinguishes a failure of the engine from one of the follower."""


class Layout(NamedTuple):
    """What an engine is built for. Another layout needs another engine."""

    files: Mapping[str, bytes]
    shapes: Mapping[str, tuple[int, ...]]


def layout_of(update: Update) -> Layout:
    shapes = {name: tuple(tensor.shape) for name, tensor in update.tensors.items()}
    shapes |= {name: patch.shape for name, patch in update.patches.items()}
    return Layout(update.files, shapes)


class ManagedEngine:
    def __init__(
        self, build: Callable[[Path], Engine], folder: Path, layout: Layout, version: int
    ) -> None:
        self.layout = layout
        self.vocabulary = vocabulary_of(layout.files)
        self.active: int | None = None
        self._folder = folder
        self._staged: Version | None = None
        self._lost: str | None = None
        self._tokenizer: Any = None
        self._tokenizer_lock = threading.Lock()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_files(folder, layout.files)
        with _loading(version):
            self._engine = build(folder)
            try:
                self.capacity, self.in_flight = read_settings(self._engine)
                self._options = set(getattr(self._engine, "job_options", ()))
            except BaseException:
                self.close()
                raise
        self.replicas = self._engine if isinstance(self._engine, Replicated) else None
        self._turn: AbstractContextManager[object] = (
            threading.Lock() if self.capacity == 1 else nullcontext()
        )

    @property
    def has_staged(self) -> bool:
        return self._staged is not None

    @property
    def is_lost(self) -> bool:
        return self._lost is not None

    def stage(self, update: Update) -> None:
        if update.version != self._staged:
            with _loading(update.version.number):
                self._engine.stage(update)
            self._staged = update.version

    def activate(self, update: Update) -> None:
        self.stage(update)
        with _loading(update.version.number):
            self._engine.activate(update)
        self.active, self._staged = update.version.number, None

    def generate(self, job: Job) -> list[Rollout]:
        if lacking := sorted(options_used(job) - self._options):
            raise InvalidError(f"the engine's job_options lack {', '.join(lacking)}")
        with self._turn:
            # `active` is read before the call and set after activation, so it is never too new.
            version = self.active
            if self._lost is not None or version is None:
                raise EngineLostError(self._lost or "the engine holds no weights")
            try:
                return with_spans(self._engine.generate(job), version, "the engine")
            except EngineLostError as error:
                self.declare_lost(describe(error))
                raise

    def tokenizer(self) -> Any:  # noqa: ANN401
        with self._tokenizer_lock:
            if self._tokenizer is None:
                self._tokenizer = load_tokenizer(self._folder)
            return self._tokenizer

    def declare_lost(self, why: str) -> None:
        self._lost = self._lost or why

    def require_alive(self) -> None:
        if self._lost is not None:
            raise EngineFailure(f"the engine was lost: {self._lost}")

    def close(self) -> None:
        self.declare_lost("the engine was closed")
        try:
            self._engine.close()
        except Exception as error:
            logger.warning("the engine failed to close: %s", describe(error))
        # A stuck thread may keep this object alive for ever, so release the model now.
        del self._engine
        self.replicas = None


def require_rollouts(rollouts: Sequence[Rollout], maker: str) -> list[Rollout]:
    if not isinstance(rollouts, Sequence) or not all(isinstance(r, Rollout) for r in rollouts):
        raise TypeError(f"{maker} must return a list of sparrowrl.Rollout")
    return list(rollouts)


def with_spans(rollouts: Sequence[Rollout], version: int, maker: str) -> list[Rollout]:
    """Gives `version` to each rollout that does not say which versions made it."""
    return [
        each
        if each.spans
        else replace(each, spans=[Span(version=version, start=0, stop=len(each.completion_tokens))])
        for each in require_rollouts(rollouts, maker)
    ]


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def read_settings(engine: Engine) -> tuple[int, bool]:
    capacity = engine.capacity
    if not isinstance(capacity, int) or not 1 <= capacity <= MAX_CAPACITY:
        raise ValueError(f"its capacity must be from 1 to {MAX_CAPACITY}, not {capacity!r}")
    return capacity, bool(engine.in_flight)


@contextmanager
def _loading(version: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"the engine failed to load version {version}: {describe(error)}"
        raise EngineFailure(message) from error
