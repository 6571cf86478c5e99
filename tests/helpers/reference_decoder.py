"""A slow, plain decoder that follows docs/internals/format.md, and shares no code with Sparrow.

It checks what decoding depends on, but not the limits or the rules for file names.
"""

import math
from dataclasses import dataclass

import xxhash
import zstandard

CHUNK = 32768

# Bits in an element, and the exponent's lowest and highest bit.
DTYPES = {
    "BF16": (16, (7, 14)),
    "F16": (16, (10, 14)),
    "F32": (32, (23, 30)),
    "F8_E4M3": (8, (3, 6)),
    "F8_E4M3FNUZ": (8, (3, 6)),
    "F8_E5M2": (8, (2, 6)),
    "F8_E5M2FNUZ": (8, (2, 6)),
    "F8_E8M0": (8, (0, 7)),
    "F4": (4, None),
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], (6, None)),
    **dict.fromkeys(["BOOL", "U8", "I8"], (8, None)),
    **dict.fromkeys(["U16", "I16"], (16, None)),
    **dict.fromkeys(["U32", "I32"], (32, None)),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], (64, None)),
}
ENCODINGS = ["same", "conditioned", "varint", "dense", "integer"]


@dataclass
class Tensor:
    dtype: str
    shape: tuple
    data: bytes

    @property
    def width(self):
        return max(DTYPES[self.dtype][0] // 8, 1)

    @property
    def length(self):
        return math.prod(self.shape) * DTYPES[self.dtype][0] // 8 // self.width

    def units(self, first, length):
        starts = range(first * self.width, (first + length) * self.width, self.width)
        return [int.from_bytes(self.data[at : at + self.width], "little") for at in starts]

    def exponent(self, unit):
        lowest, highest = DTYPES[self.dtype][1]
        return unit % 2 ** (highest + 1) >> lowest


def hash128(data, seed=0):
    return xxhash.xxh3_128_intdigest(bytes(data), seed)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


def blob(data):
    return varint(len(data)) + data


def description(name, tensor):
    dimensions = b"".join(map(varint, [len(tensor.shape), *tensor.shape]))
    return blob(name.encode()) + blob(tensor.dtype.encode()) + dimensions


def in_order(tensors):
    return sorted(tensors, key=str.encode)


def hash_run(tensors, name, start, end):
    """The sum over the pieces of chunks between two byte offsets of a tensor."""
    names = in_order(tensors)
    first_chunk = sum(-(-len(tensors[n].data) // CHUNK) for n in names[: names.index(name)])
    total = 0
    while start < end:
        stop = min(end, (start // CHUNK + 1) * CHUNK)
        total += hash128(tensors[name].data[start:stop], first_chunk + start // CHUNK)
        start = stop
    return total


def digest(tensors):
    total = sum(hash_run(tensors, name, 0, len(t.data)) for name, t in tensors.items()) % 2**128
    descriptions = b"".join(description(name, tensors[name]) for name in in_order(tensors))
    return hash128(descriptions + total.to_bytes(16, "little")).to_bytes(16, "little")


def unzstd(data, size):
    raw = zstandard.ZstdDecompressor().decompressobj().decompress(data)
    assert len(raw) == size
    return raw


def from_gaps(gaps):
    numbers = []
    for gap in gaps:
        numbers.append(numbers[-1] + gap + 1 if numbers else gap)
    return numbers


class Bytes:
    def __init__(self, data):
        self.data, self.at = data, 0

    def done(self):
        return self.at == len(self.data)

    def take(self, size):
        self.at += size
        assert self.at <= len(self.data)
        return self.data[self.at - size : self.at]

    def number(self, size):
        return int.from_bytes(self.take(size), "little")

    def varint(self):
        byte = self.number(1)
        return byte if byte < 128 else byte - 128 + 128 * self.varint()

    def blob(self):
        return self.take(self.varint())

    def text(self):
        return self.blob().decode()

    def packed(self, size):
        return unzstd(self.take(self.number(4)), size)


class Bits:
    def __init__(self, data, seen):
        self.stream = [byte >> bit & 1 for byte in data for bit in range(8)]
        self.at, self.seen = 0, seen

    def bits(self, count):
        self.at += count
        assert self.at <= len(self.stream)
        return sum(bit << i for i, bit in enumerate(self.stream[self.at - count : self.at]))

    def rice(self, k):
        zeros = 0
        while self.bits(1) == 0:
            zeros += 1
        quotient = zeros
        if zeros >= 8:
            self.seen.add("escape")
            quotient = 2 ** (zeros - 8) + self.bits(zeros - 8) + 7
        return quotient * 2**k + self.bits(k)

    def list(self, count):
        if self.bits(1) == 1:
            return self.sparse(count)
        k = self.rice(2)
        self.seen.add("steady list" if k == 32 else "plain list")
        if k == 32:
            usual = self.rice(2)
            return [value ^ usual for value in self.sparse(count)]
        return [self.rice(k) for _ in range(count)]

    def changes(self, count):
        ranks = from_gaps(self.list(count))
        signs = [self.bits(1) for _ in range(count)]
        sizes = zip(signs, self.list(count), strict=True)
        moves = [-(size + 1) if sign else size + 1 for sign, size in sizes]
        return [*zip(ranks, moves, strict=True)]

    def sparse(self, count):
        values = [0] * count
        nonzero = self.rice(0)
        self.seen.add("sparse list" if nonzero else "list of zeros")
        if nonzero > 0:
            k = self.rice(0)
            gap_k = ((50 * (count - nonzero) + 25 * nonzero) // (104 * nonzero)).bit_length()
            index = -1
            for _ in range(nonzero):
                index += self.rice(gap_k) + 1
                values[index] = self.rice(k) + 1
        return values


class Decoder:
    """Applies one delta, and leaves the result in `tensors`, `files`, `shards` and `shard_of`.

    `seen` names the parts of the format that the delta used.
    """

    def __init__(self, delta, base_tensors, base_files):
        self.base, self.seen = base_tensors, set()
        (first, header), *segments, (last, trailer) = self.read_records(Bytes(delta))
        assert (first, last) == (1, 3)
        self.read_header(Bytes(header), base_files)
        self.covered = {name: [] for name in self.tensors}
        for kind, body in segments:
            assert kind == 2
            self.read_segment(Bytes(body))
        for name, tensor in self.tensors.items():
            assert sorted(self.covered[name]) == list(range(tensor.length))
        assert digest(self.tensors) == trailer

    def read_records(self, file):
        assert file.take(8) == b"SPWDELTA" and file.number(4) == 1
        while not file.done():
            start = file.at
            kind, body = file.number(1), file.take(file.number(4))
            assert hash128(file.data[start : file.at]) % 2**64 == file.number(8)
            yield kind, body

    def read_header(self, header, base_files):
        flags = header.number(1)
        self.seen.add("has a base" if flags & 1 else "anchor")
        self.seen.add("lone file" if flags & 2 else "folder")
        if flags & 1:
            assert header.take(16) == digest(self.base)
        else:
            self.base = {}
        table = Bytes(header.packed(header.varint()))
        self.shards = {table.text(): table.text() for _ in range(table.varint())}
        self.tensors, self.shard_of, self.files = {}, {}, {}
        for _ in range(table.varint()):
            name, dtype = table.text(), table.text()
            tensor = Tensor(dtype, tuple(table.varint() for _ in range(table.varint())), b"")
            tensor.data = bytearray(tensor.length * tensor.width)
            self.tensors[name], self.shard_of[name] = tensor, list(self.shards)[table.varint()]
        assert list(self.tensors) == in_order(self.tensors)
        for _ in range(table.varint()):
            name, size, expected = table.text(), table.varint(), table.number(16)
            included = table.number(1)
            self.seen.add("included file" if included else "file from the base")
            self.files[name] = header.packed(size) if included else base_files[name]
            assert hash128(self.files[name]) == expected
        assert table.done() and header.done()

    def read_segment(self, segment):
        expected, check = segment.number(8), 0
        number = first = 0
        while not segment.done():
            tag = segment.number(1)
            if tag & 16:
                self.seen.add("stated place")
                number, first = segment.varint(), segment.varint()
            name, tensor = list(self.tensors.items())[number]
            length = min(2**19, 2**20 // tensor.width, tensor.length - first)
            if tag & 32:
                self.seen.add("stated length")
                length = segment.varint()
            units = self.read_block(segment, ENCODINGS[tag & ~48], name, first, length)
            start, end = first * tensor.width, (first + length) * tensor.width
            tensor.data[start:end] = b"".join(u.to_bytes(tensor.width, "little") for u in units)
            check += hash_run(self.tensors, name, start, end)
            self.covered[name] += range(first, first + length)
            first += length
            if first == tensor.length:
                number, first = number + 1, 0
        assert check % 2**64 == expected

    def read_block(self, segment, encoding, name, first, length):
        tensor = self.tensors[name]
        self.seen |= {encoding, (encoding, tensor.dtype)}
        changed, payload = (0, b"") if encoding == "same" else (segment.varint(), segment.blob())
        if encoding == "dense":
            return self.read_dense(Bytes(payload), tensor.width, length)
        old = self.base[name]
        assert (old.dtype, old.shape) == (tensor.dtype, tensor.shape)
        units = old.units(first, length)
        if encoding == "varint":
            self.read_varint(Bytes(payload), tensor.width, changed, units)
        if encoding == "conditioned":
            self.read_conditioned(Bits(payload, self.seen), tensor, changed, units)
        if encoding == "integer":
            self.read_integer(Bits(payload, self.seen), tensor, changed, units)
        return units

    def read_varint(self, payload, width, changed, units):
        values = [payload.number(width) for _ in range(changed)]
        positions = from_gaps([payload.varint() for _ in range(changed)])
        for position, value in zip(positions, values, strict=True):
            units[position] = value
        assert payload.done()

    def read_dense(self, payload, width, length):
        planes = []
        for _ in range(width):
            frame = payload.blob()
            self.seen.add("zstd plane" if frame else "raw plane")
            planes.append(unzstd(frame, length) if frame else payload.take(length))
        assert payload.done()
        rotated = [int.from_bytes(bytes(unit), "little") for unit in zip(*planes, strict=True)]
        return [unit >> 1 | (unit & 1) << (8 * width - 1) for unit in rotated]

    def read_conditioned(self, payload, tensor, changed, units):
        classes = payload.bits(3) + 1
        self.seen.add(f"{classes} classes")
        edges = []
        for _ in range(classes - 1):
            edges.append(edges[-1] + payload.rice(0) + 1 if edges else payload.bits(8))
        members = [[] for _ in range(classes)]
        for position, unit in enumerate(units):
            members[sum(edge <= tensor.exponent(unit) for edge in edges)].append(position)
        left = changed
        for positions in members:
            last = positions is members[-1]
            count = left if last else payload.rice((changed // classes // 2).bit_length())
            left -= count
            if count == 0:
                self.seen.add("class with no change")
                continue
            for rank, move in payload.changes(count):
                units[positions[rank]] = (units[positions[rank]] + move) % 2 ** (8 * tensor.width)
        assert len(payload.stream) - payload.at < 8

    def read_integer(self, payload, tensor, changed, units):
        assert DTYPES[tensor.dtype][1] is None and tensor.width <= 4
        left, start = changed, 0
        while left > 0:
            count = payload.rice((left // 4).bit_length()) + 1 if payload.bits(1) else left
            self.seen.add("last run" if count == left else "earlier run")
            changes = payload.changes(count)
            for rank, move in changes:
                units[start + rank] = (units[start + rank] + move) % 2 ** (8 * tensor.width)
            left, start = left - count, start + changes[-1][0] + 1
        assert left == 0 and len(payload.stream) - payload.at < 8
