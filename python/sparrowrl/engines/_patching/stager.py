"""Turns an update into one order for all of an engine's workers, and checks their replies."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparrowrl._actor.follower import SharedUpdate, Update
from sparrowrl._binding.library import logger
from sparrowrl._errors import SparrowError
from sparrowrl.engines._patching.memory_file import Address, MemoryFile, Table, place_tensors
from sparrowrl.engines._patching.placement import (
    Layout,
    Placement,
    fingerprint,
    locate_patches,
    same_bits,
)


class NeedsWholeTensorsError(SparrowError):
    """The update has only patches, and whole tensors are needed. The engine is untouched."""


@dataclass(frozen=True)
class _Staged:
    number: int
    digest: str
    base: str | None
    file: MemoryFile
    whole: Mapping[Address, Table]
    patches: Mapping[str, tuple[Table, Table]]
    # The workers will read the whole model from the follower's own memory.
    borrows_model: bool


class Stager:
    """`engine` is a name for messages. `ties_head` says that its head is its embedding."""

    def __init__(self, engine: str, *, workers: int, ties_head: bool) -> None:
        self._engine, self._workers, self._ties_head = engine, workers, ties_head
        self._staged: _Staged | None = None
        # What the workers hold, and what they reported at the last reload.
        self._digest: str | None = None
        self._kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._layouts: dict[str, Layout] = {}
        self._obstacle: str | None = None

    def stage(self, update: Update) -> None:
        """Readies all that the workers will need, without disturbing them."""
        self.discard()
        tensors = {name: patch.whole for name, patch in update.patches.items()}
        tensors |= update.tensors
        patches = {n: (p.indices, p.values) for n, p in update.patches.items() if len(p.indices)}
        for head in self._tied_heads(tensors):
            del tensors[head]
            patches.pop(head, None)
        replaced = {name: each for name, each in update.tensors.items() if name in tensors}

        file = MemoryFile()
        try:
            if self._can_patch(set(tensors), replaced, set(patches)):
                base, whole = self._digest, place_tensors(file, update, replaced)
                located = {
                    key: _write_patches(file, layout, patches)
                    for key, layout in self._layouts.items()
                }
            else:
                base, located = None, {}
                whole = place_tensors(file, update, {n: _whole(t) for n, t in tensors.items()})
        except BaseException:
            file.close()
            raise
        borrows_model = False
        if base is None and isinstance(update, SharedUpdate):
            borrows_model = True
            update.require_whole()
        number, digest = update.version.number, update.version.digest
        self._staged = _Staged(number, digest, base, file, whole, located, borrows_model)

    @contextmanager
    def ordering(self, update: Update) -> Iterator[dict[str, Any]]:
        """Gives the order to send. Leaving the block raises unless every worker carried it out."""
        staged = self._staged
        if staged is None:
            raise SparrowError("no update is staged")
        if staged.borrows_model and (
            update.version.digest != staged.digest
            or any(patch.whole is None for patch in update.patches.values())
        ):
            raise NeedsWholeTensorsError("the follower no longer holds the staged version whole")
        self._digest, began = None, time.monotonic()
        try:
            with closing(MemoryFile()) as replies:
                yield {
                    "digest": staged.digest,
                    "base": staged.base,
                    "data": staged.file.address,
                    "whole": list(staged.whole.items()),
                    "patches": staged.patches,
                    "replies": replies.address,
                }
                self._conclude(staged, replies.read_messages())
        finally:
            self.discard()
        logger.info(
            "%s %s version %d in %.0f ms",
            self._engine,
            "reloaded for" if staged.base is None else "was patched to",
            staged.number,
            1000 * (time.monotonic() - began),
        )

    def forget(self) -> None:
        """Makes the next update a reload."""
        self._digest = None

    def discard(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None:
            # Freeing gigabytes takes a while, and the caller may be holding jobs back.
            threading.Thread(target=staged.file.close).start()

    def _conclude(self, staged: _Staged, outcomes: list[Any]) -> None:
        for outcome in outcomes:
            if "error" in outcome:
                raise SparrowError(f"{self._engine} could not load the weights: {outcome['error']}")
        if len(outcomes) != self._workers:
            raise SparrowError(
                f"{len(outcomes)} of {self._engine}'s {self._workers} workers took the update"
            )
        if staged.base is None:
            self._learn(staged.whole, outcomes)
        self._digest = staged.digest

    def _learn(self, whole: Mapping[Address, Table], outcomes: list[Any]) -> None:
        self._kinds = {
            name: (f"torch.{dtype}", shape)
            for table in whole.values()
            for name, (dtype, shape, _) in table.items()
        }
        obstacle = next((each["obstacle"] for each in outcomes if "obstacle" in each), None)
        if obstacle and not self._obstacle:
            logger.warning(
                "%s will reload the whole model at each version: %s", self._engine, obstacle
            )
        self._obstacle = obstacle
        # Data-parallel replicas share their layouts, and so their patches.
        self._layouts = {
            fingerprint(layout): {
                name: [Placement(*each) for each in blocks] for name, blocks in layout.items()
            }
            for layout in (each["layout"] for each in outcomes if not obstacle)
        }

    def _can_patch(
        self, names: set[str], replaced: Mapping[str, Tensor], patched: set[str]
    ) -> bool:
        if self._digest is None or self._obstacle or names != self._kinds.keys():
            return False
        if any((str(t.dtype), t.shape) != self._kinds[name] for name, t in replaced.items()):
            return False
        # A tensor that no worker was seen to copy may have been used in some other way.
        layouts = self._layouts.values()
        changed = patched | {name for name, tensor in replaced.items() if tensor.numel()}
        return all(any(name in layout for layout in layouts) for name in changed)

    def _tied_heads(self, tensors: Mapping[str, Tensor | None]) -> list[str]:
        """A tied head may be published too. The engine ignores it, so it must be a true copy."""
        if not self._ties_head:
            return []
        heads = [name for name in tensors if f".{name}".endswith(".lm_head.weight")]
        for head in heads:
            others = (each for name, each in tensors.items() if name != head)
            if not any(same_bits(_whole(tensors[head]), _whole(each)) for each in others):
                raise SparrowError(f"the config ties {head} to the embedding, but they differ")
        return heads


def _whole(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise NeedsWholeTensorsError("this update needs every tensor whole")
    return tensor


def _write_patches(
    file: MemoryFile, layout: Layout, patches: Mapping[str, tuple[Tensor, Tensor]]
) -> tuple[Table, Table]:
    index_table: dict[str, Any] = {}
    value_table: dict[str, Any] = {}
    for weight, indices, values in locate_patches(layout, patches):
        index_table |= file.write_tensors([(weight, indices)])
        value_table |= file.write_tensors([(weight, values)])
    return index_table, value_table
