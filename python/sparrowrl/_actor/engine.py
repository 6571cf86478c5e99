"""What an actor needs from whatever generates its text. Importing this needs no PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Protocol

from sparrowrl._actor.follower import Update
from sparrowrl._rollouts import Job, Rollout

MAX_CAPACITY = 1024


class Engine(Protocol):
    """A model whose weights come from outside. A subclass needs only activate() and generate().

    It is built from a folder of config and tokenizer files, and its first update has every tensor
    whole. One thread builds it and calls stage(), activate() and close(). If stage() or activate()
    raises, it is closed and another is built. An update's tensors are valid only during the call.
    """

    capacity: int = 1
    """How many jobs it runs at once, up to 1,024. At 1, calls of generate() never overlap. Above
    that any number may, since a rollout function can make several calls for one job."""

    in_flight: bool = False
    """Whether activate() is safe during generate(). It is called then only if the run opts in."""

    job_options: Collection[str] = ()
    """Which it honours of "greedy" and of Job's top_p, top_k, stop_strings, stop_tokens, tools and
    chat_template_kwargs. A job that uses another one fails."""

    def stage(self, update: Update) -> None:
        """Prepares an update ahead of the pause, while generate() goes on with the active weights.

        A newer update may be staged before this one is activated. The newer one also starts from
        the active weights, so it replaces this one.
        """
        return None

    def activate(self, update: Update) -> None:
        """Switches to the update that was staged last, and forgets any cached prefix."""

    def generate(self, job: Job) -> Sequence[Rollout]:
        """Returns the job's samples. Raising fails the job; EngineLostError also ends the engine.

        A rollout with no spans is attributed to the version that was active when the call began.
        """

    def close(self) -> None:
        """Frees the model. Any generate() that is still running should soon return or raise."""
        return None


class Replicated(ABC):
    """An engine made of replicas. One that replaces another needs weights between versions."""

    @property
    @abstractmethod
    def serving(self) -> int:
        """How many of them take jobs."""

    @property
    @abstractmethod
    def wants_weights(self) -> bool: ...

    @abstractmethod
    def load_replacements(self, update: Update) -> None:
        """`update` has every tensor whole. It is the active version, or the next to be."""
