"""Prints the tables of docs/benchmarks/learning.md, draws its figure, and checks the claims."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]

# The held-out reward must gain at least this much.
_CLEAR_RISE = 0.15
_SAME_REWARD = 0.03
# A smaller gap is rounding, on equal weights.
_NO_GAP = 1e-3
_JOIN_SHARE = 0.12


def show(results: Mapping[str, Result], image: Path) -> bool:
    """Shows what has been run, and returns whether its claims hold."""
    holds = True
    if "learn" in results:
        holds &= _learning(results["learn"])
        _draw(results["learn"], image)
        print(f"The figure is {image}\n")
    if {"tails-in-order", "tails-first-to-finish"} <= results.keys():
        holds &= _tails(results["tails-in-order"], results["tails-first-to-finish"])
    if formats := [each for name, each in results.items() if name.startswith("quantized-")]:
        holds &= _formats(formats)
    if {"exact-adaptive", "exact-dense"} <= results.keys():
        holds &= _exactness(results["exact-adaptive"], results["exact-dense"])
    if shares := [each for name, each in results.items() if name.startswith("share-")]:
        _shares(shares)
    if fleets := [each for name, each in results.items() if name.startswith("honest-")]:
        holds &= _honest_fleets(fleets)
    if "join" in results:
        holds &= _join(results["join"])
    if "pause" in results:
        _pauses(results["pause"])
    return holds


def _learning(result: Result) -> bool:
    scores, log = result["held_out"], result["log"]
    _table(
        ["Step", *(each["step"] for each in scores)],
        [
            ["Held-out reward", *(f"{each['reward']:.2f}" for each in scores)],
            ["Right when greedy", *(f"{each['greedy']:.2f}" for each in scores)],
        ],
    )
    print(
        f"A step, on average: {_mean(log, 'share_changed'):.2%} changed, "
        f"{_mean(log, 'delta_bytes') / 1e6:.2f} MB, a logprob gap of {_mean_gap(log):.3f}"
    )
    return _verdict(
        "the held-out reward rises", scores[-1]["reward"] > scores[0]["reward"] + _CLEAR_RISE
    )


def _tails(in_order: Result, first_to_finish: Result) -> bool:
    def row(title: str, run: Result) -> list[object]:
        scores = (f"{each['reward']:.2f}" for each in run["held_out"])
        late = sum(line["lag"] > 2 for line in run["log"])
        return [title, *scores, late, f"{_mean(run['log'], 'wait_seconds'):.1f} s"]

    steps = [each["step"] for each in in_order["held_out"]]
    _table(
        ["Held-out reward at step", *steps, "Steps with a lag above 2", "A step's wait"],
        [row("In order", in_order), row("First to finish", first_to_finish)],
    )
    ours, theirs = (run["held_out"][-1]["reward"] for run in (first_to_finish, in_order))
    return _verdict("the first groups to finish teach as well", ours > theirs - _SAME_REWARD)


def _formats(runs: Sequence[Result]) -> bool:
    def row(run: Result) -> list[object]:
        scores = (f"{each['reward']:.3f}" for each in (*run["served"], run["trained"]))
        log = run["log"]
        largest = max(gap for line in log for gap in line["logprob_gaps"].values())
        sent = f"{_mean(log, 'delta_bytes') / 1e3:.0f}"
        gaps = f"{_mean_gap(log):.3f}", f"{largest:.3f}"
        return [run.get("quantize", "bf16"), run["seed"], *scores, sent, *gaps, _faults(run)]

    scores = ["Served, step 0", "Served, last", "Trainer's, last"]
    header = ["Format", "Seed", *scores, "kB a step", "Mean gap", "Largest", "Refused"]
    _table(header, map(row, runs))
    plain = [run["trained"]["reward"] for run in runs if "quantize" not in run]
    holds = _verdict("no actor is refused in any format", not any(map(_faults, runs)))
    for run in runs:
        if plain and "quantize" in run:
            name, reward = run["quantize"], run["trained"]["reward"]
            # A target, and not a claim: one run of an equally good method misses it a time in four.
            _verdict(f"{name} rollouts teach as well as the worst bf16 seed", reward >= min(plain))
            claim = f"{name} rollouts come within {_SAME_REWARD} of the bf16 seeds' mean"
            holds &= _verdict(claim, reward > statistics.fmean(plain) - _SAME_REWARD)
    return holds


def _faults(run: Result) -> int:
    status = run["status"]
    named = sum(each["fault"] is not None for each in status["followers"])
    return int(named + sum(status["refused"].values()))


def _exactness(*runs: Result) -> bool:
    _table(
        ["Encoding", "Bytes a step", "Last digest"],
        (
            [run["encoding"], f"{_mean(run['log'], 'delta_bytes'):,.0f}", run["log"][-1]["digest"]]
            for run in runs
        ),
    )
    sparse, dense = ([line["digest"] for line in run["log"]] for run in runs)
    moved = len(set(sparse)) == len(sparse)
    return _verdict("each step has a new digest, the same in both runs", moved and sparse == dense)


def _shares(runs: Sequence[Result]) -> None:
    def row(run: Result) -> list[str]:
        log = run["log"]
        shares = log[0]["share_changed"], log[-1]["share_changed"], _mean(log, "share_changed")
        return [
            run["model"].partition("/")[2],
            run["algorithm"].upper(),
            f"{run['lr']:.0e}".replace("e-0", "e-"),
            *(f"{share:.2%}" for share in shares),
            f"{_mean(log, 'delta_bytes') / 1e6:.2f}",
            f"{_mean_gap(log):.3f}",
        ]

    header = ["Model", "Algorithm", "Rate", "First step", "Last step", "Mean", "MB", "Gap"]
    _table(header, map(row, runs))


def _honest_fleets(runs: Sequence[Result]) -> bool:
    def row(run: Result) -> list[object]:
        steps = [list(line["logprob_gaps"].values()) for line in run["log"]]
        largest = max(max(gaps) for gaps in steps)
        widest = max(max(gaps) / min(gaps) for gaps in steps if min(gaps) > _NO_GAP)
        gaps = f"{_mean_gap(run['log']):.3f}", f"{largest:.3f}", f"{widest:.1f}"
        return [run["model"].partition("/")[2], run["max_lag"], *gaps, _faults(run)]

    _table(["Model", "Lag", "Mean gap", "Largest", "Widest ratio", "Refused"], map(row, runs))
    return _verdict("no honest actor is refused or rested", not any(map(_faults, runs)))


def _join(result: Result) -> bool:
    def row(title: str, got: Result) -> list[str]:
        share = got["hub"] / result["anchor_bytes"]
        return [title, f"{got['hub'] / 1e6:.1f}", f"{share:.1%}", f"{got['base'] / 1e6:.0f}"]

    _table(
        [
            f"After {result['steps']} steps",
            "MB from the hub",
            "Of an anchor",
            "MB from Hugging Face",
        ],
        [row("`sparrow actor`", result["base"]), row("With `--no-base`", result["anchor"])],
    )
    is_small = result["base"]["hub"] < _JOIN_SHARE * result["anchor_bytes"]
    return _verdict(f"a lone actor joins for under {_JOIN_SHARE:.0%} of an anchor", is_small)


def _pauses(result: Result) -> None:
    seconds = result["seconds"]
    ways = {
        "patch": "Write the staged patch",
        "whole": "Write every tensor, from RAM",
        "reload": "`from_pretrained`, from the page cache",
    }
    _table(
        ["The engine's pause", "ms", "Ratio"],
        (
            [label, f"{seconds[way] * 1e3:.0f}", f"{seconds[way] / seconds['patch']:.1f}"]
            for way, label in ways.items()
        ),
    )
    print(
        f"{result['share_changed']:.2%} changed; "
        f"staging, outside the pause, took {seconds['patch_stage'] * 1e3:.0f} ms"
    )


def _draw(result: Result, image: Path) -> None:
    log, scores = result["log"], result["held_out"]
    steps = [line["step"] for line in log]
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    reward, share, size = figure.subplots(1, 3)
    reward.plot(steps, [line["reward"] for line in log], color="0.7", label="each step's batch")
    held_out = [each["step"] for each in scores], [each["reward"] for each in scores]
    reward.plot(*held_out, marker="o", label="held out")
    reward.legend(frameon=False, loc="lower right")
    reward.set_ylim(0, 1.02)
    share.plot(steps, [100 * line["share_changed"] for line in log])
    size.plot(steps, [line["delta_bytes"] / 1e6 for line in log])
    for axes, title in ((reward, "Reward"), (share, "Weights changed, %"), (size, "Delta, MB")):
        axes.set(title=title, xlabel="Step")
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, dpi=90)


def _mean(log: Sequence[Result], name: str) -> float:
    return statistics.fmean(line[name] for line in log)


def _mean_gap(log: Sequence[Result]) -> float:
    return statistics.fmean(gap for line in log for gap in line["logprob_gaps"].values())


def _verdict(claim: str, holds: bool) -> bool:
    print(f"{'Met' if holds else 'MISSED'}: {claim}\n")
    return holds


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()
