"""Iterators that can be read only once, and the ring of buffers that a GPU's tensors go through."""

import weakref

import pytest
import torch

import sparrowrl
from pieces import assemble, assert_same, read
from sparrowrl._weights import Reader, staging
from sparrowrl._weights.models import named_parts

EXPECTED = {f"w{index}": torch.full((5, 7), index).bfloat16() for index in range(8)}


class Gathers:
    """Makes each tensor as it is asked for, as a collective does, and counts those still alive."""

    def __init__(self, names=tuple(EXPECTED)):
        self.waiting, self.made, self.most_alive = list(names), [], 0

    def __iter__(self):
        while self.waiting:
            name = self.waiting.pop(0)
            tensor = EXPECTED.get(name, torch.zeros(1)).float()
            self.made.append(weakref.ref(tensor.untyped_storage()))
            self.most_alive = max(self.most_alive, sum(each() is not None for each in self.made))
            yield name, tensor


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(staging, "PIECE_ELEMENTS", 16)


def test_an_iterator_is_not_held_and_only_the_first_waits_on_disk(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    reader = Reader(scratch)
    for first in True, False:
        gathers = Gathers()
        assert_same(assemble(*read(reader, iter(gathers), torch.bfloat16)), EXPECTED)
        assert gathers.most_alive <= 2
        if first:
            scratch.rmdir()
    gathers = Gathers()
    with pytest.raises(sparrowrl.FileError, match=str(scratch)):
        read(reader, gathers, may_differ=True)
    assert not gathers.waiting


def test_an_iterator_may_reuse_its_buffer():
    buffer, reader = torch.empty(5, 7, dtype=torch.bfloat16), Reader()
    for _ in range(2):
        pairs = ((name, buffer.copy_(tensor)) for name, tensor in EXPECTED.items())
        assert_same(assemble(*read(reader, pairs)), EXPECTED)


@pytest.mark.parametrize(
    ("names", "message"), [(["extra", *EXPECTED], "extra is new"), ([*EXPECTED][2:], "lack w0, w1")]
)
def test_an_iterator_with_other_tensors_is_drained_and_can_be_repeated(names, message):
    reader, gathers = Reader(), Gathers(names)
    read(reader, Gathers())
    with pytest.raises(sparrowrl.InvalidError, match=message):
        read(reader, gathers)
    assert not gathers.waiting
    assert [*assemble(*read(reader, Gathers(names)))] == names


def test_an_iterator_is_drained_when_publishing_fails():
    reader, gathers = Reader(), Gathers()
    read(reader, Gathers())
    with pytest.raises(sparrowrl.UnreachableError), reader.open(gathers):
        raise sparrowrl.UnreachableError("the hub is gone")
    assert not gathers.waiting


class StandInCopier:
    """Takes fp32 and int64 tensors for a GPU's, and copies as early or as late as a GPU may."""

    def __init__(self, late):
        self.late, self.allocated, self.under_way = late, 0, 0

    def synchronize_if_remote(self, tensor):
        return tensor.dtype in (torch.float32, torch.int64)

    def allocate(self, size):
        self.allocated += 1
        return torch.empty(size, dtype=torch.uint8)

    def start(self, target, source):
        def wait():
            self.under_way -= 1
            if self.late:
                target.copy_(source.flatten())

        self.under_way += 1
        target.copy_(torch.tensor(-1) if self.late else source.flatten())
        return wait


@pytest.mark.parametrize("late", [False, True])
def test_copies_overlap_encoding_in_a_few_buffers(late):
    counting = torch.arange(240.0)
    tensors = {
        "plain": counting,
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 3),
        "on the CPU": counting.double(),
        "transposed": counting.view(5, 48).T,
        "long rows": counting.view(40, 6).T,
        "wider": counting.long(),
    }
    named = [named_parts(pair, torch.bfloat16, None) for pair in tensors.items()]
    copier, pieces, overlapping = StandInCopier(late), [], []
    for name, offset, values in staging.stage([part for _, [part] in named], copier):
        pieces.append((name, offset, values.clone()))
        if name != "on the CPU":
            overlapping.append(copier.under_way)
    expected = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    assert_same(assemble([e for e, _ in named], pieces), expected | {"wider": tensors["wider"]})
    assert set(overlapping[:-2]) == {staging.BUFFERS - 1}
    # Each grows once, for the wider dtype.
    assert copier.allocated == 2 * staging.BUFFERS


def test_a_shard_is_cut_on_the_grid_of_the_whole_tensor():
    _, [part] = named_parts(("w", torch.zeros(40)), None, None)
    pieces = staging.stage([part._replace(offset=21)], staging.CudaCopier())
    assert [(offset, len(values)) for _, offset, values in pieces] == [(21, 11), (32, 16), (48, 13)]
