"""The paper's set-ups, varied and run through `sparrow plan`."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SCENARIOS = ROOT / "examples" / "scenarios"
PARAMETERS_8B = 8.19e9

Json = dict[str, Any]


def load(name: str) -> Json:
    return json.loads(re.sub(r"//.*", "", (SCENARIOS / f"paper-{name}.jsonc").read_text()))


def vary(
    name: str,
    *,
    trainer: Json | None = None,
    batch: Json | None = None,
    actors: Json | None = None,
    **link: object,
) -> Json:
    """A set-up with some fields replaced, in every region."""
    scenario = load(name)
    scenario["trainer"] |= trainer or {}
    scenario["batch"] |= batch or {}
    for region in scenario["regions"]:
        region |= link
        for group in region["actors"]:
            group |= actors or {}
    return scenario


def at_rate(mbit_per_second: float, **changes: Any) -> Json:  # noqa: ANN401
    """The 8B set-up, with its link as the only limit on bandwidth."""
    return vary("8b", trainer={"mbit_per_second": None}, mbit_per_second=mbit_per_second, **changes)


def papers_system(scenario: Json, **changes: object) -> Json:
    """The paper's configuration, as `sparrow plan` has it by default."""
    seconds = 5 * scenario["model"]["parameters"] / PARAMETERS_8B
    usual = {
        "encoding": "varint",
        "streams": 4,
        "scheduler": "paper",
        "joins": False,
        "extract_seconds": seconds,
    }
    return usual | changes


def dense_system(streams: int) -> Json:
    return {"encoding": "raw", "streams": streams}


@dataclass(frozen=True)
class Planner:
    command: Path

    def run(self, scenario: Json, **systems: Json) -> dict[str, Json]:
        """Each system's figures by its name, and the ideal's."""
        listed = [{"name": name} | system for name, system in systems.items()]
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(scenario | {"systems": listed}, file)
            file.flush()
            line = [self.command, "plan", file.name, "--json"]
            report = json.loads(subprocess.check_output(line, timeout=1800))
        return {"ideal": report["ideal"]} | {each["name"]: each for each in report["systems"]}

    def compare(self, scenario: Json, **others: Json) -> dict[str, Json]:
        return self.run(scenario, paper=papers_system(scenario), sparrow={}, **others)

    def transfer(self, mbit_per_second: float, **systems: Json) -> dict[str, Json]:
        """The wire alone: one actor, one version at a time, and no codec."""
        scenario = at_rate(mbit_per_second, batch={"max_lag": 0}, actors={"count": 1}) | {
            "steps": 2
        }
        scenario["trainer"]["copy_seconds"] = 0.001
        bare = {"extract_seconds": 0.001, "decode_seconds": 0, "stage_seconds": 0}
        return self.run(scenario, **{name: each | bare for name, each in systems.items()})
