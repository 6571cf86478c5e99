"""The two things that each case sends: a file of segments, and a model's next version."""

import hashlib
import json
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import synthetic
from lab import Host, Lab, Process, Report, run
from programs import SPARROW, start_client, start_hub

# About what a step of an 8B model comes to. A smaller payload gets a link slower in proportion.
FULL_SIZE_BYTES = 64 * 10**6
# The anchor of this many weights is about that large.
SEGMENT_ELEMENTS = 48_000_000
MODEL = synthetic.MODELS["Qwen3-0.6B"]


@dataclass(frozen=True)
class Delivery:
    seconds: float  # until the last follower had it
    size: int
    received: int  # by all the followers together
    exact: bool


class Payload(ABC):
    """Keeps one run folder, which each case's hub opens in turn."""

    title: str
    sample: Path  # the same bytes, for other programs to send
    link_scale: float

    def __init__(self, folder: Path, first_version: Path) -> None:
        self.run = folder / "run"
        self._received: dict[Process, int] = {}
        self._reports: dict[Process, Report] = {}
        self._began = 0.0
        with Lab(folder / "logs") as lab:
            host = lab.host("trainer")
            start_hub(host, self.run)
            host.run(SPARROW, "publish", first_version, "--hub", f"@{self.run}/trainer.url")

    def serve(self, host: Host, congestion: str) -> None:
        self._congestion = congestion
        start_hub(host, self.run, congestion=congestion)

    @abstractmethod
    def join(self, host: Host, name: str, **settings: object) -> Process:
        """Starts a follower, and waits until it is ready for the next delivery."""

    @abstractmethod
    def send(self, followers: list[Process]) -> None: ...

    def await_all(self, followers: list[Process]) -> None:
        self._reports = {follower: follower.report() for follower in followers}

    @abstractmethod
    def check(self) -> Delivery: ...

    def _delivery(self, size: int, exact: bool) -> Delivery:
        reports = self._reports
        totals = {follower: report["received"] for follower, report in reports.items()}
        received = sum(totals[follower] - self._received.get(follower, 0) for follower in totals)
        self._received |= totals
        seconds = max(report["at"] for report in reports.values()) - self._began
        return Delivery(seconds, size, received, exact)


class Segments(Payload):
    """The hub serves a stored file, and its clients verify the pieces and decode nothing."""

    def __init__(self, folder: Path) -> None:
        masters = np.random.default_rng(0).standard_normal(SEGMENT_ELEMENTS, dtype=np.float32)
        weights = synthetic.round_to_bf16(synthetic.WEIGHT_DEVIATION * masters)
        synthetic.write_model(folder / "model", {"weight": weights.shape}, weights)
        super().__init__(folder, folder / "model")
        self.sample = max((self.run / "versions").iterdir(), key=lambda path: path.stat().st_size)
        self._sha256 = hashlib.sha256(self.sample.read_bytes()).hexdigest()
        self.link_scale = 1
        self.title = f"The transport alone: {self.sample.stat().st_size / 1e6:.1f} MB of segments"

    def join(self, host: Host, name: str, **settings: object) -> Process:
        fetcher = start_client(host, "fetcher", name, self.run, self._congestion, **settings)
        fetcher.report()
        return fetcher

    def send(self, followers: list[Process]) -> None:
        self._began = time.monotonic()
        for follower in followers:
            follower.tell("fetch\n")

    def check(self) -> Delivery:
        for follower in self._reports:
            follower.tell("check\n")
        hashes = {follower.report()["sha256"] for follower in self._reports}
        return self._delivery(self.sample.stat().st_size, hashes == {self._sha256})


class Versions(Payload):
    """A publisher beside the hub steps back and forth between two checkpoints."""

    def __init__(self, folder: Path) -> None:
        pair = folder / "base", folder / "next"
        synthetic.write_pair(MODEL, *pair)
        super().__init__(folder, pair[0])
        self._checkpoints = {run(SPARROW, "digest", path).strip(): path for path in pair}
        self._newest: Report = {"digest": next(iter(self._checkpoints))}
        self.sample = folder / "step.delta"
        step = json.loads(run(SPARROW, "diff", *pair, "-o", self.sample, "--json"))
        size = self.sample.stat().st_size
        self.link_scale = size / FULL_SIZE_BYTES
        self.title = (
            f"End to end: a {MODEL.size / 1e9:.2f} GB model, {step['share_changed']:.2%} changed, "
            f"a delta of {size / 1e6:.2f} MB"
        )

    def _start(self, host: Host, kind: str, name: str, **settings: object) -> Process:
        seed = self._checkpoints[self._newest["digest"]]
        return start_client(host, kind, name, self.run, self._congestion, seed=seed, **settings)

    def serve(self, host: Host, congestion: str) -> None:
        super().serve(host, congestion)
        self._publisher = self._start(host, "publisher", "publisher")
        self._newest = self._publisher.report()

    def join(self, host: Host, name: str, **settings: object) -> Process:
        follower = self._start(host, "follower", name, **settings)
        self._received[follower] = follower.report()["received"]
        return follower

    def send(self, followers: list[Process]) -> None:
        (self._expected,) = self._checkpoints.keys() - {self._newest["digest"]}
        self._publisher.tell(f"0 {self._checkpoints[self._expected]}\n")

    def check(self) -> Delivery:
        self._newest = self._publisher.report()
        self._began = self._newest["began"]
        exact = {report["digest"] for report in self._reports.values()} == {self._expected}
        return self._delivery(self._newest["bytes"], exact)
