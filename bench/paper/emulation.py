"""Runs one case in miniature: the real hub, relays and followers, in the WAN lab."""

import contextlib
import json
import math
import sqlite3
import tempfile
from bisect import bisect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import synthetic
from lab import BUILD, PACKET_BYTES, Host, Lab, LabError, Link, Process, Report, Shape
from programs import RELAY_PORT, start_client, start_hub
from setups import Case, Engine, Region, Workload

PROGRAMS = BUILD / "bench/paper"
# A disk's waits would not shrink with the rest.
MEMORY_FOLDER = "/dev/shm"
# What Linux's default socket buffer lets one stream carry in a round trip.
WINDOW_BYTES = 3.5e6
PAYLOAD_BYTES_A_PACKET = 1448
SPARE_PACKETS = 3
# BBR paces each stream at its past share, which idles the link when a delta is only a few pieces.
CONGESTION = "cubic"
POLICIES = ["default", "paper", "paper-code", "even"]
# The longest silence of a trainer, in seconds at full size.
PATIENCE = 3600
# For models of up to 10 GB, up to 20 GB, and beyond.
SIZE_CLASSES = (10e9, 20e9)
SHRINK = {"adaptive": (240, 240, 480), "varint": (480, 480, 800), "dense": (800, 1200, 2400)}


@dataclass(frozen=True)
class Scale:
    shrink: int  # bytes are divided by this
    speedup: int  # and times by this

    @staticmethod
    def fitting(case: Case) -> "Scale":
        """As small as leaves a delta several pieces, a model more than one segment, and a TCP
        window a whole number of packets: 10 at a factor of 240."""
        size = bisect(SIZE_CLASSES, case.work.model_bytes)
        shrink = SHRINK[case.system.encoding][size]
        if case.system.encoding != "dense":
            return Scale(shrink, 6)
        is_fast = any((region.mbit_per_second or 0) > 1000 for region in case.regions)
        return Scale(shrink, 3 if is_fast else 10)

    def shape(self, region: Region, fetchers: int = 1) -> Shape:
        if region.mbit_per_second is None:
            return Shape()
        rate = region.mbit_per_second * 1e6 * self.speedup / self.shrink
        round_trip = region.round_trip_ms / 1000 / self.speedup
        window = round(WINDOW_BYTES / self.shrink / PAYLOAD_BYTES_A_PACKET)
        # More than fills the link would only lengthen its queue, where grants wait too.
        enough = math.ceil((rate / 8 * round_trip / PACKET_BYTES + SPARE_PACKETS) / fetchers)
        return Shape(rate, round_trip, congestion=CONGESTION, window_packets=min(window, enough))


@dataclass(frozen=True)
class Weights:
    elements: int
    even: Path
    odd: Path
    base: Path


def write_weights(folder: Path, work: Workload, scale: Scale, drift: float = 0) -> Weights:
    """Rounds fp32 masters before and after a step of the size that changes the model's share.

    Version 0 lies `drift` times as far back."""
    elements = round(work.parameters / scale.shrink)
    tile = min(elements, 4_000_037)
    generator = np.random.default_rng(0)
    masters = synthetic.WEIGHT_DEVIATION * generator.standard_normal(tile, dtype=np.float32)
    step = synthetic.STEP_DEVIATION * generator.standard_normal(tile, dtype=np.float32)
    even = odd = synthetic.round_to_bf16(masters)
    for _ in range(5):
        odd = synthetic.round_to_bf16(masters + step)
        step *= work.share_changed / np.mean(even != odd)
    folder.mkdir()
    base = synthetic.round_to_bf16(masters - drift * step)
    paths = [folder / f"{name}.safetensors" for name in ("even", "odd", "base")]
    for path, values in zip(paths, (even, odd, base), strict=True):
        synthetic.write_shard(path, {"weight": (elements,)}, values)
    return Weights(elements, *paths)


class Emulation:
    def __init__(self, lab: Lab, case: Case, weights: Weights, scale: Scale) -> None:
        self._lab, self._case, self._weights, self._scale = lab, case, weights, scale
        self._run = lab.folder / "run"
        self._home = lab.host("home")
        self._links: list[Link] = []
        self._regions: list[Host] = []
        self._actors: list[Process] = []
        self._hub_flags: list[object] = ["--threads", 1]
        self._hub_environment: dict[str, str] = {}
        self._settings = {
            **asdict(case.work),
            **asdict(case.system),
            "speedup": scale.speedup,
            "even": str(weights.even),
            "odd": str(weights.odd),
            "base": str(weights.base),
            "extract_seconds": case.extract_seconds,
            "stage_seconds": case.stage_seconds,
            "bytes_per_token": case.work.bytes_per_token / scale.shrink,
            "in_flight": int(case.work.in_flight),
            "batches": case.batches,
            "seed": case.seed,
            "join_seconds": 0,
        }

    def _environment(self, **more: object) -> dict[str, str]:
        return {"EMULATION": json.dumps(self._settings | more)}

    def _start_actor(
        self, host: Host, engine: Engine, join_seconds: float = 0, **settings: object
    ) -> Process:
        actor = start_client(
            host,
            "actor",
            f"actor{len(self._actors)}",
            self._run,
            CONGESTION,
            program=PROGRAMS / "paper_actor",
            environment=self._environment(**asdict(engine), join_seconds=join_seconds),
            **settings,
        )
        self._actors.append(actor)
        return actor

    def _routing(self, host: Host, place: int) -> dict[str, str]:
        routing = {"region": host.name} if self._case.system.relays else {}
        return routing | (
            {"relay": f"{host.address}:{RELAY_PORT}"} if routing and place == 0 else {}
        )

    def _link_region(self, region: Region, host: Host) -> None:
        shape = self._scale.shape(region, 1 if self._case.system.relays else len(region.engines))
        self._links.append(self._lab.link(self._home, host, shape))

    def _start_region(self, region: Region, host: Host) -> None:
        self._link_region(region, host)
        self._regions.append(host)
        for place, engine in enumerate(region.engines):
            routing = self._routing(host, place)
            _await(self._start_actor(host, engine, seed=self._weights.base, **routing), "pause")

    def _wan_bytes(self) -> int:
        return sum(link.bytes_from(self._home) for link in self._links)

    def _check_policy(self) -> None:
        with contextlib.closing(sqlite3.connect(self._run / "ledger.sqlite")) as ledger:
            (policy,) = ledger.execute("SELECT policy FROM run").fetchone()
        if POLICIES[policy] != self._case.system.scheduler:
            raise LabError(f"the hub ran the policy {POLICIES[policy]}")

    def _start(self) -> tuple[Process, Process]:
        """Returns the hub and the trainer, once every actor has version 0."""
        environment = self._environment()
        hub = start_hub(
            self._home,
            self._run,
            *self._hub_flags,
            congestion=CONGESTION,
            program=PROGRAMS / "paper_hub",
            environment=environment | self._hub_environment,
        )
        trainer = start_client(
            self._home,
            "publisher",
            "trainer",
            self._run,
            CONGESTION,
            program=PROGRAMS / "paper_trainer",
            environment=environment,
        )
        _await(trainer, "version")
        for number, region in enumerate(self._case.regions):
            self._start_region(region, self._lab.host(f"region{number}"))
        return hub, trainer

    def run(self, when_ready: Callable[[], None]) -> Report:
        hub, trainer = self._start()
        before = self._wan_bytes()
        when_ready()
        trainer.tell("start\n")
        events = []
        for _ in range(self._case.batches):
            events += _await(trainer, "batch", PATIENCE / self._scale.speedup)
        for number, actor in enumerate(self._actors):
            actor.check_alive()
            if "leaving the relay" in actor.log.read_text():
                raise actor.failure("left its relay, so the case is not the one that was meant")
            events += [{**event, "actor": number} for event in actor.reports()]
        record = {
            "events": events,
            "shrink": self._scale.shrink,
            "wan_bytes": self._wan_bytes() - before,
            "cpu_seconds": self._lab.cpu_seconds(),
        }
        hub.kill()
        self._check_policy()
        return record


def _await(process: Process, event: str, patience: float = 120) -> list[Report]:
    """Its reports, up to the next of that kind."""
    reports = [process.report(patience)]
    while reports[-1]["event"] != event:
        reports.append(process.report(patience))
    return reports


def emulate(
    case: Case, weights: Weights, scale: Scale, when_ready: Callable[[], None] = lambda: None
) -> Report:
    """The run's events, on the full-size clock. It starts once `when_ready` returns."""
    with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder, Lab(Path(folder)) as lab:
        return Emulation(lab, case, weights, scale).run(when_ready)
