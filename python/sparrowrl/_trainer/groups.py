"""What a trainer gets back for its prompts."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparrowrl._binding import abi
from sparrowrl._binding.library import from_text
from sparrowrl._payloads import rollouts_from_bytes, with_advice
from sparrowrl._result_checks import check_result
from sparrowrl._rollouts import Job, Prompt, Rollout, Span, amended


@dataclass(frozen=True, kw_only=True)
class Group:
    """One prompt's samples, with the weights and the actor that made them.

    `index` is the prompt's position among those given to batches(), and `fields` the rest of its
    row. If the actor activated versions in flight, `version` and `digest` are of the oldest.
    `scores` has each reward's unweighted value for each rollout, or None where the actor gave one.
    """

    index: int
    prompt: Prompt
    fields: Mapping[str, Any]
    rollouts: Sequence[Rollout]
    version: int
    digest: str
    actor: str
    scores: Mapping[str, Sequence[float | None]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Dropped:
    """A prompt that got no samples."""

    index: int
    prompt: Prompt
    reason: str


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Iterating gives the groups to train on, which may be none.

    Each prompt is in one batch: in `groups`, in `rejected` if keep() said no, or in `dropped`.
    `reward_seconds` is the caller's time in rewards, and its wait for those in the background after
    the last rollout had come. `reward_failures` counts the calls that failed at every try.
    """

    groups: Sequence[Group]
    rejected: Sequence[Group] = ()
    dropped: Sequence[Dropped] = ()
    reward_seconds: float = field(default=0.0, compare=False)
    reward_failures: int = 0

    def __iter__(self) -> Iterator[Group]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)


def read_result(
    index: int, job: Job, result: abi.spw_result, vocabulary: int | None
) -> Group | Dropped:
    """Raises ValueError for a result that cannot be trained on."""
    if result.dropped is not None:
        return Dropped(
            index=index, prompt=job.prompt, reason=with_advice(from_text(result.dropped))
        )
    used = {each.number: bytes(each.digest) for each in result.versions[: result.version_count]}
    rollouts = rollouts_from_bytes(ctypes.string_at(result.payload.data, result.payload.size))
    check_result(rollouts, job, vocabulary)
    return Group(
        index=index,
        prompt=job.prompt,
        fields=job.fields,
        rollouts=tuple(_filled_in(each, sorted(used)) for each in rollouts),
        version=min(used),
        digest=used[min(used)].hex(),
        actor=from_text(result.actor),
    )


def _filled_in(rollout: Rollout, versions: Sequence[int]) -> Rollout:
    count = len(rollout.completion_tokens)
    mask = rollout.loss_mask or (1,) * count
    # Counting tokens as older than they are can never break the lag bound.
    spans = rollout.spans or (Span(versions[0], 0, count),)
    for span in spans:
        if span.version not in versions:
            raise ValueError(f"tokens of version {span.version}, which the job did not run on")
    return amended(rollout, loss_mask=mask, spans=spans)


def batch_to_json(batch: Batch) -> dict[str, Any]:
    """Only other ranks of the same trainer read this, so it is neither versioned nor checked."""

    def plain(group: Group) -> dict[str, Any]:
        return vars(group) | {"rollouts": [vars(each) for each in group.rollouts]}

    return vars(batch) | {
        "groups": [plain(each) for each in batch.groups],
        "rejected": [plain(each) for each in batch.rejected],
        "dropped": [vars(each) for each in batch.dropped],
    }


def batch_from_json(plain: Mapping[str, Any]) -> Batch:
    def with_prompt(record: dict[str, Any]) -> dict[str, Any]:
        prompt = record["prompt"]
        return record | {"prompt": prompt if isinstance(prompt, str) else tuple(prompt)}

    def group(record: dict[str, Any]) -> Group:
        record["rollouts"] = tuple(Rollout(**each) for each in record["rollouts"])
        return Group(**with_prompt(record))

    return Batch(
        groups=tuple(map(group, plain["groups"])),
        rejected=tuple(map(group, plain["rejected"])),
        dropped=tuple(Dropped(**with_prompt(each)) for each in plain["dropped"]),
        reward_seconds=plain["reward_seconds"],
        reward_failures=plain["reward_failures"],
    )
