"""Hosts in network namespaces, joined by links with a rate, a delay and loss.

    with Lab(folder) as lab:
        near, far = lab.host("near"), lab.host("far")
        link = lab.link(near, far, Shape(bits_per_second=500e6, round_trip=0.1, loss=0.001))
        server = near.start("server", "iperf3", "--server")

The namespaces have no names and no way out. Each lasts only as long as the processes in it, and
those die with the thread that started them, so not even kill -9 leaves anything behind.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("SPARROW_BUILD", Path(__file__).parents[2] / "build/bench")).resolve()
PROGRAMS = BUILD / "bench/wan"
DIE_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]
PATIENCE = 120.0
# With offloads a packet is up to 64 KiB, and tbf would cut up one that exceeds its burst.
LEAST_BURST_BYTES = 72 * 1024
BURST_SECONDS = 0.004
LEAST_QUEUE_SECONDS = 0.01
DEVICE_QUEUE_PACKETS = 20_000
PACKET_BYTES = 1514
MINIATURE_BURST_SECONDS = 0.0005
PRIMER_SERVER = "import socket; s = socket.create_server(('', 9)); print(flush=True); s.accept()"
PRIMER_CLIENT = "import socket, sys; socket.create_connection((sys.argv[1], 9), 60).recv(1)"

Report = dict[str, Any]


class LabError(Exception):
    """The lab cannot be set up, or something in it failed."""


def wait_for(condition: Callable[[], object], what: str, every: float = 0.01) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"gave up waiting for {what}")
        time.sleep(every)


def run(*command: object) -> str:
    line = list(map(str, command))
    done = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE, check=False)
    if done.returncode:
        raise LabError(f"{' '.join(line)}: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def check_machine() -> None:
    if os.geteuid() != 0:
        raise LabError("the WAN lab needs root, to make network namespaces")
    try:
        run("unshare", "--net", "ip", "tuntap", "add", "probe", "mode", "tun")
    except (LabError, FileNotFoundError) as error:
        raise LabError(
            "the WAN lab needs Linux with network namespaces and /dev/net/tun; "
            f"in a container, run it with --privileged ({error})"
        ) from None


class Process:
    """A program in the background. It takes orders on stdin, and its stderr goes to a log."""

    def __init__(self, log: Path, command: list[str], environment: Mapping[str, str]) -> None:
        self.name, self.log = log.stem, log
        with log.open("ab") as errors:
            self._popen = subprocess.Popen(
                DIE_WITH_PARENT + command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                # No proxy can be reached from the lab.
                env={**os.environ, "no_proxy": "*", **environment},
            )
        self.pid = self._popen.pid
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._popen.stdout
        with self._popen.stdout as output:
            for line in output:
                self._lines.put(line)
        self._lines.put(b"")

    def check_alive(self) -> None:
        if self._popen.poll() is not None:
            raise self.failure(f"ended with status {self._popen.returncode}")

    def failure(self, what: str) -> LabError:
        return LabError(
            "\n".join([f"{self.name} {what}:", *self.log.read_text().splitlines()[-8:]])
        )

    def tell(self, order: str) -> None:
        assert self._popen.stdin
        try:
            os.write(self._popen.stdin.fileno(), order.encode())
        except BrokenPipeError:
            raise self.failure("has ended") from None

    def line(self, patience: float = PATIENCE) -> bytes | None:
        """The next line of its output, or None if none comes in time."""
        try:
            line = self._lines.get(timeout=patience)
        except queue.Empty:
            return None
        if not line:
            raise self.failure(f"ended with status {self._popen.wait()}")
        return line

    def report(self, patience: float = PATIENCE) -> Report:
        """Waits for a line of JSON."""
        line = self.line(patience)
        if line is None:
            raise self.failure("has hung")
        return dict(json.loads(line))

    def reports(self) -> Iterator[Report]:
        """The lines of JSON that have come, even if it has since been killed."""
        while not self._lines.empty():
            if (line := self._lines.get()).endswith(b"\n"):
                yield json.loads(line)

    def cpu_seconds(self) -> float:
        """So far, or zero once it has ended."""
        if self._popen.poll() is not None:
            return 0
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()
        self._reader.join()
        assert self._popen.stdin
        self._popen.stdin.close()


class Host:
    """A namespace with one address. It reaches only the hosts that it has a link to."""

    def __init__(self, lab: "Lab", name: str, address: str) -> None:
        self.lab, self.name, self.address = lab, name, address
        holder = lab.start(name, ["unshare", "--net", "cat"], {})
        holder.tell("ready\n")
        holder.line()
        self.pid = holder.pid
        self.namespace = f"/proc/{self.pid}/ns/net"
        self.ip("link set lo up", f"address add {address}/32 dev lo")

    def run(self, *command: object) -> str:
        return run(*DIE_WITH_PARENT, "nsenter", f"--net={self.namespace}", *command)

    def start(self, name: str, *command: object, **environment: str) -> Process:
        line = ["nsenter", f"--net={self.namespace}", *map(str, command)]
        return self.lab.start(name, line, environment)

    def ip(self, *commands: str) -> None:
        for command in commands:
            self.run("ip", *command.split())

    def sysctl(self, name: str, value: object) -> None:
        """Sets one of the namespace's own settings, such as "ipv4/ip_forward"."""
        self.run("sh", "-c", f"echo {value} >/proc/sys/net/{name}")

    def listens_on(self, port: int) -> bool:
        sockets = map(str.split, Path(f"/proc/{self.pid}/net/tcp").read_text().splitlines())
        return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)


@dataclass(frozen=True)
class Shape:
    """Each direction has the rate and the loss, and a queue of one round trip."""

    bits_per_second: float | None = None
    round_trip: float = 0
    loss: float = 0
    # For programs that do not choose their own congestion control.
    congestion: str | None = None
    # Makes a miniature of a faster link, where a few packets stand for a whole TCP window. They
    # cross one by one, and the queue drops none: recovering takes timers that do not shrink.
    window_packets: int | None = None
    # The rate from the second host to the first, if it differs.
    bits_per_second_back: float | None = None


class Link:
    """a --veth-- router --TUN, line, TUN-- b

    The rate is limited in the router. A queue in the sender's own namespace would push back on its
    sockets, and TCP would never see the loss that a full queue causes on a real path.
    """

    def __init__(self, lab: "Lab", a: Host, b: Host, shape: Shape, number: int) -> None:
        near, far = f"near{number}", f"far{number}"
        self._router = router = lab.host(f"router{number}")
        self._ends = (a, b)
        self._device_from = {a: far, b: near}
        self._own_device = {a: near, b: far}
        self._line = lab.start(
            f"line{number}",
            [str(PROGRAMS / "wan_line"), router.namespace, far, b.namespace, far]
            + [str(value) for value in (shape.round_trip / 2, shape.loss, lab.seed + number)],
            {},
        )
        self._line.line()
        router.sysctl("ipv4/ip_forward", 1)
        router.ip(
            f"link add {near} type veth peer name {near} netns {a.pid}",
            f"link set {near} up",
            f"link set {far} up txqueuelen {DEVICE_QUEUE_PACKETS}",
            f"route add {a.address} dev {near}",
            f"route add {b.address} dev {far}",
        )
        control = f"congctl {shape.congestion}" if shape.congestion else ""
        if shape.window_packets:
            window = shape.window_packets
            control += f" initcwnd {window} cwnd lock {window} rto_min 10s quickack 1"
        a.ip(
            f"link set {near} up",
            f"route add {b.address} via {router.address} dev {near} onlink {control}",
        )
        b.ip(
            f"link set {far} up txqueuelen {DEVICE_QUEUE_PACKETS}",
            f"route add {a.address} dev {far} {control}",
        )
        self._control = control
        self.set_rate(shape)
        if shape.window_packets:
            self._make_miniature(a, b)

    def set_rate(self, shape: Shape) -> None:
        a, b = self._ends
        back = replace(shape, bits_per_second=shape.bits_per_second_back or shape.bits_per_second)
        for sender, own in ((b, back), (a, shape)):
            queue_line = ["dev", self._device_from[sender], "root", *_queue(own).split()]
            self._router.run("tc", "qdisc", "replace", *queue_line)

    def lead_on(self, onward: "Link") -> None:
        """Lets this link's first host reach the far end of a link that starts at its second."""
        (a, middle), (_, b) = self._ends, onward._ends
        middle.sysctl("ipv4/ip_forward", 1)
        hop = f"via {self._router.address} dev {self._own_device[a]} onlink"
        a.ip(f"route add {b.address} {hop} {self._control}")
        self._router.ip(f"route add {b.address} dev {self._device_from[a]}")
        hop = f"via {middle.address} dev {onward._device_from[b]} onlink"
        onward._router.ip(f"route add {a.address} {hop}")
        b.ip(f"route add {a.address} dev {onward._own_device[b]} {self._control}")
        _prime(a, b)

    def _make_miniature(self, a: Host, b: Host) -> None:
        for host, device in self._own_device.items():
            host.ip(f"link set {device} gso_max_segs 1")
            host.sysctl("ipv4/tcp_slow_start_after_idle", 0)
            host.sysctl("ipv4/tcp_early_retrans", 0)
        _prime(a, b)

    def bytes_from(self, sender: Host) -> int:
        """What has crossed, with the packets' headers."""
        shown = self._router.run(
            "tc", "-s", "-j", "qdisc", "show", "dev", self._device_from[sender]
        )
        return int(json.loads(shown)[0]["bytes"])

    def bytes_sent_by(self, sender: Host) -> int:
        """Includes what a full queue then dropped. Offloads hide most headers from this count."""
        shown = sender.run("ip", "-s", "-j", "link", "show", self._own_device[sender])
        return int(json.loads(shown)[0]["stats64"]["tx"]["bytes"])

    def cut(self) -> None:
        """Packets vanish, and neither end is told."""
        self._line.tell("c")

    def mend(self) -> None:
        self._line.tell("m")


def _prime(a: Host, b: Host) -> None:
    """Linux heeds a route's lock on the window only once a connection over it has ended."""
    python = [sys.executable, "-S", "-c"]
    server = b.start("primer", *python, PRIMER_SERVER)
    server.line()
    a.run(*python, PRIMER_CLIENT, b.address)


def _queue(shape: Shape) -> str:
    if shape.bits_per_second is None:
        return f"pfifo limit {DEVICE_QUEUE_PACKETS}"
    rate = shape.bits_per_second / 8
    if shape.window_packets:
        burst = round(max(2 * PACKET_BYTES, rate * MINIATURE_BURST_SECONDS))
        limit = DEVICE_QUEUE_PACKETS * PACKET_BYTES
    else:
        burst = round(max(LEAST_BURST_BYTES, rate * BURST_SECONDS))
        limit = burst + round(rate * max(shape.round_trip, LEAST_QUEUE_SECONDS))
    return f"tbf rate {round(shape.bits_per_second)}bit burst {burst} limit {limit}"


class Lab(contextlib.AbstractContextManager["Lab"]):
    """Logs go to `folder`. Use it from one thread."""

    def __init__(self, folder: Path, seed: int = 0) -> None:
        check_machine()
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.seed = folder, seed
        self._processes: list[Process] = []
        self._hosts = self._links = 0

    def start(self, name: str, command: list[str], environment: Mapping[str, str]) -> Process:
        self._processes.append(Process(self.folder / f"{name}.log", command, environment))
        return self._processes[-1]

    def host(self, name: str) -> Host:
        self._hosts += 1
        # This range is set aside for benchmarks.
        return Host(self, name, f"198.18.{self._hosts // 250}.{self._hosts % 250 + 1}")

    def link(self, a: Host, b: Host, shape: Shape) -> Link:
        self._links += 1
        return Link(self, a, b, shape, self._links)

    def cpu_seconds(self) -> float:
        return sum(process.cpu_seconds() for process in self._processes)

    def __exit__(self, *exception: object) -> None:
        while self._processes:
            self._processes.pop().kill()
