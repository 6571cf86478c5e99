"""An episode of several turns. Tokens are only added: text may tokenize differently twice."""

from __future__ import annotations

import random
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparrowrl._errors import InvalidError
from sparrowrl._rollouts import FinishReason, Job, Rollout, is_chat
from sparrowrl._templates import encode, render

if TYPE_CHECKING:
    from sparrowrl._actor.sampler import Sampler

_MOST_THREADS = 256
# A template may put a space before the marker that ends a turn.
_TOKENS_BEFORE_A_MARKER = 2


class Chat:
    """One sample's conversation, which Sampler.chats() makes.

    `messages` has the conversation so far, and `fields` becomes the rollout's.
    """

    def __init__(
        self, sampler: Sampler, job: Job, first: Rollout, seed: int, max_tokens: int | None
    ) -> None:
        prompt: Any = job.prompt
        self.messages: list[Mapping[str, Any]] = list(prompt) if is_chat(prompt) else []
        self.fields: dict[str, Any] = {}
        self._sampler, self._job, self._max_tokens = sampler, job, max_tokens
        self._seeds = random.Random(seed)
        self._turns = [first]
        self._added: list[Mapping[str, Any]] = []
        self._has_begun = False

    @property
    def finish_reason(self) -> FinishReason:
        """It is "length" if the last reply was cut short, or there was no room for one."""
        return self._turns[-1].finish_reason

    def add(self, content: str, *, role: str = "user", **more: Any) -> None:  # noqa: ANN401
        """Adds a message after the last reply. If the prompt was no chat, it adds the bare text."""
        if not self._has_begun:
            raise InvalidError("a chat begins with reply(): what comes before is the job's prompt")
        if not isinstance(content, str):
            raise InvalidError(f"a message's content is text, not {type(content).__name__}")
        self._added.append({"role": role, "content": content, **more})

    def reply(self) -> str | None:
        """The model's next turn, or None if the budget or the model's context has no room."""
        if self._has_begun and not self._take_turn():
            return None
        self._has_begun = True
        self.messages += [*self._added, {"role": "assistant", "content": self._turns[-1].text}]
        self._added = []
        return self._turns[-1].text

    def _take_turn(self) -> bool:
        last = self._turns[-1]
        prompt = [*last.prompt_tokens, *last.completion_tokens, *self._added_tokens()]
        room = self._job.max_new_tokens
        if self._max_tokens is not None:
            room = min(room, self._max_tokens - len(prompt) + len(self._turns[0].prompt_tokens))
        if room > 0:
            seed = self._seeds.getrandbits(63)
            job = replace(self._job, prompt=prompt, samples=1, max_new_tokens=room, seed=seed)
            [turn] = self._sampler.generate(job)
            if not turn.loss_mask or any(turn.loss_mask):
                self._turns.append(turn)
                return True
        self._turns[-1] = replace(last, finish_reason="length")
        return False

    def _added_tokens(self) -> list[int]:
        tokenizer, reply, cut = self._sampler.tokenizer, uuid.uuid4().hex, uuid.uuid4().hex
        added = tokenizer.added_tokens_decoder
        special = {token: each.content for token, each in added.items() if each.special}
        # A tool's answer may quote a turn marker. Cut in two, that is tokenized as plain text.
        markers = re.compile("|".join(map(re.escape, special.values())) or cut)
        messages = [
            {**each, "content": markers.sub(lambda m: m[0][0] + cut + m[0][1:], each["content"])}
            for each in self._added
        ]
        if not is_chat(self._job.prompt):
            text = "".join(each["content"] for each in messages)
            return [token for piece in text.split(cut) for token in encode(tokenizer, piece)]
        # Templates rewrite earlier turns, so only what follows the last reply is taken.
        so_far = [*self.messages[:-1], {"role": "assistant", "content": reply}]
        _, found, text = render(tokenizer, [*so_far, *messages], self._job).partition(reply)
        if not found:
            raise InvalidError("the chat template leaves out the model's earlier replies")
        tokens = [token for piece in text.split(cut) for token in encode(tokenizer, piece)]
        return _without_repeated_end(tokens, self._turns[-1].completion_tokens[-1], special)

    def _rollout(self, reward: float | None) -> Rollout:
        reward = None if reward is None else float(reward)
        return replace(self._sampler.join(self._turns), reward=reward, fields=self.fields)


def _without_repeated_end(tokens: list[int], last: int, special: Mapping[int, str]) -> list[int]:
    """The model has written its own end of the turn, unless it was cut short."""
    start = tokens[:_TOKENS_BEFORE_A_MARKER]
    return tokens[start.index(last) + 1 :] if last in special and last in start else tokens


def play_all(
    sampler: Sampler, job: Job, play: Callable[[Chat], float | None], max_tokens: int | None
) -> list[Rollout]:
    def episode(first: Rollout, seed: int) -> Rollout:
        chat = Chat(sampler, job, first, seed, max_tokens)
        return chat._rollout(play(chat))  # noqa: SLF001

    # One call makes all the first turns, so that the engine reads the prompt once.
    room = min(job.max_new_tokens, max_tokens or job.max_new_tokens)
    firsts: Sequence[Rollout] = sampler.generate(replace(job, max_new_tokens=room))
    seeds = random.Random(job.seed).sample(range(2**62), len(firsts))
    with ThreadPoolExecutor(min(job.samples, _MOST_THREADS)) as threads:
        return list(threads.map(episode, firsts, seeds))
