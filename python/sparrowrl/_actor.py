"""An actor: a follower whose engine runs jobs, and takes each new version between them."""

from __future__ import annotations

import ctypes
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sparrowrl import _abi
from sparrowrl._errors import InvalidError, MismatchError, SparrowError, WaitTimeoutError
from sparrowrl._follower import Follower, Update
from sparrowrl._library import SLICE_MS, StrPath, address_of, logger
from sparrowrl.engines import Engine
from sparrowrl.rollouts import job_from_bytes, rollouts_to_bytes

_MAX_FAILED_UPDATES_IN_A_ROW = 3
_LEAVE_MS = 2000


class _Terminated(BaseException):
    """Not an Exception, so that no engine takes it for a failure of its own."""


class _NeedsWholeTensors(Exception):
    """The model is another one now, and a new engine cannot start from patches."""


class _EngineFailure(Exception):
    """Tells an engine's failure from the follower's own."""


def run_actor(
    hub: str | None = None,
    *,
    engine: Callable[[Path], Engine] | None = None,
    stop: threading.Event | None = None,
    name: str | None = None,
    seed: StrPath | None = None,
    region: str | None = None,
    relay: str | None = None,
    advertise: str | None = None,
    threads: int | None = None,
    streams: int | None = None,
    scratch: StrPath | None = None,
    connect_timeout: float | None = None,
) -> None:
    """Runs the hub's jobs until `stop` is set or, on the main thread, SIGTERM comes.

    Jobs that are not finished go back to the hub at once. `engine` builds an engine from a folder
    of the config and tokenizer files that the hub sends; the default uses transformers.

    After a failed update the actor takes no jobs until a new engine has loaded every tensor.
    Three failures in a row raise SparrowError. The other arguments are as for Follower.
    """
    with (
        suppress(_Terminated),
        _raising_on_sigterm(),
        _Actor(
            hub,
            name=name,
            seed=seed,
            region=region,
            relay=relay,
            advertise=advertise,
            threads=threads,
            streams=streams,
            scratch=scratch,
            connect_timeout=connect_timeout,
        ) as actor,
        tempfile.TemporaryDirectory(prefix="sparrow-engine-", dir=scratch) as folder,
    ):
        slot = _EngineSlot(engine or _transformers_engine, Path(folder, "model"))
        actor.serve(slot, stop or threading.Event())


class _EngineSlot:
    """Holds an engine only while its weights are exactly those of the last update."""

    def __init__(self, build: Callable[[Path], Engine], folder: Path) -> None:
        self.engine: Engine | None = None
        self._build, self._folder = build, folder
        self._built_from: object = None

    def apply(self, update: Update) -> None:
        engine, self.engine = self.engine, None
        shapes = {name: tuple(tensor.shape) for name, tensor in update.tensors.items()}
        shapes |= {name: patch.shape for name, patch in update.patches.items()}
        if (update.files, shapes) != self._built_from:
            engine = None
        if engine is None and update.patches:
            raise _NeedsWholeTensors
        try:
            if engine is None:
                self._write_files(update.files)
                engine = self._build(self._folder)
            for name, tensor in update.tensors.items():
                engine.write_tensor(name, tensor)
            for name, patch in update.patches.items():
                if len(patch.indices):
                    engine.write_patch(name, patch.indices.long(), patch.values)
        except Exception as error:
            raise _EngineFailure(
                f"the engine failed to load version {update.version.number}: {_describe(error)}"
            ) from error
        self.engine, self._built_from = engine, (update.files, shapes)

    def _write_files(self, files: Mapping[str, bytes]) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        # The library has refused any name that leads out of a folder.
        for name, contents in files.items():
            path = self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)


class _Actor(Follower):
    _capacity = 1

    def serve(self, slot: _EngineSlot, stop: threading.Event) -> None:
        failures = 0
        try:
            while not stop.is_set():
                try:
                    self._activate(slot)
                except _EngineFailure as failure:
                    failures += 1
                    if failures == _MAX_FAILED_UPDATES_IN_A_ROW:
                        raise SparrowError(f"{failure} ({failures} tries)") from failure.__cause__
                    logger.warning("%s; out of service until it has reloaded", str(failure))
                if slot.engine is not None:
                    failures = 0
                    self._run_next_job(slot.engine)
        finally:
            self._leave()

    def _activate(self, slot: _EngineSlot) -> None:
        patience = SLICE_MS / 1000 if slot.engine is None else 0
        with (
            suppress(WaitTimeoutError, _NeedsWholeTensors),
            self.update(timeout=patience) as update,
        ):
            slot.apply(update)
            logger.info("activated version %d", update.version.number)

    def _run_next_job(self, engine: Engine) -> None:
        leased = ctypes.POINTER(_abi.spw_job)()
        try:
            self._handle.call("take_job", SLICE_MS, leased)
        except WaitTimeoutError:
            return
        payload = leased.contents.payload
        label = f"job {leased.contents.index} of batch {leased.contents.batch}"
        try:
            job = job_from_bytes(ctypes.string_at(payload.data, payload.size))
            [rollouts] = engine.generate([job])
            result = rollouts_to_bytes(rollouts)
            tokens = sum(len(rollout.completion_tokens) for rollout in rollouts)
        except Exception as error:
            logger.warning("%s failed: %s", label, _describe(error))
            self._handle.call("fail_job", leased, _describe(error).encode(errors="replace"))
            return
        try:
            sent = _abi.spw_bytes(address_of(result), len(result))
            self._handle.call("finish_job", leased, sent, tokens)
        except (InvalidError, MismatchError) as error:
            logger.warning("%s failed: %s", label, error)

    def _leave(self) -> None:
        # If the hub is gone, the leases run out by themselves.
        with suppress(SparrowError):
            self._handle.call("leave", _LEAVE_MS)


@contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    """Raises, where a flag would wait for a job that may outlast the sender's patience."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def _transformers_engine(folder: Path) -> Engine:
    from sparrowrl.engines.transformers import TransformersEngine

    return TransformersEngine(folder)


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
