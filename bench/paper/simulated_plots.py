"""Plots of the simulated 8B run."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from simulated_runs import Planner, at_rate, dense_system

SYSTEMS = {
    "sparrow": ("Sparrow", "#0072b2"),
    "paper": ("The paper's configuration", "#d55e00"),
    "dense": ("Dense, 8 streams", "#555555"),
}
LANES = ("Trainer", "Follower", "Engine")
PHASES = {
    "train": (0, "#bbbbbb"),
    "extract": (0, "#d55e00"),
    "fetch": (1, "#0072b2"),
    "stage": (1, "#56b4e9"),
    "pause": (2, "#000000"),
    "generate": (2, "#009e73"),
}
RATES = (50, 70, 100, 140, 200, 300, 500, 700, 1000, 2000, 3000, 5000, 10_000)
TIMELINE_RATE = 100
DPI = 90


def draw_bandwidth(planner: Planner, path: Path) -> None:
    runs = [planner.compare(at_rate(rate), dense=dense_system(8)) for rate in RATES]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour) in SYSTEMS.items():
        paces = [run[name]["tokens_per_second"] for run in runs]
        axes.plot(RATES, paces, ".-", color=colour, label=label)
    axes.axhline(
        runs[0]["ideal"]["tokens_per_second"], color="black", lw=0.8, ls=":", label="Ideal"
    )
    axes.set(xscale="log", xlabel="The link, Mbit/s", ylabel="Tokens a second", ylim=(0, None))
    ticks = (50, 100, 300, 1000, 3000, 10_000)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_title("Simulated: the 8B profile's throughput", loc="left")
    axes.grid(alpha=0.25)
    axes.legend(loc="center", bbox_to_anchor=(0.45, 0.6), frameon=False)
    figure.savefig(path, dpi=DPI, metadata={"Software": None})


def draw_timeline(planner: Planner, path: Path) -> None:
    run = planner.compare(at_rate(TIMELINE_RATE))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(2, sharex=True), ("paper", "sparrow"), strict=True):
        for span in run[name]["timeline"]:
            lane, colour = PHASES[span["phase"]]
            axes.barh(
                lane,
                span["end_seconds"] - span["start_seconds"],
                left=span["start_seconds"],
                color=colour,
            )
        axes.set_yticks(range(len(LANES)), LANES)
        axes.invert_yaxis()
        title = f"{SYSTEMS[name][0]}: {run[name]['step_seconds']:.1f} s a step"
        axes.set_title(title, loc="left", fontsize=10)
    axes.set_xlabel("Seconds")
    figure.suptitle(f"Simulated: two steps of the 8B profile at {TIMELINE_RATE} Mbit/s")
    keys = [Patch(color=colour, label=phase) for phase, (_, colour) in PHASES.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=DPI, metadata={"Software": None})
