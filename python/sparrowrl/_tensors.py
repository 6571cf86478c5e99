"""Lends PyTorch's memory to the library, and the library's to PyTorch."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from sparrowrl import _abi
from sparrowrl._errors import FormatError, InvalidError
from sparrowrl._library import call, to_text
from sparrowrl.weights import ServingTensor, serving_tensors

Tensors = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

# A whole number of the codec's blocks, and enough of them to occupy its threads.
_PIECE_ELEMENTS = 1 << 22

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


def put_version(
    publisher: ctypes.c_void_p,
    weights: Tensors,
    dtype: torch.dtype | None,
    options: _abi.spw_publish_options,
) -> None:
    """Makes one version of the weights, or none if anything fails."""
    read = _reader(weights, dtype)
    described = [_describe(each) for each in read()]
    if not described:
        raise InvalidError("there are no tensors to publish")
    table = (_abi.spw_tensor * len(described))(*described)
    try:
        call("spw_publisher_begin", publisher, table, len(table), options)
        for name, tensor, served_as in read():
            offset = 0
            for part in _split(tensor):
                piece = part.to(served_as).contiguous().cpu().resolve_conj().resolve_neg()
                data = piece.data_ptr()
                call("spw_publisher_put", publisher, to_text(name), offset, data, piece.nbytes)
                offset += piece.nbytes
        call("spw_publisher_end", publisher)
    except BaseException:
        call("spw_publisher_cancel", publisher)
        raise


def view_memory(address: int | None, shape: tuple[int, ...], dtype_name: str) -> Tensor:
    """A tensor over the library's memory, with no copy."""
    if dtype_name not in _DTYPES:
        raise FormatError(f"this PyTorch has no dtype for {dtype_name}")
    dtype = _DTYPES[dtype_name]
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size or address is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * size).from_address(address)
    # Not a view of the flat tensor, which would stay reachable after this one is emptied.
    return torch.frombuffer(memory, dtype=dtype).view(shape).data


def _reader(weights: Tensors, dtype: torch.dtype | None) -> Callable[[], Iterable[ServingTensor]]:
    """The weights are read twice: for their shapes, then for their contents."""
    if isinstance(weights, nn.Module):
        served = list(serving_tensors(weights, dtype or torch.bfloat16))
        return lambda: served
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    repeatable = list(pairs) if isinstance(pairs, Iterator) else pairs
    return lambda: (_serve(pair, dtype) for pair in repeatable)


def _serve(pair: object, dtype: torch.dtype | None) -> ServingTensor:
    match pair:
        case (str() as name, Tensor() as tensor):
            cast = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            return ServingTensor(name, tensor.detach(), cast)
    raise InvalidError(f"weights must be pairs of a name and a tensor, not {type(pair).__name__}")


def _describe(served: ServingTensor) -> _abi.spw_tensor:
    name, tensor, dtype = served
    if dtype not in _DTYPE_NAMES:
        raise InvalidError(f"{name} is {dtype}, which a safetensors file cannot hold")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "placements"):
        raise InvalidError(f"{name} is a meta, sparse or sharded tensor: pass a plain one")
    shape = (ctypes.c_uint64 * tensor.ndim)(*tensor.shape)
    return _abi.spw_tensor(to_text(name), to_text(_DTYPE_NAMES[dtype]), shape, tensor.ndim)


def _split(tensor: Tensor) -> Iterator[Tensor]:
    """Small views that cover the tensor in row-major order, so that no cast is ever large."""
    if tensor.numel() == 0:
        return
    if tensor.is_contiguous():
        yield from tensor.view(-1).split(_PIECE_ELEMENTS)  # type: ignore[no-untyped-call]
    elif rows := _PIECE_ELEMENTS // tensor[0].numel():
        yield from tensor.split(rows)  # type: ignore[no-untyped-call]
    else:
        for row in tensor:
            yield from _split(row)
