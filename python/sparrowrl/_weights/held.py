"""Weights as they are now, for another thread to read while forward and backward passes run."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from sparrowrl._errors import InvalidError
from sparrowrl._weights.checksums import Watched
from sparrowrl._weights.models import ModelParts, Part, named_parts
from sparrowrl._weights.quantizing import Quantizer
from sparrowrl._weights.reader import check_dtype, checked
from sparrowrl._weights.staging import CudaCopier, Piece, split, stage


class HeldWeights:
    """Keeps views of the weights and their checksums, and no copy.

    The constructor runs every collective, and is the last to look at the module. So the passes may
    swap its parameters, as FSDP2's do.
    """

    def __init__(
        self,
        weights: object,
        dtype: torch.dtype | None,
        leader: int | None,
        quantize: str | None = None,
    ) -> None:
        check_dtype(dtype)
        self._copier, self._quantizer = CudaCopier(), Quantizer(quantize)
        self._gpus: set[torch.device] = set()
        self._watched: list[Watched] = []
        self._buffers: list[Part] = []
        self._parts: list[tuple[Part, Watched]] = []
        self._merges: list[Callable[[], Iterator[Part]]] = []
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        if isinstance(weights, nn.Module):
            model = ModelParts(weights, dtype or torch.bfloat16, leader)
            self.table = self._quantizer.table(checked(model.table))
            self._hold_model(model)
        elif isinstance(pairs, Collection) and not isinstance(pairs, str):
            named = [named_parts(pair, dtype, leader) for pair in pairs]
            self.table = self._quantizer.table(checked([entry for entry, _ in named]))
            for _, parts in named:
                self._hold(iter(parts))
        else:
            raise InvalidError(
                "only a module, or a mapping or list of named tensors, can be published behind "
                f"training, not {type(weights).__name__}"
            )
        # The other thread's stream can then start without waiting for any other.
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    def buffers(self) -> Iterator[Piece]:
        """Forward passes may update a module's buffers, so read these before the next."""
        return stage(self._buffers, self._copier, self._quantizer)

    def pieces(self) -> Iterator[Piece]:
        """All the rest, for a thread of its own. It ends with InvalidError if any has changed."""
        for gpu in self._gpus:
            # Both settings are the thread's own.
            torch.cuda.set_device(gpu)
            torch.cuda.set_stream(_reading_stream(gpu))
        yield from stage(self._copies(), self._copier, self._quantizer)
        for each in self._watched:
            each.check()
        for each in self._watched:
            each.require_unchanged()

    def _hold_model(self, model: ModelParts) -> None:
        for tensor in model.sent():
            if model.merger.hold(tensor, lambda name, values: self._watch(name, values).copy):
                self._merges.append(functools.partial(model.parts_of, tensor))
            elif isinstance(tensor, nn.Parameter):
                self._hold(model.parts_of(tensor))
            else:
                self._buffers += model.parts_of(tensor)

    def _hold(self, parts: Iterator[Part]) -> None:
        for part in parts:
            entry, start, values = part
            pieces = (Part(entry, offset, view) for offset, view in split(values, start))
            for piece in (
                self._quantizer.whole_rows(part) if self._quantizer.takes(entry) else pieces
            ):
                self._parts.append((piece, self._watch(entry.name, piece.values)))

    def _watch(self, name: str, values: Tensor) -> Watched:
        if self._copier.synchronize_if_remote(values):
            self._gpus.add(values.device)
        self._watched.append(Watched(name, values))
        return self._watched[-1]

    def _copies(self) -> Iterator[Part]:
        # One piece's room serves all. On a GPU, the stream has read it before it is written again.
        rooms: dict[torch.device, Tensor] = {}
        for part, watched in self._parts:
            device, size = part.values.device, part.values.nbytes
            if device not in rooms or len(rooms[device]) < size:
                rooms[device] = torch.empty(size, dtype=torch.uint8, device=device)
            yield part._replace(values=watched.copy(rooms[device]))
        for merge in self._merges:
            yield from merge()


@functools.cache
def _reading_stream(gpu: torch.device) -> torch.cuda.Stream:
    """Always the same, since PyTorch caches memory by stream. Its small kernels go first."""
    return torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
