"""The paper's results beside the simulator's."""

from collections.abc import Iterator
from dataclasses import dataclass

from simulated_runs import Json, Planner, dense_system, load, papers_system

Figures = tuple[float, ...]  # one, or the ends of a range

H100_USD_PER_HOUR = 19.92 / 8


@dataclass(frozen=True)
class Row:
    what: str
    style: str
    published: Figures
    simulated: Figures
    sparrow: Figures = ()
    note: str = ""  # its letter in docs/benchmarks/paper.md

    @property
    def difference(self) -> float:
        """The furthest that a simulated figure lies outside the published ones, relatively."""
        low, high = min(self.published), max(self.published)
        return max((each / min(max(each, low), high) - 1 for each in self.simulated), key=abs)


def ratio(run: dict[str, Json], first: str, second: str) -> float:
    return run[first]["tokens_per_second"] / run[second]["tokens_per_second"]


def transfer_rows(planner: Planner) -> Iterator[Row]:
    scenario = load("8b")
    changes = scenario["model"]["parameters"] * scenario["model"]["share_changed"]
    systems = {
        "dense": dense_system(1),
        "dense4": dense_system(4),
        "fixed": {"delta_bytes": 6 * changes, "streams": 1},
        "leb": {"encoding": "varint", "streams": 1},
        "leb4": {"encoding": "varint", "streams": 4},
        "sparrow1": {"streams": 1},
        "sparrow": {},
    }
    usual = scenario["regions"][0]["mbit_per_second"]
    runs = {rate: planner.transfer(rate, **systems) for rate in (usual, 250, 10_000)}

    def megabytes(name: str) -> Figures:
        return (runs[usual][name]["delta_bytes"] / 1e6,)

    def seconds(name: str, rate: float = usual) -> Figures:
        return (runs[rate][name]["sync_seconds"],)

    size, time, long = "{:,.0f} MB", "{:.2f} s", "{:.1f} s"
    yield Row("8B payload, dense", size, (15_600,), megabytes("dense"))
    yield Row("8B payload, fixed-width indices", size, (414,), megabytes("fixed"))
    yield Row("8B payload, LEB128", size, (202,), megabytes("leb"), megabytes("sparrow"), "a")
    yield Row("Transfer, dense", long, (200,), seconds("dense"))
    yield Row("Transfer, fixed-width indices", time, (9.22,), seconds("fixed"), note="b")
    yield Row("Transfer, LEB128", time, (4.71,), seconds("leb"), seconds("sparrow1"), "b")
    yield Row("The same on several streams", time, (2.9,), seconds("leb4"), seconds("sparrow"))
    yield Row("Dense at 250 Mbit/s", long, (566,), seconds("dense4", 250))
    yield Row("Dense at 10 Gbit/s", long, (17.3,), seconds("dense4", 10_000), note="c")
    fastest = seconds("leb4", 10_000), seconds("sparrow", 10_000)
    yield Row("Delta at 10 Gbit/s", time, (0.25,), *fastest, "c")


def model_rows(planner: Planner) -> Iterator[Row]:
    runs = {}
    for size in ("4b", "8b", "14b"):
        scenario = load(size)
        runs[size] = planner.compare(
            scenario,
            dense=dense_system(1),
            dense4=dense_system(4),
            paper1=papers_system(scenario, streams=1),
            sparrow1={"streams": 1},
        )

    def gaps(name: str) -> Figures:
        return tuple(run[name]["gap"] for run in runs.values())

    def stream_gains(name: str) -> Figures:
        return tuple(ratio(run, name, f"{name}1") - 1 for run in runs.values())

    for size, published in (("4b", (2.4, 3.7)), ("14b", (7.7, 9.5))):
        leads = [(ratio(runs[size], name, "dense"),) for name in ("paper", "sparrow")]
        yield Row(f"Throughput over dense, {size.upper()}", "{:.1f}x", published, *leads)
    yield Row("Gap to ideal", "{:.2%}", (0.0131, 0.0891), gaps("paper"), gaps("sparrow"), "d")
    yield Row("Gap to ideal, dense", "{:.1%}", (0.59, 0.903), gaps("dense"))
    yield Row("The same on several streams", "{:.1%}", (0.373, 0.845), gaps("dense4"))
    gains = stream_gains("paper"), stream_gains("sparrow")
    yield Row("Several streams against one", "{:+.1%}", (0.082, 0.163), *gains, "b")
    yield from cost_rows("8b", runs["8b"], 15_900, 16_500, cluster_gpus=8, published=1.21)
    yield from cost_rows("14b", runs["14b"], 14_000, 14_800, cluster_gpus=16, published=1.59)


def cost_rows(
    size: str, run: dict[str, Json], pace: int, ideal: int, *, cluster_gpus: int, published: float
) -> Iterator[Row]:
    scenario, name = load(size), size.upper()
    fleet = scenario["regions"][0]["actors"][0]
    usd_per_hour = scenario["trainer"]["usd_per_hour"] + fleet["count"] * fleet["usd_per_hour"]
    # The cluster is as fast against the ideal as the paper's: equal.
    cluster = run["ideal"]["tokens_per_second"] * 3600 / (cluster_gpus * H100_USD_PER_HOUR)
    both = run["paper"], run["sparrow"]
    paces = [(each["tokens_per_second"],) for each in both]
    yield Row(f"Tokens a second, {name}", "{:,.0f}", (pace,), *paces)
    yield Row("The same for the ideal", "{:,.0f}", (ideal,), (run["ideal"]["tokens_per_second"],))
    free = [(each["tokens_per_second"] * 3600 / usd_per_hour / cluster,) for each in both]
    yield Row(f"Tokens a dollar over RDMA, {name}", "{:.2f}x", (published,), *free)
    paid = [(each["tokens_per_usd"] / cluster,) for each in both]
    yield Row("The same with egress, which the paper omits", "{:.2f}x", (), *paid)


def ablation_rows(planner: Planner) -> Iterator[Row]:
    for what, name, off, published, note in (
        ("A relay, to Australia", "relay", {"relays": False}, (0.044, 0.139), "e"),
        ("Its scheduler against an even split", "mixed", {"scheduler": "even"}, (0.264, 0.355), ""),
    ):
        scenario = load(name)
        run = planner.compare(scenario, paper_off=papers_system(scenario, **off), sparrow_off=off)
        gains = [(ratio(run, each, f"{each}_off") - 1,) for each in ("paper", "sparrow")]
        yield Row(what, "{:+.1%}", published, *gains, note)


def region_rows(planner: Planner) -> Iterator[Row]:
    one, four = (planner.compare(load(n), dense=dense_system(1)) for n in ("4b", "four-regions"))
    for what, run, published, note in (("one region", one, 7137, ""), ("four", four, 1219, "f")):
        pace = (run["dense"]["tokens_per_second"],)
        yield Row(f"Dense tokens a second, 4B, {what}", "{:,.0f}", (published,), pace, note=note)
    lost = [
        (1 - four[n]["tokens_per_second"] / one[n]["tokens_per_second"],)
        for n in ("paper", "sparrow")
    ]
    yield Row("Lost from one region to four", "{:.1%}", (0.137,), *lost, "f")


def all_rows(planner: Planner) -> list[Row]:
    parts = transfer_rows, model_rows, ablation_rows, region_rows
    return [row for part in parts for row in part(planner)]
