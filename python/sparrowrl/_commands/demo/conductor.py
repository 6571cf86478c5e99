"""Runs the demo: starts it, prints each step, replaces an actor, and compares the weights."""

import json
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sparrowrl._commands.demo.compare import differing_tensors
from sparrowrl._commands.demo.processes import Child, Children
from sparrowrl._commands.demo.settings import DEFAULT_MODEL
from sparrowrl._commands.demo.table import HEADING, format_join, format_row
from sparrowrl._errors import MismatchError

_SURVIVOR, _VICTIM, _REPLACEMENT = "A", "B", "C"
# The replacement must be ready this many steps before the end, to get the last two batches.
_STEPS_LEFT_FOR_REPLACEMENT = 3

_Status = dict[str, Any]


class Conductor:
    def __init__(self, children: Children, folder: Path, scratch: Path, steps: int) -> None:
        self._children, self._folder, self._scratch, self._steps = children, folder, scratch, steps
        self._trainer_url = folder / "hub" / "trainer.url"
        self._actor_url = folder / "hub" / "actor.url"
        self._actors: dict[str, Child] = {}
        self._showed_join = False

    def run(self, model: str | None, listen: str) -> None:
        began = time.monotonic()
        self._start_hub(listen)
        _say(f"Loading {DEFAULT_MODEL if model is None else model}")
        trainer = self._children.start_python(
            "the trainer",
            "trainer",
            "trainer",
            f"@{self._trainer_url}",
            str(self._steps),
            self._weights_file("trainer"),
            *([] if model is None else [model]),
        )
        self._start_actor(_SURVIVOR)
        self._start_actor(_VICTIM)
        groups = self._follow_training(trainer)
        shares = ", ".join(f"{name} {groups[name]}" for name in (_SURVIVOR, _VICTIM, _REPLACEMENT))
        _say(f"\nGroups generated: {shares}")
        self._compare_engines(trainer)
        self._export()
        _say(f"Done in {time.monotonic() - began:.0f} s")

    def _start_hub(self, listen: str) -> None:
        self._children.start_hub(self._folder / "hub", listen)
        self._children.wait_for(
            "the hub", lambda: (self._trainer_url.exists() and self._actor_url.exists()) or None
        )
        address = self._actor_url.read_text().partition("@")[2].partition("/")[0]
        _say(f"Hub on {address} (TLS); logs in {self._folder / 'logs'}")

    def _start_actor(self, name: str) -> None:
        arguments = f"@{self._actor_url}", name, self._weights_file(name)
        self._actors[name] = self._children.start_python(
            f"actor {name}", f"actor-{name}", "actor", *arguments
        )

    def _weights_file(self, owner: str) -> Path:
        return self._scratch / f"{owner}.safetensors"

    def _follow_training(self, trainer: Child) -> Counter[str]:
        groups: Counter[str] = Counter()
        midway = max(self._steps // 2, 1)
        for number in range(self._steps + 1):
            while "note" in (step := self._children.next_message(trainer)):
                _say(step["note"])
            if number == 0:
                _say(f"\n{HEADING}")
            groups.update(step.get("actors", ()))
            self._show_row(step)
            if number == midway:
                self._children.kill(self._actors.pop(_VICTIM))
                self._start_actor(_REPLACEMENT)
                _say(f"      kill -9 actor {_VICTIM}; actor {_REPLACEMENT} starts with no weights")
            # A tiny model would otherwise finish before the replacement had started.
            if number == max(midway, self._steps - _STEPS_LEFT_FOR_REPLACEMENT):
                self._await_status(number, "active", self._actors)
            trainer.cue()
        return groups

    def _show_row(self, step: dict[str, Any]) -> None:
        number = step["version"]
        if number == 0:
            serving = list(self._actors)
            status = self._await_status(number, "active", serving)
        else:
            # Leave out actors that are still loading: their time is catch-up, not this step's sync.
            known = _followers(self._status())
            serving = [name for name in self._actors if _reached(known, name, "active", 0)]
            status = self._await_status(number, "staged", serving)
        followers = _followers(status)
        seconds = [followers[name]["sync_seconds"] for name in serving]
        active = {name: followers.get(name, {}).get("active") for name in self._actors}
        _say(format_row(step, status["version"], [s for s in seconds if s is not None], active))
        if active.get(_REPLACEMENT) is not None and not self._showed_join:
            self._showed_join = True
            _say(format_join(followers[_REPLACEMENT], status["version"]))

    def _status(self) -> _Status:
        text = self._children.ask_sparrow("status", "--json", "--hub", f"@{self._trainer_url}")
        status: _Status = json.loads(text)
        return status

    def _await_status(self, number: int, stage: str, names: Iterable[str]) -> _Status:
        def look() -> _Status | None:
            status = self._status()
            held = status["version"] is not None and status["version"]["number"] == number
            followers = _followers(status)
            ready = all(_reached(followers, name, stage, number) for name in names)
            return status if held and ready else None

        return self._children.wait_for(f"version {number} to be {stage}", look)

    def _compare_engines(self, trainer: Child) -> None:
        self._await_status(self._steps, "active", self._actors)
        for actor in self._actors.values():
            actor.cue()
        for child in (trainer, *self._actors.values()):
            self._children.next_message(child)
        for name in self._actors:
            self._require_trainers_weights(f"actor {name}'s engine", [self._weights_file(name)])
            _say(f"Actor {name}'s engine holds the trainer's weights, bit for bit")

    def _export(self) -> None:
        model = self._folder / "model"
        hub = f"@{self._trainer_url}"
        self._children.ask_sparrow("export", str(self._steps), "-o", model, "--hub", hub)
        self._require_trainers_weights(str(model), model.glob("*.safetensors"))
        _say(f"The trained model is in {model}")

    def _require_trainers_weights(self, holder: str, files: Iterable[Path]) -> None:
        if names := differing_tensors([self._weights_file("trainer")], files):
            others = f" and {len(names) - 1} more tensors" if len(names) > 1 else ""
            raise MismatchError(f"{holder} differs from the trainer in {names[0]}{others}")


def _followers(status: _Status) -> dict[str, dict[str, Any]]:
    return {each["name"]: each for each in status["followers"]}


def _reached(followers: dict[str, dict[str, Any]], name: str, stage: str, number: int) -> bool:
    held = followers.get(name, {}).get(stage)
    return held is not None and held >= number


def _say(line: str) -> None:
    print(line, flush=True)
