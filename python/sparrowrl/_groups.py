"""What a trainer gets back for its prompts."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sparrowrl import _abi
from sparrowrl._library import from_text
from sparrowrl.rollouts import Job, Prompt, Rollout, rollouts_from_bytes


@dataclass(frozen=True, kw_only=True)
class Group:
    """One prompt's samples, with the weights and the actor that made them.

    `index` is the prompt's position among those given to batches().
    """

    index: int
    prompt: Prompt
    rollouts: Sequence[Rollout]
    version: int
    digest: str
    actor: str


@dataclass(frozen=True, kw_only=True)
class Dropped:
    """A prompt that got no samples."""

    index: int
    prompt: Prompt
    reason: str


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Each prompt is in `groups` or in `dropped`. Iterating gives the groups, which may be none."""

    groups: Sequence[Group]
    dropped: Sequence[Dropped]

    def __iter__(self) -> Iterator[Group]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)


def read_result(index: int, job: Job, result: _abi.spw_result) -> Group | Dropped:
    if result.dropped is not None:
        return Dropped(index=index, prompt=job.prompt, reason=from_text(result.dropped))
    actor = from_text(result.actor)
    try:
        rollouts = rollouts_from_bytes(ctypes.string_at(result.payload.data, result.payload.size))
        _require_as_asked(job, rollouts)
        if result.version_count != 1:
            raise ValueError(f"a result of {result.version_count} versions, not one")
    except ValueError as error:
        return Dropped(index=index, prompt=job.prompt, reason=f"actor {actor!r} sent {error}")
    return Group(
        index=index,
        prompt=job.prompt,
        rollouts=tuple(rollouts),
        version=result.versions[0].number,
        digest=bytes(result.versions[0].digest).hex(),
        actor=actor,
    )


def _require_as_asked(job: Job, rollouts: Sequence[Rollout]) -> None:
    if len(rollouts) != job.samples:
        raise ValueError(f"{len(rollouts)} rollouts, not {job.samples}")
    longest = max(len(rollout.completion_tokens) for rollout in rollouts)
    if longest > job.max_new_tokens:
        raise ValueError(f"a completion of {longest} tokens, above {job.max_new_tokens}")
