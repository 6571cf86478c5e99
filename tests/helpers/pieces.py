"""Puts what a Reader gives back together."""

import torch


def read(reader, weights, dtype=None, **options):
    """The table, and a copy of each piece."""
    with reader.open(weights, dtype, **options) as opened:
        return opened.table, [(name, at, values.clone()) for name, at, values in opened.pieces()]


def assemble(table, pieces):
    """Whole tensors by name. Every element must have come exactly once."""
    tensors = {}
    for name, dtype, shape in table:
        runs = [torch.empty(0, dtype=dtype)]
        for _, offset, values in sorted((p for p in pieces if p[0] == name), key=lambda p: p[1]):
            assert (offset, values.dtype) == (sum(map(len, runs)), dtype), name
            runs.append(values)
        tensors[name] = torch.cat(runs).view(shape)
    return tensors


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
