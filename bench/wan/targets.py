"""Turns measurements into rows of a Markdown table, each with its target."""

from dataclasses import dataclass

from cases import FOLLOWERS, ROUND_TRIP, STREAMS, Direct, Relayed, Setting, rate_of

HEADING = "| Case | Target | TCP | Emulated | | Beside it |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    case: str
    target: str
    figure: str
    met: bool
    detail: str

    def markdown(self, congestion: str) -> str:
        verdict = "met" if self.met else "**missed**"
        cells = self.case, self.target, congestion, self.figure, verdict, self.detail
        return f"| {' | '.join(cells)} |"


def sparrow_rate(result: Direct) -> float:
    return rate_of(result.sparrow.delivery.size, result.sparrow.delivery.seconds, round_trips=2)


def rates(result: Direct) -> str:
    return (
        f"{result.sparrow.delivery.seconds:.2f} s; Mbit/s: Sparrow {sparrow_rate(result) / 1e6:.1f}"
        f", iperf3 {result.iperf_rate / 1e6:.1f}, nginx {result.http_rate / 1e6:.1f}"
    )


def clean(setting: Setting, result: Direct) -> list[Row]:
    delivery = result.sparrow.delivery
    ratio = delivery.seconds / (8 * delivery.size / setting.bits_per_second + 2 * ROUND_TRIP)
    target = "within 1.25x of bytes / rate + 2 round trips"
    return [Row("No loss", target, f"{ratio:.2f}x", ratio <= 1.25, rates(result))]


def lossy(setting: Setting, result: Direct) -> list[Row]:
    if setting.congestion == "cubic":
        ratio = sparrow_rate(result) / result.http_rate
        target, figure, met = "at least 3x one stream", f"{ratio:.1f}x", ratio >= 3
    else:
        ratio = sparrow_rate(result) / result.iperf_rate
        target = f"at least 90% of iperf3 on {STREAMS} streams"
        figure, met = f"{ratio:.0%}", ratio >= 0.9
    return [Row("0.1% loss", target, figure, met, rates(result))]


def relayed(result: Relayed) -> list[Row]:
    one, many, killed = result.one, result.many, result.relay_killed
    crossed = many.link_bytes / many.delivery.size
    slowdown = many.delivery.seconds / one.delivery.seconds
    twice = killed.delivery.received / (FOLLOWERS * killed.delivery.size) - 1
    case = f"{FOLLOWERS} behind a relay"
    return [
        Row(
            case,
            "WAN bytes at most 1.05x one delta",
            f"{crossed:.3f}x",
            crossed <= 1.05,
            f"one follower: {one.link_bytes / one.delivery.size:.3f}x; counting queue drops, "
            f"the hub sent {many.sent_bytes / many.delivery.size:.2f}x",
        ),
        Row(
            case,
            "time within 1.2x of one follower's",
            f"{slowdown:.2f}x",
            slowdown <= 1.2,
            f"{many.delivery.seconds:.2f} s against {one.delivery.seconds:.2f} s; "
            f"{many.cpu_seconds:.1f} s of CPU in all",
        ),
        Row(
            "Relay killed halfway",
            "all exact, under 10% fetched twice",
            f"{'exact' if killed.delivery.exact else 'WRONG'}, {twice:.1%}",
            killed.delivery.exact and twice < 0.1,
            f"{killed.delivery.seconds:.2f} s; WAN bytes "
            f"{killed.link_bytes / killed.delivery.size:.2f}x",
        ),
    ]
