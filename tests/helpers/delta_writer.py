"""Writes deltas piece by piece: valid ones that Sparrow would not choose, and bad ones."""

import itertools

import zstandard

from reference_decoder import (
    DTYPES,
    ENCODINGS,
    blob,
    description,
    hash128,
    hash_run,
    in_order,
    varint,
)

PREAMBLE = b"SPWDELTA\1\0\0\0"


def number(value, size):
    return (value % 256**size).to_bytes(size, "little")


def record(kind, body):
    head = number(kind, 1) + number(len(body), 4) + body
    return head + number(hash128(head), 8)


def packed(data):
    frame = zstandard.compress(data)
    return number(len(frame), 4) + frame


def counted(entries):
    return varint(len(entries)) + b"".join(entries)


def file_entry(name, contents, size=None):
    stated = varint(len(contents) if size is None else size)
    return blob(name.encode()) + stated + number(hash128(contents), 16) + b"\1"


def header(tensors, base_digest=None, shards=("model.safetensors",), metadata="", files=None):
    """Tensors take turns among the shards. `files` maps names to contents, or contents and size."""
    files = {name: f if isinstance(f, tuple) else (f,) for name, f in (files or {}).items()}
    names = enumerate(in_order(tensors))
    table = (
        counted([blob(name.encode()) + blob(metadata.encode()) for name in shards])
        + counted([description(n, tensors[n]) + varint(i % len(shards)) for i, n in names])
        + counted([file_entry(name, *f) for name, f in files.items()])
    )
    flags = b"\1" + base_digest if base_digest else b"\0"
    contents = b"".join(packed(f[0]) for f in files.values())
    return record(1, flags + varint(len(table)) + packed(table) + contents)


def to_gaps(numbers):
    return [b - a - 1 for a, b in zip([-1, *numbers], numbers, strict=False)]


def bits(value, count):
    return [value >> bit & 1 for bit in range(count)]


def rice(value, k):
    quotient = value >> k
    if quotient < 8:
        return [0] * quotient + [1] + bits(value, k)
    extra = (quotient - 7).bit_length() - 1
    return [0] * (8 + extra) + [1] + bits(quotient - 7, extra) + bits(value, k)


def coded_list(values, random):
    """Takes either mode and any parameter, however badly they fit."""
    k = random.choice([0, 0, 1, 3, 9, 31])
    if random.random() < 0.5:
        return [0, *rice(k, 2), *(bit for value in values for bit in rice(value, k))]
    indices = [i for i, value in enumerate(values) if value]
    out = [1, *rice(len(indices), 0)]
    if indices:
        zeros = len(values) - len(indices)
        gap_k = ((50 * zeros + 25 * len(indices)) // (104 * len(indices))).bit_length()
        out += rice(k, 0)
        for gap, index in zip(to_gaps(indices), indices, strict=True):
            out += rice(gap, gap_k) + rice(values[index] - 1, k)
    return out


def coded_changes(moves, width, random):
    """`moves` has each unit's new value less its old one."""
    ranks, half = [rank for rank, move in enumerate(moves) if move], 256**width // 2
    moves = [(move + half) % (2 * half) - half for move in moves if move]
    out = coded_list(to_gaps(ranks), random) + [int(move < 0) for move in moves]
    return out + coded_list([abs(move) - 1 for move in moves], random)


def to_bytes(stream):
    starts = range(0, len(stream), 8)
    return bytes(sum(bit << i for i, bit in enumerate(stream[at : at + 8])) for at in starts)


def integer_payload(width, old, new, positions, random):
    moves, out, start = [b - a for a, b in zip(old, new, strict=True)], [], 0
    while positions:
        count = random.randint(1, len(positions))
        is_stated = count < len(positions) or random.random() < 0.2
        out += [1, *rice(count - 1, (len(positions) // 4).bit_length())] if is_stated else [0]
        out += coded_changes(moves[start : positions[count - 1] + 1], width, random)
        start, positions = positions[count - 1] + 1, positions[count:]
    return to_bytes(out)


def conditioned_payload(tensor, old, new, changed, random):
    lowest = min(max(tensor.exponent(random.choice(old)) - 7, 1), 241)
    edges = sorted(random.sample(range(lowest, lowest + 15), random.randrange(8)))
    out = bits(len(edges), 3) + (bits(edges[0], 8) if edges else [])
    for gap in to_gaps(edges)[1:]:
        out += rice(gap, 0)
    classes = [sum(edge <= tensor.exponent(unit) for edge in edges) for unit in old]
    for current in range(len(edges) + 1):
        moves = [b - a for a, b, c in zip(old, new, classes, strict=True) if c == current]
        count = sum(move != 0 for move in moves)
        if current < len(edges):
            out += rice(count, (changed // (len(edges) + 1) // 2).bit_length())
        if count:
            out += coded_changes(moves, tensor.width, random)
    return to_bytes(out)


def dense_payload(width, new):
    rotated = b"".join(number(unit << 1 | unit >> (8 * width - 1), width) for unit in new)
    return b"".join(b"\0" + rotated[plane::width] for plane in range(width))


def block_head(encoding, tensor_number, first, length):
    tag = bytes([ENCODINGS.index(encoding) + 16 + 32])
    return tag + varint(tensor_number) + varint(first) + varint(length)


def block(base, tensors, name, first, length, encoding, random=None):
    """Returns the block, and its part of the segment's check."""
    tensor = tensors[name]
    old, new = base[name].units(first, length), tensor.units(first, length)
    positions = [i for i in range(length) if old[i] != new[i]]
    out = block_head(encoding, in_order(tensors).index(name), first, length)
    if encoding == "conditioned":
        payload = conditioned_payload(tensor, old, new, len(positions), random)
    elif encoding == "integer":
        payload = integer_payload(tensor.width, old, new, positions, random)
    elif encoding == "varint":
        values = b"".join(number(new[i], tensor.width) for i in positions)
        payload = values + b"".join(map(varint, to_gaps(positions)))
    else:
        payload = dense_payload(tensor.width, new)
    if encoding != "same":
        out += varint(len(positions)) + blob(payload)
    return out, hash_run(tensors, name, first * tensor.width, (first + length) * tensor.width)


def segment(*blocks):
    check = sum(part for _, part in blocks)
    return record(2, number(check, 8) + b"".join(data for data, _ in blocks))


def cut_at_random(base, tensors, random):
    """Segments that cover the tensors in pieces of any length, order and encoding."""
    blocks = []
    for name, tensor in tensors.items():
        cuts = sorted({0, tensor.length, *(random.randint(0, tensor.length) for _ in range(6))})
        for first, end in itertools.pairwise(cuts):
            choices = ["varint"] + ["dense"] * (end - first < 300)
            choices += ["conditioned"] * 4 * (DTYPES[tensor.dtype][1] is not None)
            choices += ["integer"] * 4 * (DTYPES[tensor.dtype][1] is None and tensor.width <= 4)
            if base[name].units(first, end - first) == tensor.units(first, end - first):
                choices.append("same")
            encoding = random.choice(choices)
            blocks.append(block(base, tensors, name, first, end - first, encoding, random))
    random.shuffle(blocks)
    return b"".join(segment(*blocks[at : at + 5]) for at in range(0, len(blocks), 5))
