"""The ctypes declarations, against what a C compiler makes of the real header."""

import ctypes
import re
import subprocess

import pytest

import sparrowrl
from command import ROOT
from sparrowrl import _errors
from sparrowrl._binding import abi

HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include" / "sparrow.h").read_text(), flags=re.DOTALL)
STRUCTS = {name: kind for name, kind in vars(abi).items() if name.startswith("spw_")}
STATUSES = {
    "SPW_INVALID": sparrowrl.InvalidError,
    "SPW_NO_MEMORY": sparrowrl.NoMemoryError,
    "SPW_IO": sparrowrl.FileError,
    "SPW_FORMAT": sparrowrl.FormatError,
    "SPW_MISMATCH": sparrowrl.MismatchError,
    "SPW_UNREACHABLE": sparrowrl.UnreachableError,
    "SPW_DENIED": sparrowrl.DeniedError,
    "SPW_TIMEOUT": sparrowrl.WaitTimeoutError,
    "SPW_REFUSED": sparrowrl.RefusedError,
    "SPW_CANCELLED": sparrowrl.CancelledError,
}


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(expressions):
        prints = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
        source = f'#include "sparrow.h"\n#include <stdio.h>\nint main(void) {{\n{prints}}}\n'
        program = tmp_path / "probe"
        line = ["cc", "-I", ROOT / "include", "-x", "c", "-", "-o", program]
        subprocess.run(line, input=source, text=True, check=True)
        values = map(int, subprocess.check_output([program]).split())
        return dict(zip(expressions, values, strict=True))

    return evaluate


def enumerators(enum):
    return re.findall(r"SPW_\w+", re.search(rf"enum {enum} {{(.*?)}}", HEADER, re.DOTALL)[1])


def test_every_struct_has_the_headers_layout(evaluate):
    assert set(STRUCTS) == set(re.findall(r"typedef struct (\w+) {", HEADER))
    expected = {}
    for name, kind in STRUCTS.items():
        expected[f"sizeof({name})"] = ctypes.sizeof(kind)
        for field, _ in kind._fields_:
            expected[f"offsetof({name}, {field})"] = getattr(kind, field).offset
            expected[f"sizeof((({name} *)0)->{field})"] = getattr(kind, field).size
    assert evaluate(expected) == expected


def test_each_status_has_its_own_exception(evaluate):
    assert enumerators("spw_status") == ["SPW_OK", *STATUSES]
    by_status = {value: STATUSES[name] for name, value in evaluate(STATUSES).items()}
    assert by_status == _errors.BY_STATUS
    assert all(issubclass(kind, sparrowrl.SparrowError) for kind in STATUSES.values())


def test_constants_are_the_headers(evaluate):
    expected = {f"SPW_{name.upper()}": value for name, value in abi.ENCODINGS.items()}
    assert enumerators("spw_encoding") == list(expected)
    expected["SPW_NO_VERSION"] = abi.NO_VERSION
    assert evaluate(expected) == expected


def test_functions_take_what_the_header_says(evaluate):
    expected = {}
    for name, arguments in (abi.FALLIBLE | abi.INFALLIBLE).items():
        returned, listed = re.search(rf"SPW_API (\w+) {name}\((.*?)\);", HEADER, re.DOTALL).groups()
        declared = [re.sub(r"\w+$", "", " ".join(each.split())) for each in listed.split(",")]
        assert returned == ("spw_status" if name in abi.FALLIBLE else "void")
        if name in abi.FALLIBLE:
            assert declared.pop() == "spw_error *"
        for position, (c_type, ours) in enumerate(zip(declared, arguments, strict=True)):
            expected[f"sizeof({c_type}) /* {name} {position} */"] = ctypes.sizeof(ours)
    assert evaluate(expected) == expected
