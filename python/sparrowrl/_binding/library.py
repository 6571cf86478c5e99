"""Finds libsparrow and calls it. ctypes releases the GIL for the length of each call."""

import ctypes
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from sparrowrl._binding import abi
from sparrowrl._errors import BY_STATUS, FileError, InvalidError, SparrowError, WaitTimeoutError

StrPath = str | os.PathLike[str]

logger = logging.getLogger("sparrowrl")

DEFAULT_TIMEOUT = 3600.0
# Python handles a signal only between calls, so this is how long Ctrl-C can take.
SLICE_MS = 100

_PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT_BUILD = _PACKAGE.parent.parent / "build"

_Result = TypeVar("_Result")
_Struct = TypeVar("_Struct", bound=ctypes.Structure)


def library_path() -> Path:
    """A wheel has the library inside the package, and a checkout has it in build/."""
    for folder in (_PACKAGE, _CHECKOUT_BUILD):
        if (path := folder / "libsparrow.so").is_file():
            return path
    raise FileError(f"libsparrow.so is in neither {_PACKAGE} nor {_CHECKOUT_BUILD}: run make")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    for name, arguments in abi.FALLIBLE.items():
        getattr(library, name).argtypes = (*arguments, ctypes.POINTER(abi.spw_error))
    for name, arguments in abi.INFALLIBLE.items():
        getattr(library, name).argtypes = arguments
        getattr(library, name).restype = None
    return library


def call(name: str, *arguments: object) -> None:
    """Calls a function of sparrow.h, and raises an exception if it fails."""
    function = getattr(_library(), name)
    if name in abi.INFALLIBLE:
        function(*arguments)
        return
    error = abi.spw_error()
    if status := function(*arguments, error):
        raise BY_STATUS.get(status, SparrowError)(from_text(error.message))


def wait_in_slices(attempt: Callable[[int], _Result], timeout: float) -> _Result:
    """Repeats `attempt(milliseconds)` until it does not time out, or `timeout` seconds pass."""
    if not timeout >= 0:
        raise InvalidError(f"a timeout is a number of seconds from 0 on, not {timeout!r}")
    deadline = time.monotonic() + timeout
    while True:
        left_ms = 1000 * (deadline - time.monotonic())
        try:
            return attempt(round(min(max(left_ms, 0), SLICE_MS)))
        except WaitTimeoutError as error:
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"{error} (gave up after {timeout:g} seconds)") from None


@abi.log_fn  # type: ignore[untyped-decorator]
def log_line(_user: int | None, line: bytes) -> None:
    is_progress = line.startswith((b"joining: ", b"joined in "))
    logger.log(logging.INFO if is_progress else logging.WARNING, "%s", from_text(line))


def sized(kind: type[_Struct], **fields: object) -> _Struct:
    """Builds a C struct with its `size` field set."""
    return kind(size=ctypes.sizeof(kind), **fields)


def to_text(text: StrPath | None) -> bytes | None:
    if text is None:
        return None
    encoded = os.fsencode(text)
    # C would silently stop at a NUL. The error omits the text, which may hold a token.
    if b"\0" in encoded:
        raise InvalidError("a name, path or URL has a NUL character in it")
    return encoded


def from_text(text: bytes) -> str:
    return text.decode(errors="replace")


def to_unsigned(name: str, value: int | None, *, bits: int = 32, least: int = 1) -> int:
    """None is the library's default. ctypes would silently wrap a number out of range."""
    if value is None:
        return 0
    if not isinstance(value, int) or not least <= value < 2**bits:
        raise InvalidError(f"{name} is an integer from {least} to {2**bits - 1}, not {value!r}")
    return value


def to_milliseconds(name: str, seconds: float | None) -> int:
    if seconds is None:
        return 0
    if not seconds > 0:
        raise InvalidError(f"{name} is a number of seconds above 0, not {seconds!r}")
    return round(min(max(1000 * seconds, 1), 2**32 - 1))


def to_encoding(name: str) -> int:
    if name not in abi.ENCODINGS:
        raise InvalidError(f"the encoding is one of {', '.join(abi.ENCODINGS)}, not {name!r}")
    return abi.ENCODINGS[name]


def address_of(data: bytes) -> int | None:
    """Valid for as long as the caller keeps `data`."""
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value
