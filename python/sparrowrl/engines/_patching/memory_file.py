"""Passes tensors and messages between the processes of one host.

The files have no name on any file system: they need no room in /dev/shm, and a process that is
killed leaves none behind.
"""

import ctypes
import json
import mmap
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparrowrl._actor.follower import SharedUpdate, Update

# A path, and the name that the file must have there.
Address = tuple[str, str]
# A tensor's dtype, shape and offset.
Entry = tuple[str, tuple[int, ...], int]
Table = Mapping[str, Entry]

_ALIGNMENT = 64


class MemoryFile:
    def __init__(self) -> None:
        name = f"sparrow-{secrets.token_hex(8)}"
        self._file = os.fdopen(os.memfd_create(name), "r+b")
        self.address = address_of(self._file.fileno())

    def write_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> Table:
        table = {}
        for name, tensor in tensors:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            table[name] = entry_of(tensor, self._file.tell())
            dense = tensor.contiguous()
            if dense.nbytes:
                self._file.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        self._file.flush()
        return table

    def read_messages(self) -> list[Any]:
        return [json.loads(line) for line in self._file]

    def close(self) -> None:
        self._file.close()


def place_tensors(
    file: MemoryFile, update: Update, tensors: Mapping[str, Tensor]
) -> dict[Address, Table]:
    """Returns where workers can map each tensor. Any not in shared memory is copied to `file`."""
    places = update.places if isinstance(update, SharedUpdate) else {}
    shared: dict[int, dict[str, Entry]] = {}
    private = []
    for name, tensor in tensors.items():
        if tensor.is_contiguous() and tensor.data_ptr() in places:
            descriptor, offset = places[tensor.data_ptr()]
            shared.setdefault(descriptor, {})[name] = entry_of(tensor, offset)
        else:
            private.append((name, tensor))
    tables: dict[Address, Table] = {address_of(each): table for each, table in shared.items()}
    return tables | {file.address: file.write_tensors(private)}


def address_of(descriptor: int) -> Address:
    path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    return str(path), str(path.readlink())


def entry_of(tensor: Tensor, offset: int) -> Entry:
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), offset


def map_tensors(address: Address, table: Table) -> dict[str, Tensor]:
    """The mapping is private, since a loader may write to what it is given."""
    with _find(address).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) if size else b""
    tensors = {}
    for name, (dtype_name, shape, offset) in table.items():
        dtype = getattr(torch, dtype_name)
        if count := torch.Size(shape).numel():
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
            tensors[name] = flat.view(tuple(shape))
        else:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
    return tensors


def map_all(tables: Iterable[tuple[Address, Table]]) -> dict[str, Tensor]:
    return {
        name: tensor
        for address, table in tables
        for name, tensor in map_tensors(address, table).items()
    }


def open_file(address: Address) -> int:
    return os.open(_find(address), os.O_RDONLY)


def append_message(address: Address, message: object) -> None:
    # A single write, so that messages from several processes do not interleave.
    with _find(address).open("ab", buffering=0) as file:
        file.write(json.dumps(message).encode() + b"\n")


def _find(address: Address) -> Path:
    path, name = Path(address[0]), address[1]
    if not (path.is_symlink() and name == str(path.readlink())):
        raise OSError("the engine's workers must run on the follower's host, and as the same user")
    return path
