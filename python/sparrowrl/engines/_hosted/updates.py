"""Describes an update so that another process of the host can map it. No weights are copied."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from sparrowrl._actor.follower import Patch, SharedUpdate, Update
from sparrowrl._binding.version import Version
from sparrowrl.engines._patching.memory_file import (
    MemoryFile,
    map_tensors,
    open_file,
    place_tensors,
)


class Description:
    """Holds one copy of an update's patches, for any number of processes, until it is closed."""

    def __init__(self, update: Update) -> None:
        self.version, self._file = update.version, MemoryFile()
        try:
            patches = update.patches.items()
            self.message = {
                "version": update.version,
                "data": self._file.address,
                "shapes": {name: patch.shape for name, patch in patches},
                "indices": self._file.write_tensors((n, patch.indices) for n, patch in patches),
                "values": self._file.write_tensors((n, patch.values) for n, patch in patches),
                "whole": list(place_tensors(self._file, update, _whole_tensors(update)).items()),
            }
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()


def is_whole(update: Update) -> bool:
    return all(patch.whole is not None for patch in update.patches.values())


def _whole_tensors(update: Update) -> dict[str, Tensor]:
    patched = {name: p.whole for name, p in update.patches.items() if p.whole is not None}
    return {**update.tensors, **patched}


@contextmanager
def mapped_update(
    message: Mapping[str, Any], files: Mapping[str, bytes], require_whole: Callable[[], None]
) -> Iterator[SharedUpdate]:
    """The files stay open, so that the engine's own workers can map them in turn."""
    descriptors: list[int] = []
    try:
        whole: dict[str, Tensor] = {}
        places = {}
        for address, table in message["whole"]:
            descriptors.append(open_file(address))
            whole |= map_tensors(address, table)
            for name, (_, _, offset) in table.items():
                if whole[name].numel():
                    places[whole[name].data_ptr()] = descriptors[-1], offset
        indices, values = (map_tensors(message["data"], message[k]) for k in ("indices", "values"))
        patches = {
            name: Patch(
                shape=tuple(shape),
                indices=indices[name],
                values=values[name],
                whole=whole.pop(name, None),
            )
            for name, shape in message["shapes"].items()
        }
        yield SharedUpdate(
            version=Version(**message["version"]),
            tensors=whole,
            patches=patches,
            files=files,
            places=places,
            require_whole=require_whole,
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
