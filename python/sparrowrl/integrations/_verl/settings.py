"""Reads `+trainer.v1.sparrow.*`, and refuses what verl's config asks that actors cannot do."""

import difflib
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from sparrowrl._errors import InvalidError

_SECTION = "trainer.v1.sparrow"
# These go to the Trainer as they are.
_PASSED_ON = (
    "base",
    "connect_timeout",
    "in_flight",
    "job_deadline",
    "lease",
    "max_attempts",
    "quantize",
    "scratch",
    "streams",
    "task",
    "threads",
    "timeout",
)
_KNOWN = ("hub", "num_warmup_batches", *_PASSED_ON)
_REFUSED = (
    "ignore_eos",
    "enable_rollout_routing_replay",
    "full_determinism",
    "disaggregation.enabled",
    "quantization",
)


class Settings(NamedTuple):
    hub: str | None
    batches_ahead: float
    trainer_options: dict[str, Any]


def read_settings(config: Any) -> Settings:  # noqa: ANN401
    given = dict(OmegaConf.select(config, _SECTION) or {})
    for name in sorted(given.keys() - _KNOWN):
        close = difflib.get_close_matches(name, _KNOWN, 1)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(_KNOWN)}"
        raise InvalidError(f"{_SECTION} has no setting {name}: {hint}")
    hub, ahead = given.pop("hub", None), given.pop("num_warmup_batches", 1)
    if hub is not None and not str(hub).startswith("@"):
        raise InvalidError(
            f"verl prints and logs its config, so {_SECTION}.hub must be @ and the path of the "
            "hub's trainer.url, and not the URL itself"
        )
    if type(ahead) not in (int, float) or not ahead >= 0:
        raise InvalidError(f"{_SECTION}.num_warmup_batches is a number from 0 on, not {ahead!r}")
    for name in _REFUSED:
        if OmegaConf.select(config, f"actor_rollout_ref.rollout.{name}"):
            raise InvalidError(f"Sparrow's actors cannot honour actor_rollout_ref.rollout.{name}")
    return Settings(hub, ahead, given)
