"""Measures delivery over an emulated WAN, and prints each target as met or missed."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cases
import targets
from lab import LabError, check_machine
from payloads import Payload, Segments, Versions

PAYLOADS: dict[str, Callable[[Path], Payload]] = {"transport": Segments, "end-to-end": Versions}
CASES: dict[str, Callable[[cases.Setting], list[targets.Row]]] = {
    "clean": lambda setting: targets.clean(setting, cases.direct(setting, loss=0)),
    "loss": lambda setting: targets.lossy(setting, cases.direct(setting, cases.LOSS)),
    "relay": lambda setting: targets.relayed(cases.relayed(setting)),
}
CONGESTION = ["bbr", "cubic"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-wan ARGS=", description=__doc__)
    for flag, choices in ("--payloads", PAYLOADS), ("--cases", CASES), ("--tcp", CONGESTION):
        parser.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--rounds", type=int, default=3, help="timed deliveries a case")
    parser.add_argument(
        "--keep-window", action="store_true", help="turn off the hub's tcp_slow_start_after_idle"
    )
    parser.add_argument("--dir", default="/var/tmp", help="where to put about 5 GB of files")
    return parser.parse_args()


def measure(payload: Payload, arguments: argparse.Namespace, folder: Path) -> None:
    rate = cases.BITS_PER_SECOND * payload.link_scale
    lines = [f"### {payload.title}; {rate / 1e6:.0f} Mbit/s, {cases.ROUND_TRIP * 1e3:.0f} ms", ""]
    lines.append(targets.HEADING)
    for case in arguments.cases:
        for congestion in arguments.tcp:
            print(f"{folder.name}, {case}, {congestion}", file=sys.stderr)
            setting = cases.Setting(
                payload, congestion, arguments.rounds, folder / "logs", arguments.keep_window
            )
            lines += [row.markdown(congestion) for row in CASES[case](setting)]
    print(*lines, "", sep="\n", flush=True)


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    check_machine()
    offered = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split()
    if missing := set(arguments.tcp) - set(offered):
        raise LabError(f"this kernel lacks {missing.pop()}: load its module, or choose with --tcp")
    print(f"Emulated on {os.cpu_count()} cores, Linux {os.uname().release}.\n")
    with tempfile.TemporaryDirectory(prefix="sparrow-wan-", dir=arguments.dir) as scratch:
        for name in arguments.payloads:
            folder = Path(scratch, name)
            folder.mkdir()
            measure(PAYLOADS[name](folder), arguments, folder)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"bench-wan: {error}")
