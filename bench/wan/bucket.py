"""What a step costs the hub's uplink, with and without a bucket, counted on the link itself."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import synthetic
from lab import Lab, LabError, Report, Shape
from programs import BUCKET_FLAGS, start_client, start_hub, start_store

UPLINK = Shape(bits_per_second=100e6, round_trip=0.03)
ELEMENTS, CHANGES = 24_000_000, 6_000_000
MOST_DELTAS = 1.2


def measure(parent: Path, followers: int, steps: int, *, bucket: bool) -> float:
    generator = np.random.default_rng(0)
    weights = synthetic.round_to_bf16(
        synthetic.WEIGHT_DEVIATION * generator.standard_normal(ELEMENTS, dtype=np.float32)
    )
    with tempfile.TemporaryDirectory(dir=parent) as folder, Lab(Path(folder)) as lab:
        run, path = lab.folder / "run", lab.folder / "next.safetensors"
        home, far = lab.host("home"), lab.host("far")
        link = lab.link(home, far, UPLINK)
        start_hub(home, run, *BUCKET_FLAGS * bucket, environment=start_store(far) if bucket else {})
        publisher = start_client(home, "publisher", "publisher", run)
        publisher.report()

        def step() -> Report:
            weights[generator.integers(0, ELEMENTS, CHANGES)] ^= generator.integers(
                1, 32, CHANGES, np.uint16
            )
            path.write_bytes(synthetic.shard_header({"w": (ELEMENTS,)}) + weights.tobytes())
            publisher.tell(f"0 {path}\n")
            return publisher.report()

        step()
        fleet = [start_client(far, "follower", f"f{n}", run, seed=path) for n in range(followers)]
        for follower in fleet:
            follower.report()
        before, sizes, seconds = link.bytes_from(home), [], []
        for _ in range(steps):
            version = step()
            staged = [follower.report() for follower in fleet]
            if {each["version"] for each in staged} != {version["version"]}:
                raise LabError("a follower missed a version")
            sizes.append(version["bytes"])
            seconds.append(max(each["at"] for each in staged) - version["began"])
        deltas = (link.bytes_from(home) - before) / sum(sizes)
    source, megabytes = "bucket" if bucket else "hub", statistics.mean(sizes) / 1e6
    row = f"| {followers} | {source} | {megabytes:.1f} MB | {deltas:.2f} |"
    print(f"{row} {statistics.median(seconds):.1f} s |", flush=True)
    return deltas


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-bucket ARGS=", description=__doc__)
    parser.add_argument("--followers", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"))
    arguments = parser.parse_args()
    print("| Followers | From | A delta | On the uplink, in deltas | Until all have it |")
    print("|---|---|---|---|---|")
    worst = 0.0
    try:
        for count in arguments.followers:
            measure(arguments.dir, count, 2, bucket=False)
            worst = max(worst, measure(arguments.dir, count, 10, bucket=True))
    except LabError as error:
        sys.exit(str(error))
    if worst > MOST_DELTAS:
        sys.exit(f"missed the target of {MOST_DELTAS} deltas a step")


if __name__ == "__main__":
    main()
