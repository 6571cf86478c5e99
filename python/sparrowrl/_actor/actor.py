"""An actor: a follower whose engine runs jobs, stages each new version meanwhile, and switches."""

from __future__ import annotations

import functools
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from sparrowrl._actor.engine import Engine
from sparrowrl._actor.follower import ActorFollower, Update
from sparrowrl._actor.health import serving_health
from sparrowrl._actor.hub_wait import await_hub
from sparrowrl._actor.job_runner import JobRunner
from sparrowrl._actor.managed_engine import EngineFailure, Layout, ManagedEngine, layout_of
from sparrowrl._actor.sampler import Sampler
from sparrowrl._binding.library import SLICE_MS, StrPath, logger
from sparrowrl._errors import SparrowError, WaitTimeoutError
from sparrowrl._rollouts import Job, Rollout
from sparrowrl._signals import Signalled, raising_on

_MAX_FAILURES_IN_A_ROW = 3
_MAX_TASK_BYTES = 64


class _NeedsEngine(Exception):
    """Leaves an update unapplied, so that the next one has whole tensors for a new engine."""

    def __init__(self, update: Update) -> None:
        self.layout, self.version = layout_of(update), update.version.number


def run_actor(
    hub: str | None = None,
    *,
    engine: Callable[[Path], Engine] | None = None,
    rollout: Callable[[Job, Sampler], Sequence[Rollout]] | None = None,
    task: str | None = None,
    stop: threading.Event | None = None,
    name: str | None = None,
    seed: StrPath | None = None,
    fetch_base: bool = True,
    keep: StrPath | None = None,
    region: str | None = None,
    relay: str | None = None,
    advertise: str | None = None,
    threads: int | None = None,
    streams: int | None = None,
    scratch: StrPath | None = None,
    connect_timeout: float | None = None,
    wait_for_hub: float = 0,
    health: str | None = None,
) -> None:
    """Runs the hub's jobs until `stop` is set or, on the main thread, SIGTERM comes.

    Jobs that are not finished go back to the hub at once. `engine` builds an engine from a folder
    of the config and tokenizer files that the hub sends; the default uses transformers. `rollout`
    makes a job's samples, on a thread for each job; the default generates one turn. `task` is
    the name by which a trainer asks for that function: by default its `module:name`.

    After a failed update the actor takes no jobs until a new engine has loaded every tensor.
    Three failures in a row raise SparrowError.

    For `wait_for_hub` seconds at the start, the hub may be down and its URL's file missing.
    `health` is a PORT or HOST:PORT for a health check. The other arguments are as for Follower.
    """
    stopping = stop or threading.Event()
    with (
        suppress(Signalled),
        # A flag would go unseen during a long load, and SIGKILL may follow.
        raising_on(signal.SIGTERM),
        serving_health(health) as vitals,
        ExitStack() as opened,
    ):
        connect = functools.partial(
            ActorFollower,
            hub,
            task=default_task(rollout) if task is None else task,
            name=name,
            seed=seed,
            fetch_base=fetch_base,
            keep=keep,
            region=region,
            relay=relay,
            advertise=advertise,
            threads=threads,
            streams=streams,
            scratch=scratch,
            connect_timeout=connect_timeout,
        )
        if (follower := await_hub(connect, hub, wait_for_hub, stopping, vitals.beat)) is None:
            return
        opened.enter_context(follower)
        folder = opened.enter_context(tempfile.TemporaryDirectory("", "sparrow-engine-", scratch))
        logger.info("connected; waiting for the hub's newest weights")
        jobs = JobRunner(follower.handle, rollout or _one_turn)
        actor = _Actor(follower, jobs, engine or _transformers_engine, Path(folder, "model"))
        vitals.about = actor.about
        actor.serve(stopping, vitals.beat)


def default_task(rollout: object) -> str | None:
    """Names a rollout function, or the text that named it, within the limit on a task's name."""
    if rollout is None:
        return None
    named: Any = rollout if hasattr(rollout, "__name__") else type(rollout)
    name = rollout if isinstance(rollout, str) else f"{named.__module__}:{named.__name__}"
    return name.encode(errors="replace")[-_MAX_TASK_BYTES:].decode(errors="ignore")


class _Actor:
    """Keeps an engine only while its weights are exactly those of the last update."""

    def __init__(
        self,
        follower: ActorFollower,
        jobs: JobRunner,
        build: Callable[[Path], Engine],
        folder: Path,
    ) -> None:
        self._follower, self._jobs, self._build, self._folder = follower, jobs, build, folder
        self._engine: ManagedEngine | None = None
        self._failures = 0

    def about(self) -> dict[str, object]:
        """For the health check, from any thread."""
        engine = self._engine
        version, replicas = (engine.active, engine.replicas) if engine else (None, None)
        serving = replicas.serving if replicas else int(version is not None)
        state = "ready" if engine and serving and not engine.is_lost else "loading"
        try:
            state = state if self._follower.is_connected else "waiting for the hub"
        except SparrowError:
            state = "stopping"
        return {"state": state, "version": version, "replicas": serving}

    def serve(self, stop: threading.Event, beat: Callable[[], None]) -> None:
        try:
            self._jobs.start()
            while not stop.is_set():
                beat()
                self._jobs.require_running()
                try:
                    self._advance()
                except EngineFailure as failure:
                    self._recover(failure)
        finally:
            self._leave()

    def _advance(self) -> None:
        """Waits briefly for the next event: a version to stage, or the time to activate one."""
        engine, patience = self._engine, SLICE_MS / 1000
        if engine is None and not self._failures:
            self._build_first_engine(patience)
            return
        if engine is not None:
            engine.require_alive()
        if engine is not None and engine.active is not None:
            self._load_replacements(engine)
            self._stage(engine, 0 if engine.has_staged else patience)
        try:
            self._activate(patience if self._awaits_turn() else 0)
        except _NeedsEngine as needed:
            layout, version = needed.layout, needed.version
        else:
            return
        self._replace_engine(layout, version)

    def _build_first_engine(self, patience: float) -> None:
        """From a preview, since the hub would take an update that is not applied for a failure."""
        try:
            with self._follower.preview(patience) as update:
                layout, version = layout_of(update), update.version.number
        except WaitTimeoutError:
            return
        self._replace_engine(layout, version)

    def _awaits_turn(self) -> bool:
        return self._engine is None or self._engine.active is None or self._engine.has_staged

    def _load_replacements(self, engine: ManagedEngine) -> None:
        if engine.replicas is not None and engine.replicas.wants_weights:
            with suppress(WaitTimeoutError), self._follower.view() as update:
                if layout_of(update) == engine.layout:
                    engine.replicas.load_replacements(update)

    def _stage(self, engine: ManagedEngine, patience: float) -> None:
        with suppress(WaitTimeoutError), self._follower.preview(patience) as update:
            if layout_of(update) == engine.layout:
                engine.stage(update)

    def _activate(self, patience: float) -> None:
        with suppress(WaitTimeoutError), self._follower.update(timeout=patience) as update:
            began = time.monotonic()
            if self._engine is None or layout_of(update) != self._engine.layout:
                raise _NeedsEngine(update)
            self._engine.activate(update)
            self._failures = 0
            pause = time.monotonic() - began
            logger.info("activated version %d in %.3f s", update.version.number, pause)

    def _replace_engine(self, layout: Layout, version: int) -> None:
        self._withdraw("the model's config, tokenizer or shapes have changed")
        logger.info("building an engine for version %d", version)
        engine = self._engine = ManagedEngine(self._build, self._folder, layout, version)
        self._follower.reset_engine(engine.capacity, must_drain=not engine.in_flight)
        self._jobs.engine = engine

    def _recover(self, failure: EngineFailure) -> None:
        self._failures += 1
        if self._failures == _MAX_FAILURES_IN_A_ROW:
            raise SparrowError(f"{failure} ({self._failures} tries)") from failure.__cause__
        logger.warning("%s; out of service until it has reloaded", str(failure))
        self._withdraw(str(failure))

    def _withdraw(self, why: str) -> None:
        if self._engine is not None:
            self._follower.reset_engine(self._engine.capacity, must_drain=True)
        self._close_engine(why)

    def _close_engine(self, why: str) -> None:
        engine, self._engine = self._engine, None
        self._jobs.abandon(why)
        if engine is not None:
            engine.close()
        self._jobs.await_threads()

    def _leave(self) -> None:
        try:
            self._jobs.stop()
            # Leave before closing the engine, so that the jobs go back without using up an attempt.
            # If the hub is gone, their leases expire.
            with suppress(SparrowError):
                self._follower.leave()
        finally:
            self._close_engine("the actor has left")


def _one_turn(job: Job, sampler: Sampler) -> Sequence[Rollout]:
    return sampler.generate(job)


def _transformers_engine(folder: Path) -> Engine:
    from sparrowrl.engines.transformers import TransformersEngine

    return TransformersEngine(folder)
