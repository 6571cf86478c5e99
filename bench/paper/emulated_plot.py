"""The plot of the emulated ablations."""

from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"Sparrow": "#0072b2", "The paper's configuration": "#d55e00"}


def draw_ablations(gaps: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    panels = figure.subplots(ncols=len(gaps), sharex=True, sharey=True)
    for axes, (title, by_system) in zip(panels, gaps.items(), strict=True):
        bars = axes.barh(
            [name.strip("`") for name in by_system],
            [max(gap, 0) for gap in by_system.values()],
            color=[COLOURS.get(name, "#999999") for name in by_system],
        )
        axes.bar_label(bars, [f"{gap:.1%}" for gap in by_system.values()], padding=2, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_xlim(0, 1.4 * max(max(each.values()) for each in gaps.values()))
    figure.suptitle("Emulated: the 8B profile's gap to ideal, with one thing switched off")
    figure.savefig(path, dpi=90, metadata={"Software": None})
