"""What a joiner costs the hub, its relay and a live follower, on emulated links."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import synthetic
from lab import Lab, LabError, Process, Report, Shape
from programs import SPARROW, start_client, start_hub

MODEL = "Qwen3-0.6B"
FAST = Shape(bits_per_second=1e9, round_trip=0.03)
STEP_SECONDS = 2.0
QUIET_STEPS = 5
MOST_BESIDE_A_RELAY = 0.01

THIN = Shape(bits_per_second=8e6, round_trip=0.05)
THIN_JOINERS = 8
THIN_ELEMENTS = 6_000_000
# A step a second then takes 3% of the link.
THIN_CHANGES = 26_000
MOST_BEHIND = 1


class Run:
    """A hub and a publisher at home, and a region behind one link."""

    def __init__(self, lab: Lab, shape: Shape, hub: Path) -> None:
        self.folder = lab.folder / "run"
        self.home, self.region = lab.host("home"), lab.host("region")
        self.link = lab.link(self.home, self.region, shape)
        start_hub(self.home, self.folder, program=hub)
        self._publisher = start_client(self.home, "publisher", "publisher", self.folder)
        self._publisher.report()

    def publish(self, checkpoint: Path) -> Report:
        self._publisher.tell(f"0 {checkpoint}\n")
        return self._publisher.report()

    def follow(self, name: str, **settings: object) -> Process:
        return start_client(self.region, "follower", name, self.folder, **settings)


@contextlib.contextmanager
def open_run(parent: Path, shape: Shape, hub: Path) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(dir=parent) as folder, Lab(Path(folder)) as lab:
        yield Run(lab, shape, hub)


def beside_a_relay(parent: Path, hub: Path) -> bool:
    with open_run(parent, FAST, hub) as run:
        pair = [run.folder.with_name(name) for name in ("even", "odd")]
        synthetic.write_pair(synthetic.MODELS[MODEL], *pair)
        anchor_bytes = run.publish(pair[0])["bytes"]
        run.publish(pair[1])
        relay = run.follow("relay", region="r", relay="127.0.0.1:0", seed=pair[1])
        relay.report()

        def step() -> float:
            """How long the relay takes to stage a new version."""
            version = run.publish(pair[0])
            pair.reverse()
            staged = relay.report()
            if staged["version"] != version["version"]:
                raise relay.failure("missed a version")
            time.sleep(STEP_SECONDS)
            return float(staged["at"] - version["began"])

        print(f"| A joiner of {MODEL} | MB on the hub's link | Of an anchor | Seconds |")
        print("|---|---|---|---|")
        shares = []
        for title, settings in {"Alone": {}, "Beside a relay": {"region": "r"}}.items():
            before, began = run.link.bytes_from(run.home), time.monotonic()
            joiner = run.follow("joiner", **settings)
            seconds = joiner.report()["at"] - began
            crossed = run.link.bytes_from(run.home) - before
            joiner.kill()
            shares.append(crossed / anchor_bytes)
            print(f"| {title} | {crossed / 1e6:.3f} | {shares[-1]:.3%} | {seconds:.1f} |")

        # More steps than a snapshot is reused for, so the next joiner needs a new one.
        quiet = [step() for _ in range(2 * QUIET_STEPS)][QUIET_STEPS:]
        joiner, busy = run.follow("joiner", region="r"), []
        while not list(joiner.reports()):
            joiner.check_alive()
            time.sleep(0.2)
            busy.append(step())
        ratio = max(busy) / statistics.median(quiet)
        print(f"\nWhile it served a joiner, the relay staged all {len(busy)} new versions.")
        print(f"The slowest took {max(busy):.2f} s, {ratio:.1f} times as long as usual.\n")
        return shares[-1] < MOST_BESIDE_A_RELAY


def on_a_full_link(parent: Path, hub: Path) -> bool:
    generator = np.random.default_rng(0)
    masters = synthetic.WEIGHT_DEVIATION * generator.standard_normal(
        THIN_ELEMENTS, dtype=np.float32
    )
    weights = synthetic.round_to_bf16(masters)
    with open_run(parent, THIN, hub) as run:
        path = run.folder.with_name("next.safetensors")

        def step() -> Report:
            weights[generator.integers(0, THIN_ELEMENTS, THIN_CHANGES)] ^= 1
            path.write_bytes(synthetic.shard_header({"w": (THIN_ELEMENTS,)}) + weights.tobytes())
            return run.publish(path)

        anchor_bytes = step()["bytes"]
        live = run.follow("live", seed=path)
        staged = live.report()["version"]
        began, before = time.monotonic(), run.link.bytes_from(run.home)
        joining = [run.follow(f"joiner{number}") for number in range(THIN_JOINERS)]
        versions, delays, behind = {}, [], 0
        while joining:
            newest = step()
            versions[newest["version"]] = newest
            for report in live.reports():
                staged = report["version"]
                delays.append(report["at"] - versions[staged]["began"])
            behind = max(behind, newest["version"] - staged)
            joining = [each for each in joining if not list(each.reports())]
            time.sleep(max(0, began + len(versions) - time.monotonic()))
            if len(versions) > 10 * THIN_JOINERS * anchor_bytes / 1e6:
                raise LabError("the joiners do not finish")
        seconds, crossed = time.monotonic() - began, run.link.bytes_from(run.home) - before
    rate = (THIN.bits_per_second or 0) / 8
    print(
        f"{THIN_JOINERS} joiners of {anchor_bytes / 1e6:.1f} MB took {seconds:.0f} s, and kept the "
        f"link {crossed / seconds / rate:.0%} full with {crossed / 1e6:.0f} MB.\n"
        f"The live follower, whose steps need {newest['bytes'] / rate:.1%} of the link, was at "
        f"most {behind} behind.\n"
        f"A version took {statistics.median(delays):.2f} s, and at most {max(delays):.2f}."
    )
    return behind <= MOST_BEHIND


PARTS = {"relay": beside_a_relay, "live": on_a_full_link}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-joins ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--hub", type=Path, default=SPARROW, help="another release's `sparrow`")
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="with 6 GB free")
    arguments = parser.parse_args()
    try:
        missed = [name for name in arguments.parts if not PARTS[name](arguments.dir, arguments.hub)]
    except LabError as error:
        sys.exit(str(error))
    if missed:
        sys.exit(f"missed the target of: {', '.join(missed)}")


if __name__ == "__main__":
    main()
