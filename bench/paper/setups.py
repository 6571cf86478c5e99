"""What a case consists of, at full size. Fields are named as in a scenario of `sparrow plan`."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from simulated_runs import load

# Two batches start on version 0, and the next two still show it.
WARM_UP_BATCHES = 4
NO_LIMIT = 1e6
LEAST_S = 0.001

# Assumed.
PAUSE_S = 1
COPY_BYTES_A_SECOND = 25e9
# Measured for the first release, on a Zen 3: the codec's case late-1, with two threads to encode,
# and drafts that are joined into fresh memory.
ENCODE_BYTES_A_SECOND = {"adaptive": 7.21e9, "varint": 7.21e9, "dense": 2 * 0.69e9}
STAGE_BYTES_A_SECOND = 268e6 / 0.0045
# The paper's 5 s for an 8B model.
PAPER_EXTRACT_BYTES_A_SECOND = 16.38e9 / 5


@dataclass(frozen=True)
class Workload:
    parameters: float
    share_changed: float
    train_seconds: float
    prompts: int
    group: int
    median_tokens: float
    sigma: float = 0
    max_tokens: int = 8192
    bytes_per_token: float = 8
    max_lag: int = 1
    in_flight: bool = False

    @property
    def model_bytes(self) -> float:
        return 2 * self.parameters


@dataclass(frozen=True)
class Engine:
    tokens_per_second: float
    capacity: int
    sequence_tokens_per_second: float = NO_LIMIT
    pause_seconds: float = PAUSE_S


@dataclass(frozen=True)
class Region:
    engines: tuple[Engine, ...]
    mbit_per_second: float | None  # None is a link that is not shaped
    round_trip_ms: float


@dataclass(frozen=True)
class System:
    encoding: str = "adaptive"
    streams: int = 8
    relays: bool = True
    scheduler: str = "default"
    codec: str = "measured"  # how long it takes: or "paper", or "none"


SPARROW = System()
VARINT = System(encoding="varint")
DENSE = System(encoding="dense")
DENSE_ON_ONE = replace(DENSE, streams=1)
PAPER = System(encoding="varint", streams=4, scheduler="paper", codec="paper")


@dataclass(frozen=True)
class Case:
    work: Workload
    regions: tuple[Region, ...]
    system: System = SPARROW
    steps: int = 6  # an even number, since at a lag of 1 long and short steps can alternate
    seed: int = 1

    @property
    def batches(self) -> int:
        return WARM_UP_BATCHES + self.steps

    @property
    def extract_seconds(self) -> float:
        pace = {
            "measured": 1 / COPY_BYTES_A_SECOND + 1 / ENCODE_BYTES_A_SECOND[self.system.encoding],
            "paper": 1 / PAPER_EXTRACT_BYTES_A_SECOND,
            "none": 0,
        }
        return self.work.model_bytes * pace[self.system.codec]

    @property
    def stage_seconds(self) -> float:
        return 0 if self.system.codec == "none" else self.work.model_bytes / STAGE_BYTES_A_SECOND

    @property
    def is_ideal(self) -> bool:
        return self.regions[0].mbit_per_second is None

    def using(self, system: System) -> "Case":
        # A dense step takes minutes, and they are all alike.
        return replace(self, system=system, steps=2 if system.encoding == "dense" else self.steps)

    def at(self, mbit_per_second: float) -> "Case":
        return replace(
            self, regions=tuple(replace(r, mbit_per_second=mbit_per_second) for r in self.regions)
        )

    def ideal(self) -> "Case":
        engines = tuple(engine for region in self.regions for engine in region.engines)
        regions, steps = (Region(engines, None, 0),), max(self.steps, Case.steps)
        return replace(self, regions=regions, system=System(codec="none"), steps=steps)

    def wire_alone(self) -> "Case":
        """One actor does the fleet's work, and no time is charged for the codec."""
        (region,) = self.regions
        engine = Engine(sum(e.tokens_per_second for e in region.engines), self.work.prompts)
        system = replace(self.system, codec="none")
        return replace(self, regions=(replace(region, engines=(engine,)),), system=system)

    def scenario(self, delta_bytes: float) -> dict[str, Any]:
        """The same case for `sparrow plan`, whose own ideal stands for an ideal case."""
        batch = asdict(self.work)
        system = asdict(self.system) | {"name": "case", "encoding": "adaptive"}
        del system["codec"]
        system |= {
            "extract_seconds": max(self.extract_seconds, LEAST_S),
            "stage_seconds": self.stage_seconds,
        }
        if self.system.codec == "none":
            system["decode_seconds"] = 0
        return {
            "format": 1,
            "model": {name: batch.pop(name) for name in ("parameters", "share_changed")},
            "trainer": {"train_seconds": batch.pop("train_seconds"), "copy_seconds": LEAST_S},
            "batch": batch,
            "regions": [
                {
                    "mbit_per_second": region.mbit_per_second or NO_LIMIT,
                    "round_trip_ms": region.round_trip_ms,
                    "lan_mbit_per_second": NO_LIMIT,
                    "actors": [asdict(engine) for engine in region.engines],
                }
                for region in self.regions
            ],
            "systems": [system | {"delta_bytes": delta_bytes}],
            "steps": self.steps,
            "seed": self.seed,
        }


def _read_region(region: dict[str, Any], uplink_share: float) -> Region:
    engines = []
    for kind in region["actors"]:
        fields = {name: kind[name] for name in Engine.__dataclass_fields__ if name in kind}
        engines += [Engine(**fields)] * kind.get("count", 1)
    return Region(
        tuple(engines), min(region["mbit_per_second"], uplink_share), region["round_trip_ms"]
    )


def read_setup(name: str) -> Case:
    """The lab's links share nothing, so each region gets an equal part of the trainer's uplink."""
    scenario = load(name)
    trainer, regions = scenario["trainer"], scenario["regions"]
    share = trainer.get("mbit_per_second", NO_LIMIT) / len(regions)
    return Case(
        Workload(**scenario["model"], train_seconds=trainer["train_seconds"], **scenario["batch"]),
        tuple(_read_region(region, share) for region in regions),
    )
