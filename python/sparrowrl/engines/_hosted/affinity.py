"""Guesses which replica has the most of a prompt in its prefix cache."""

from collections import OrderedDict

from sparrowrl._rollouts import Prompt, is_chat

_TOKENS_IN_A_BLOCK = 32
_CHARACTERS_IN_A_BLOCK = 128
_MOST_BLOCKS = 2**18


def blocks_of(prompt: Prompt) -> list[int]:
    """A hash for each block of the prompt, which covers all the blocks before it too."""
    items = repr(prompt) if is_chat(prompt) else prompt
    size = _CHARACTERS_IN_A_BLOCK if isinstance(items, str) else _TOKENS_IN_A_BLOCK
    hashes = [0]
    for end in range(size, len(items) + 1, size):
        hashes.append(hash((hashes[-1], items[end - size : end])))
    return hashes[1:]


class Affinity:
    def __init__(self) -> None:
        self._last_at: OrderedDict[int, int] = OrderedDict()

    def best(self, blocks: list[int]) -> int | None:
        return next(
            (self._last_at[each] for each in reversed(blocks) if each in self._last_at), None
        )

    def note(self, blocks: list[int], replica: int) -> None:
        for each in blocks:
            self._last_at[each] = replica
            self._last_at.move_to_end(each)
        while len(self._last_at) > _MOST_BLOCKS:
            self._last_at.popitem(last=False)
