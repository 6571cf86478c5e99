"""One pass over a trainer's prompts, which remembers those that are not yet consumed."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import Job, Prompt, are_tools, is_chat

Row = Prompt | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a pass has read. `unconsumed` lists prompts read ahead, which a resume repeats."""

    pass_number: int
    read: int = 0
    unconsumed: tuple[int, ...] = ()
    fingerprint: str = ""


class Feed:
    """Makes jobs from `template`, whose seed is the run's, or with `has_own_seed` this pass's.

    Jobs are keyed by prompt position.
    """

    def __init__(
        self, rows: Iterable[Row], template: Job, start: Position, *, has_own_seed: bool = False
    ) -> None:
        self._seed_text = f"{template.seed} {'own' if has_own_seed else start.pass_number}"
        self._rows, self._template, self._pass_number = iter(rows), template, start.pass_number
        self._read = 0
        self._hash = hashlib.blake2b(digest_size=16)
        self._unconsumed = set(start.unconsumed)
        self._returned: dict[int, Job] = {}
        while self._read < start.read and (job := self._next_job()) is not None:
            if self._read - 1 in self._unconsumed:
                self._returned[self._read - 1] = job
        if start.read and self.position() != start:
            raise InvalidError(
                f"the first {start.read} prompts are not those that the loaded state had read: "
                "give the same ones, from the start and in the same order"
            )

    def take(self, count: int) -> dict[int, Job]:
        taken = {index: self._returned.pop(index) for index in sorted(self._returned)[:count]}
        while len(taken) < count and (job := self._next_job()) is not None:
            taken[self._read - 1] = job
        self._unconsumed.update(taken)
        return taken

    def put_back(self, jobs: Mapping[int, Job]) -> None:
        self._returned |= jobs

    def consume(self, indices: Iterable[int]) -> None:
        self._unconsumed.difference_update(indices)

    def position(self) -> Position:
        return Position(
            pass_number=self._pass_number,
            read=self._read,
            unconsumed=tuple(sorted(self._unconsumed)),
            fingerprint=self._hash.hexdigest(),
        )

    def _next_job(self) -> Job | None:
        try:
            row = next(self._rows)
        except StopIteration:
            return None
        try:
            job = job_of(row, self._template, self._job_seed())
        except ValueError as error:
            raise InvalidError(f"cannot make a job of prompt {self._read}: {error}") from None
        self._hash.update(json.dumps(job.prompt, sort_keys=True).encode())
        self._read += 1
        return job

    def _job_seed(self) -> int:
        text = f"{self._seed_text} {self._read}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def job_of(row: Row, template: Job, seed: int) -> Job:
    """Raises ValueError. A chat's row may have its own tools and template arguments."""
    fields: dict[str, Any] = dict(row) if isinstance(row, Mapping) else {"prompt": row}
    if "prompt" not in fields:
        raise ValueError(f'it has no "prompt", only {", ".join(map(repr, fields))}')
    prompt = fields.pop("prompt")
    tools, arguments = template.tools, template.chat_template_kwargs
    if is_chat(prompt):
        # A field of another shape is the user's own, and only has the same name.
        if fields.get("tools") and are_tools(fields["tools"]):
            tools = fields["tools"]
        if isinstance(fields.get("chat_template_kwargs"), Mapping):
            arguments = {**arguments, **fields["chat_template_kwargs"]}
    return replace(
        template,
        prompt=prompt,
        fields=fields,
        seed=seed,
        tools=tools,
        chat_template_kwargs=arguments,
    )
