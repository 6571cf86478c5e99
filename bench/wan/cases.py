"""The measurements. Each sets up a hub on one side of a link and followers on the other."""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import baselines
from lab import Host, Lab, LabError, Link, Process, Shape, wait_for
from payloads import Delivery, Payload
from programs import RELAY_PORT

BITS_PER_SECOND, ROUND_TRIP, LOSS = 500e6, 0.1, 0.001
STREAMS, FOLLOWERS = 8, 8
# Training leaves the connections idle between versions, and cubic forgets its window meanwhile.
IDLE_SECONDS = 2.0


@dataclass(frozen=True)
class Setting:
    payload: Payload
    congestion: str
    rounds: int
    folder: Path
    keep_window: bool = False

    @property
    def bits_per_second(self) -> float:
        return BITS_PER_SECOND * self.payload.link_scale


@dataclass(frozen=True)
class Round:
    delivery: Delivery
    link_bytes: int
    sent_bytes: int
    cpu_seconds: float  # of the whole lab


@dataclass(frozen=True)
class Direct:
    """Rates are in bits a second."""

    sparrow: Round
    iperf_rate: float
    http_rate: float


@dataclass(frozen=True)
class Relayed:
    one: Round
    many: Round
    relay_killed: Round


@dataclass(frozen=True)
class Bench:
    setting: Setting
    near: Host
    far: Host
    link: Link

    def deliver(self, followers: list[Process], kill_halfway: Process | None = None) -> Round:
        payload = self.setting.payload
        before = self.link.bytes_from(self.near)
        sent_before, cpu_before = self.link.bytes_sent_by(self.near), self.near.lab.cpu_seconds()
        payload.send(followers)
        if kill_halfway:
            half = before + payload.sample.stat().st_size / 2
            wait_for(lambda: self.link.bytes_from(self.near) >= half, "half of the bytes")
            kill_halfway.kill()
        survivors = [each for each in followers if each is not kill_halfway]
        payload.await_all(survivors)
        cpu_seconds = self.near.lab.cpu_seconds() - cpu_before
        delivery = payload.check()
        crossed = self.link.bytes_from(self.near) - before
        print(f"  {delivery.seconds:.2f} s, {crossed / delivery.size:.3f}x", file=sys.stderr)
        sent = self.link.bytes_sent_by(self.near) - sent_before
        return Round(delivery, crossed, sent, cpu_seconds)

    def typical(self, followers: list[Process]) -> Round:
        """The round with the median time, after one that warms the connections."""
        rounds = [self.deliver(followers)]
        for _ in range(self.setting.rounds):
            time.sleep(IDLE_SECONDS)
            rounds.append(self.deliver(followers))
        if not all(each.delivery.exact for each in rounds):
            raise LabError("a follower did not get what was sent")
        by_time = {each.delivery.seconds: each for each in rounds[1:]}
        return by_time[statistics.median_high(by_time)]


@contextlib.contextmanager
def bench(setting: Setting, loss: float) -> Iterator[Bench]:
    with Lab(setting.folder) as lab:
        near, far = lab.host("trainer"), lab.host("region")
        shape = Shape(setting.bits_per_second, ROUND_TRIP, loss, setting.congestion)
        link = lab.link(near, far, shape)
        near.sysctl("ipv4/tcp_slow_start_after_idle", int(not setting.keep_window))
        setting.payload.serve(near, setting.congestion)
        yield Bench(setting, near, far, link)


def rate_of(size: int, seconds: float, round_trips: int) -> float:
    """Leaves out the round trips before a first byte can come, as iperf3's figure does."""
    return 8 * size / (seconds - round_trips * ROUND_TRIP)


def direct(setting: Setting, loss: float) -> Direct:
    with bench(setting, loss) as b:
        sparrow = b.typical([setting.payload.join(b.far, "follower")])
        sample = setting.payload.sample
        size, rounds = sample.stat().st_size, 1
        # One such stream would take minutes over the whole. It also keeps slowing down for many
        # seconds, so it gets the same work, and the same history, as one of Sparrow's.
        if loss and setting.congestion == "cubic":
            size, rounds = size // STREAMS, setting.rounds
        seconds = baselines.http_seconds(b.near, b.far, sample, size, rounds, IDLE_SECONDS)
        iperf_rate = baselines.iperf_rate(b.near, b.far, STREAMS, setting.congestion)
    return Direct(sparrow, iperf_rate, rate_of(size, seconds, round_trips=1))


def relayed(setting: Setting) -> Relayed:
    with bench(setting, loss=0) as b:

        def join(name: str, relay_port: int | None = None) -> Process:
            offer = {"relay": f"{b.far.address}:{relay_port}"} if relay_port else {}
            return setting.payload.join(b.far, name, region="far", **offer)

        relay = join("relay", RELAY_PORT)
        one = b.typical([relay])
        # One of them stands by as the next relay.
        followers = [relay, join("standby", RELAY_PORT + 1)]
        followers += [join(f"follower{number}") for number in range(1, FOLLOWERS)]
        many = b.typical(followers)
        time.sleep(IDLE_SECONDS)
        return Relayed(one, many, b.deliver(followers, kill_halfway=relay))
