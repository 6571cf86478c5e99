"""The demo's row for each step."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = {
    "step": 4,
    "reward": 6,
    "sampled on": 10,
    "changed": 7,
    "sent": 8,
    "dense": 8,
    "smaller": 7,
    "sync": 7,
}

HEADING = "  ".join([*(title.rjust(width) for title, width in _COLUMNS.items()), "actors"])


def format_row(
    step: Mapping[str, Any],
    version: Mapping[str, Any],
    sync_seconds: Sequence[float],
    active: Mapping[str, int | None],
) -> str:
    """`step` is the trainer's message, and the rest comes from the hub's status."""
    trained = "reward" in step
    cells = (
        str(version["step"]),
        f"{step['reward']:.2f}" if trained else "-",
        f"v{step['sampled_on']}" if trained else "-",
        f"{version['share_changed']:.2%}" if trained else "all",
        _format_bytes(version["delta_bytes"]),
        _format_bytes(version["dense_bytes"]),
        f"{version['dense_bytes'] / version['delta_bytes']:.1f}x",
        f"{max(sync_seconds):.2f} s" if sync_seconds else "-",
    )
    figures = (cell.rjust(width) for cell, width in zip(cells, _COLUMNS.values(), strict=True))
    actors = (
        f"{name} loading" if number is None else f"{name} v{number}"
        for name, number in active.items()
    )
    return "  ".join([*figures, *actors])


def format_join(follower: Mapping[str, Any], version: Mapping[str, Any]) -> str:
    """The row of a replacement actor, once it has weights."""
    sent = follower["received_bytes"]["hub"]
    share = sent / version["dense_bytes"]
    return (
        f"      actor {follower['name']} joined with {_format_bytes(sent)} from the hub, "
        f"{share:.1%} of the model"
    )


def _format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 1}f} {unit}"
    return f"{count} B"
