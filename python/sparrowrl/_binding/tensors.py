"""Lends PyTorch's memory to the library, and the library's to PyTorch."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from sparrowrl._binding import abi
from sparrowrl._binding.library import to_text
from sparrowrl._errors import FormatError, InvalidError
from sparrowrl._weights import Entry

_TORCH_NAMES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, known) for name, known in _TORCH_NAMES.items() if hasattr(torch, known)
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def describe(table: Sequence[Entry]) -> "ctypes.Array[abi.spw_tensor]":
    described = []
    for name, dtype, shape in table:
        if dtype not in _DTYPE_NAMES:
            raise InvalidError(f"{name} is {dtype}, which a safetensors file cannot hold")
        sizes, stored_as = (ctypes.c_uint64 * len(shape))(*shape), to_text(_DTYPE_NAMES[dtype])
        described.append(abi.spw_tensor(to_text(name), stored_as, sizes, len(shape)))
    return (abi.spw_tensor * len(described))(*described)


def view_memory(address: int | None, shape: tuple[int, ...], dtype_name: str) -> Tensor:
    """A tensor over the library's memory, with no copy."""
    if dtype_name not in _DTYPES:
        raise FormatError(f"this PyTorch has no dtype for {dtype_name}")
    dtype = _DTYPES[dtype_name]
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size or address is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * size).from_address(address)
    # `.data` drops the link to the flat tensor, which would stay reachable once this is emptied.
    return torch.frombuffer(memory, dtype=dtype).view(shape).data
