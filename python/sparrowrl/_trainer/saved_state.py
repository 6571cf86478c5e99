"""How far a trainer has come: all that it stores beside the optimizer."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparrowrl._errors import FormatError
from sparrowrl._trainer.prompt_feed import Position

_FORMAT = 1
_COUNTS = ("seed", "step", "passes", "pass_number", "read")


@dataclass(kw_only=True)
class Progress:
    seed: int
    step: int
    passes: int = 0
    position: Position | None = None  # in the pass that a resume continues

    def to_dict(self) -> dict[str, Any]:
        """The keys are always the same, since torch's checkpoints load only keys that exist."""
        position = self.position or Position(pass_number=self.passes)
        return {
            "format": _FORMAT,
            "seed": self.seed,
            "step": self.step,
            "passes": self.passes,
            **vars(position),
            "unconsumed": list(position.unconsumed),
        }


def progress_from_dict(state: Mapping[str, Any]) -> Progress:
    if not isinstance(state, Mapping) or "format" not in state:
        raise FormatError("this is not what Trainer.state_dict() gave: it has no format number")
    if state["format"] != _FORMAT:
        found = reprlib.repr(state["format"])
        raise FormatError(f"a trainer's state of format {found}; this release reads {_FORMAT}")
    for name in _COUNTS:
        _require(_is_below(state.get(name), 2**63), name, state)
    unconsumed = state.get("unconsumed")
    _require(
        isinstance(unconsumed, list | tuple)
        and all(_is_below(each, state["read"]) for each in unconsumed),
        "unconsumed",
        state,
    )
    _require(isinstance(state.get("fingerprint"), str), "fingerprint", state)
    position = Position(
        pass_number=state["pass_number"],
        read=state["read"],
        unconsumed=tuple(sorted(set(state["unconsumed"]))),
        fingerprint=state["fingerprint"],
    )
    return Progress(
        seed=state["seed"], step=state["step"], passes=state["passes"], position=position
    )


def _is_below(value: object, limit: int) -> bool:
    return type(value) is int and 0 <= value < limit


def _require(holds: bool, name: str, state: Mapping[str, Any]) -> None:
    if not holds:
        found = reprlib.repr(state[name]) if name in state else "missing"
        raise FormatError(f"the trainer's state is damaged: {name} is {found}")
