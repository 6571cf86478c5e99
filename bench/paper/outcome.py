"""What an emulated run's events come to, at full size."""

import statistics
from dataclasses import dataclass

from lab import Report
from setups import WARM_UP_BATCHES


@dataclass(frozen=True)
class Outcome:
    step_seconds: float
    tokens_per_second: float
    delta_bytes: float
    # Until the last actor has decoded a version, from the end of training or, if that is later,
    # from the arrival of the version before.
    transfer_seconds: float
    egress_bytes: float  # for each version, with the packets' headers

    def gap_to(self, ideal: "Outcome") -> float:
        return 1 - self.tokens_per_second / ideal.tokens_per_second


def steady_step(taken_at: list[float], equal_work: bool) -> float:
    """Steps can alternate, so they count in pairs. Where all have the same work, the median leaves
    out a stall of the machine."""
    times = taken_at[WARM_UP_BATCHES - 1 :]
    pairs = [(later - earlier) / 2 for earlier, later in zip(times[::2], times[2::2], strict=False)]
    return statistics.median(pairs) if equal_work else statistics.mean(pairs)


def summarise(record: Report, prompts: int) -> Outcome:
    def events(kind: str) -> list[Report]:
        return [event for event in record["events"] if event["event"] == kind]

    taken_at = [batch["at"] for batch in events("batch")]
    # A job that was moved as it started is run twice, and counts once.
    tokens = [
        prompts * statistics.mean(job["tokens"] for job in events("job") if job["batch"] == batch)
        for batch in range(WARM_UP_BATCHES, len(taken_at))
    ]
    step = steady_step(taken_at, equal_work=len(set(tokens)) == 1)
    began = {event["version"]: event["began"] for event in events("extraction")}
    actors = len({event["actor"] for event in events("arrival")})
    transfers, last_arrival = [], 0.0
    for version in events("version"):
        arrivals = [a["at"] for a in events("arrival") if a["digest"] == version["digest"]]
        if len(arrivals) == actors:
            transfers.append(max(arrivals) - max(last_arrival, began[version["version"]]))
            last_arrival = max(arrivals)
    return Outcome(
        step_seconds=step,
        tokens_per_second=statistics.mean(tokens) / step,
        delta_bytes=record["shrink"] * statistics.median(v["bytes"] for v in events("version")),
        transfer_seconds=statistics.median(transfers),
        egress_bytes=record["shrink"] * record["wan_bytes"] * actors / len(events("arrival")),
    )
