"""One engine in a process of its own."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from sparrowrl._actor.engine import Engine
from sparrowrl._actor.follower import SharedUpdate, Update
from sparrowrl._rollouts import Job, Rollout
from sparrowrl.engines._hosted.process import (
    BUILD_SECONDS,
    UPDATE_SECONDS,
    EngineProcess,
    result_within,
)
from sparrowrl.engines._hosted.updates import Description, is_whole


class HostedEngine(Engine):
    """`name` is as for the command's --engine, and `options` must be JSON data."""

    def __init__(
        self, name: str, folder: str | os.PathLike[str], options: Mapping[str, Any]
    ) -> None:
        self._staged: Description | None = None
        self._process = EngineProcess({})
        try:
            built = self._process.start(
                "build", name=name, folder=os.fspath(folder), options=options
            )
            self.capacity, self.in_flight, self.job_options = result_within(built, BUILD_SECONDS)
        except BaseException:
            self._process.kill()
            self._process.await_end()
            raise

    def stage(self, update: Update) -> None:
        self._discard()
        self._staged = Description(update)
        staging = self._process.start("stage", description=self._staged.message)
        if result_within(staging, UPDATE_SECONDS) and isinstance(update, SharedUpdate):
            update.require_whole()

    def activate(self, update: Update) -> None:
        try:
            result_within(
                self._process.start("activate", is_whole=is_whole(update)), UPDATE_SECONDS
            )
        except BaseException:
            # Its weights may be torn, so no job may end on them.
            self._process.kill()
            raise
        finally:
            self._discard()

    def generate(self, job: Job) -> Sequence[Rollout]:
        return self._process.generate(job)

    def close(self) -> None:
        self._process.close()
        self._discard()

    def _discard(self) -> None:
        if self._staged is not None:
            self._staged.close()
        self._staged = None
