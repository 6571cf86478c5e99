"""The emulated tables. Each asks `run` for the outcomes of the cases that it needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

from outcome import Outcome
from page import table, verdict
from setups import DENSE, DENSE_ON_ONE, PAPER, SPARROW, VARINT, Case, System, read_setup

Run = Callable[[Case], Outcome]

MODELS = {"4B": read_setup("4b"), "8B": read_setup("8b"), "14B": read_setup("14b")}
NEAR, FAR, MIXED = MODELS["8B"], read_setup("relay"), read_setup("mixed")
FOUR_REGIONS = read_setup("four-regions")

SYSTEMS = {
    "Dense, one stream": DENSE_ON_ONE,
    "Dense, 8 streams": DENSE,
    "The paper's configuration": PAPER,
    "`varint`": VARINT,
    "Sparrow": SPARROW,
}
ABLATED_SETUPS = {"100 Mbit/s": NEAR.at(100), "200 ms away": FAR, "Mixed GPUs": MIXED}
ABLATIONS = {
    "Sparrow": SPARROW,
    "One stream": replace(SPARROW, streams=1),
    "No relay": replace(SPARROW, relays=False),
    "Even split": replace(SPARROW, scheduler="even"),
    "`varint`": VARINT,
    "The paper's configuration": PAPER,
}
# Closer together where a system's gap passes 2%.
SWEPT_MBIT = {
    DENSE: [250, 10_000],
    PAPER: [100, 250, 350, 500, 1000, 10_000],
    SPARROW: [80, 100, 250, 500, 1000, 10_000],
}
SMALL_GAP = 0.02
# The paper's dollars an hour: its fleet's, and the RDMA cluster's.
PRICES = {"8B": (15.88, 19.92), "14B": (23.82, 39.84)}
EGRESS_USD_A_BYTE = 0.09e-9


def gap(run: Run, case: Case) -> float:
    return run(case).gap_to(run(case.ideal()))


def gain(run: Run, case: Case, over: Case) -> float:
    return run(case).tokens_per_second / run(over).tokens_per_second


def step_and_gap(run: Run, case: Case) -> str:
    return f"{run(case).step_seconds:.1f} s ({gap(run, case):.1%})"


def least_bandwidth(gaps: dict[float, float]) -> float | None:
    """Where the gap falls under 2% for good. Between two rates it is taken to follow the transfer
    time. None if the sweep does not cross 2%."""
    for (fast, low), (slow, high) in pairwise(sorted(gaps.items(), reverse=True)):
        if low >= SMALL_GAP:
            return None
        if high >= SMALL_GAP:
            return 1 / (1 / fast + (1 / slow - 1 / fast) * (SMALL_GAP - low) / (high - low))
    return None


def _bandwidths(run: Run) -> tuple[str, str, bool]:
    """For a 2% gap: Sparrow's, the paper's configuration's, and whether ours is at most a third."""
    ours, theirs = (
        least_bandwidth(
            {rate: gap(run, NEAR.at(rate).using(system)) for rate in SWEPT_MBIT[system]}
        )
        for system in (SPARROW, PAPER)
    )
    known = ours and theirs
    return (
        f"{ours:.0f} Mbit/s ({ours / theirs:.2f}x)" if known else "outside the sweep",
        f"{theirs:.0f} Mbit/s" if theirs else "outside the sweep",
        bool(known) and ours <= theirs / 3,
    )


def _lost_to_spreading(run: Run, system: System) -> float:
    return 1 - gain(run, FOUR_REGIONS.using(system), MODELS["4B"].using(system))


def targets(run: Run) -> str:
    def row(title: str, limit: float, loss: Callable[[System], float]) -> list[str]:
        ours, theirs = loss(SPARROW), loss(PAPER)
        return [title, f"under {limit:.0%}", f"{ours:.2%}", f"{theirs:.2%}", verdict(ours < limit)]

    def worst_gap(*rates: float) -> Callable[[System], float]:
        return lambda system: max(gap(run, NEAR.at(rate).using(system)) for rate in rates)

    *bandwidths, is_a_third = _bandwidths(run)
    rows = [
        row(
            "Gap to ideal, 8B, the worst of 500, 750 and 1,000 Mbit/s",
            0.01,
            worst_gap(500, 750, 1000),
        ),
        row("Gap to ideal, 8B, 100 Mbit/s", 0.02, worst_gap(100)),
        ["Bandwidth for a 2% gap", "a third", *bandwidths, verdict(is_a_third)],
        row("Lost from one region to four, 4B", 0.03, partial(_lost_to_spreading, run)),
    ]
    return table(["Emulated", "Target", "Sparrow", "The paper's configuration", ""], rows)


def throughput(run: Run) -> str:
    setups = MODELS | {"8B, 200 ms away": FAR, "4B, four regions": FOUR_REGIONS}
    rows = [["Ideal", *(f"{run(setup.ideal()).step_seconds:.1f} s" for setup in setups.values())]]
    for name, system in SYSTEMS.items():
        rows.append([name, *(step_and_gap(run, setup.using(system)) for setup in setups.values())])
    return table(["Emulated step (gap to ideal)", *setups], rows)


def ablation_gaps(run: Run) -> dict[str, dict[str, float]]:
    return {
        title: {name: gap(run, setup.using(system)) for name, system in ABLATIONS.items()}
        for title, setup in ABLATED_SETUPS.items()
    }


def ablations(run: Run) -> str:
    rows = [
        [name, *(step_and_gap(run, setup.using(system)) for setup in ABLATED_SETUPS.values())]
        for name, system in ABLATIONS.items()
    ]
    return table(["Emulated step (gap to ideal), 8B", *ABLATED_SETUPS], rows)


def sweep(run: Run) -> str:
    def cell(rate: float, system: System) -> str:
        if rate not in SWEPT_MBIT[system]:
            return ""
        case = NEAR.at(rate).using(system)
        return f"{run(case).transfer_seconds:.1f} s ({gap(run, case):.1%})"

    names = {system: name for name, system in SYSTEMS.items() if system in SWEPT_MBIT}
    rates = sorted(set().union(*SWEPT_MBIT.values()))
    rows = [[f"{rate:,} Mbit/s", *(cell(rate, system) for system in names)] for rate in rates]
    ours, theirs, _ = _bandwidths(run)
    needed = {SPARROW: ours, PAPER: theirs}
    rows.append(["Bandwidth for a 2% gap", *(needed.get(system, "") for system in names)])
    return table(["Emulated transfer (gap to ideal), 8B", *names.values()], rows)


def tails(run: Run) -> str:
    """Lengths as in docs/internals/scheduling.md, so that draining is a large part of each step."""
    work = replace(NEAR.work, median_tokens=1100, sigma=0.8, max_tokens=4096)
    (region,) = NEAR.regions
    engines = tuple(replace(engine, sequence_tokens_per_second=80) for engine in region.engines)
    setup = Case(work, (replace(region, engines=engines),), steps=12)
    rows = [
        [f"{rate} Mbit/s", f"{run(setup.ideal()).step_seconds:.1f} s"]
        + [step_and_gap(run, setup.at(rate).using(system)) for system in (PAPER, SPARROW)]
        for rate in (100, 750)
    ]
    head = ["Emulated step (gap to ideal), 8B", "Ideal", "The paper's configuration", "Sparrow"]
    return table(head, rows)


def _cost(run: Run, model: str, system: System) -> str:
    case, (price, rdma_price) = MODELS[model].using(system), PRICES[model]
    egress = run(case).egress_bytes * EGRESS_USD_A_BYTE * 3600 / run(case).step_seconds
    worth = (1 - gap(run, case)) * rdma_price
    return f"{worth / price:.2f}x; {worth / (price + egress):.2f}x with egress"


def paper_rows(run: Run) -> str:
    def row(title: str, published: str, cell: Callable[[System], str]) -> list[str]:
        return [title, published, cell(PAPER), cell(SPARROW)]

    def payload(system: System) -> str:
        return f"{run(NEAR.using(system)).delta_bytes / 1e6:,.0f} MB"

    def wire(setup: Case, **change: object) -> Callable[[System], str]:
        return lambda s: (
            f"{run(setup.using(replace(s, **change)).wire_alone()).transfer_seconds:.2f} s"
        )

    def dense_delivery(system: System) -> str:
        return f"{payload(system)}, {run(NEAR.using(system)).transfer_seconds:.0f} s"

    def over_dense(model: str) -> Callable[[System], str]:
        setup = MODELS[model]
        return lambda s: f"{gain(run, setup.using(s), setup.using(DENSE_ON_ONE)):.1f}x"

    def gaps(system: System) -> str:
        found = [gap(run, setup.using(system)) for setup in MODELS.values()]
        return f"{min(found):.1%} to {max(found):.1%}"

    def without(setup: Case, **change: object) -> Callable[[System], str]:
        return lambda s: f"{gain(run, setup.using(s), setup.using(replace(s, **change))) - 1:+.1%}"

    def spreading(system: System) -> str:
        one, four = run(MODELS["4B"].using(system)), run(FOUR_REGIONS.using(system))
        return f"{one.tokens_per_second:,.0f} to {four.tokens_per_second:,.0f} tokens/s"

    def spreading_and_loss(system: System) -> str:
        return f"{spreading(system)}: {_lost_to_spreading(run, system):.2%} lost"

    def transfer(rate: float, system: System) -> str:
        return f"{run(NEAR.at(rate).using(system)).transfer_seconds:.1f} s"

    rows = [
        row("8B payload", "202 MB", payload),
        row("Its time on the wire, on one stream", "4.71 s", wire(NEAR, streams=1)),
        row("The same on several", "2.90 s", wire(NEAR)),
        row("The same at 10 Gbit/s", "0.25 s", wire(NEAR.at(10_000))),
        [
            "Dense payload and transfer",
            "15.6 GB, about 200 s",
            dense_delivery(DENSE_ON_ONE),
            dense_delivery(DENSE),
        ],
        row("Throughput over dense, 4B", "2.4x to 3.7x", over_dense("4B")),
        row("Throughput over dense, 14B", "7.7x to 9.5x", over_dense("14B")),
        row("Gap to ideal, 4B to 14B", "1.31% to 8.91%", gaps),
        [
            "The same, dense",
            "59.0% to 90.3%; 37.3% to 84.5% on several streams",
            gaps(DENSE_ON_ONE),
            gaps(DENSE),
        ],
        row("Several streams against one", "+8.2% to +16.3%", without(NEAR, streams=1)),
        row("The same, 200 ms away", "", without(FAR, streams=1)),
        row("A relay, 200 ms away", "+4.4% to +13.9%", without(FAR, relays=False)),
        row(
            "The scheduler against an even split",
            "+26.4% to +35.5%",
            without(MIXED, scheduler="even"),
        ),
        [
            "Dense at 250 Mbit/s, and at 10 Gbit/s",
            "566 s, 17.3 s",
            "",
            f"{transfer(250, DENSE)}, {transfer(10_000, DENSE)}",
        ],
        row("One region to four, 4B", "13.7% lost", spreading_and_loss),
        ["The same, dense", "7,137 to 1,219 tokens/s", spreading(DENSE_ON_ONE), spreading(DENSE)],
        row("Tokens a dollar against RDMA, 8B", "1.21x", lambda s: _cost(run, "8B", s)),
        row("Tokens a dollar against RDMA, 14B", "1.59x", lambda s: _cost(run, "14B", s)),
    ]
    return table(["", "The paper's", "Its configuration, emulated", "Sparrow, emulated"], rows)


EXPERIMENTS = {
    "targets": targets,
    "throughput": throughput,
    "ablations": ablations,
    "sweep": sweep,
    "tails": tails,
    "paper-rows": paper_rows,
}


def cases_of(experiment: Callable[[Run], str]) -> list[Case]:
    """Found by making its table once from blanks."""
    cases = []

    def note(case: Case) -> Outcome:
        cases.append(case)
        return Outcome(1, 1, 1, 1, 1)

    experiment(note)
    return cases
