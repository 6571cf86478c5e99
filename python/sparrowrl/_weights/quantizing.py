"""Serves a model's projections in 8 bits, as a compressed-tensors checkpoint with a scale a row.

Each row's result depends on that row alone, through operations that every device rounds alike.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparrowrl._errors import InvalidError
from sparrowrl._weights.models import Entry, Part

SCALE_ENDING = "_scale"

# By name, so that a module and its named tensors give the same version.
_PROJECTION = re.compile(
    r"(?!.*(vision|visual|audio|projector)).*\.\d+\.(.*\.)?"
    r"((q|k|v|o|out|qkv|q_a|q_b|kv_b|gate|up|down|gate_up)_proj|kv_a_proj_with_mqa|w[123]|fc[12]"
    r"|query_key_value|dense(_h_to_4h|_4h_to_h)?)\.weight"
)
_ROW_ELEMENTS_AT_ONCE = 1 << 22
# A scale keeps three bits of mantissa. It then seldom moves, and a move changes most of its row.
_DROPPED_BITS = (1 << 20) - 1
_LEAST_SCALE = 2.0**-100


class _Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    kind: str


_FORMATS = {
    "fp8": _Format(torch.float8_e4m3fn, 448, "float"),
    "int8": _Format(torch.int8, 127, "int"),
}


class Quantizer:
    """With None for the format, it changes nothing."""

    def __init__(self, name: str | None) -> None:
        if name is not None and name not in tuple(_FORMATS):
            raise InvalidError(f'quantize is "fp8", "int8" or None, not {name!r}')
        self._format = None if name is None else _FORMATS[name]

    def takes(self, entry: Entry) -> bool:
        is_matrix = len(entry.shape) == 2 and all(entry.shape) and entry.dtype.is_floating_point
        return bool(self._format and is_matrix and _PROJECTION.fullmatch(entry.name))

    def table(self, table: list[Entry]) -> list[Entry]:
        if not self._format:
            return table
        if not (taken := [each for each in table if self.takes(each)]):
            raise InvalidError(
                "there is nothing to quantize: no matrix is named as a projection, such as "
                "model.layers.0.mlp.up_proj.weight"
            )
        if wrong := [each for each in taken if each.dtype not in (torch.bfloat16, torch.float32)]:
            raise InvalidError(f"{wrong[0].name} is {wrong[0].dtype}: quantize from bf16 or fp32")
        return [
            new for each in table for new in (self._entries(each) if self.takes(each) else [each])
        ]

    def whole_rows(self, part: Part) -> Iterator[Part]:
        """Cuts a part that it takes into small ones."""
        entry, offset, values = part
        width = entry.shape[1]
        if offset % width or values.numel() % width:
            raise InvalidError(f"{entry.name} is sharded within a row, which has one scale")
        rows, step = values.reshape(-1, width), max(_ROW_ELEMENTS_AT_ONCE // width, 1)
        for first in range(0, len(rows), step):
            yield Part(entry, offset + first * width, rows[first : first + step])

    def parts(self, part: Part) -> Iterable[Part]:
        return self._quantized(part) if self.takes(part.entry) else [part]

    def files(self, files: Mapping[str, bytes], table: Sequence[Entry]) -> Mapping[str, bytes]:
        """Tells an engine of the format, in the config. `table` is the one that is published."""
        if not self._format or "config.json" not in files:
            return files
        try:
            config = json.loads(files["config.json"])
            config["quantization_config"] = _config(self._format, table)
        except (ValueError, TypeError) as error:
            raise InvalidError(f"config.json is not a JSON object: {error}") from None
        return {**files, "config.json": (json.dumps(config, indent=2) + "\n").encode()}

    def _entries(self, entry: Entry) -> tuple[Entry, Entry]:
        assert self._format
        scales = Entry(entry.name + SCALE_ENDING, torch.bfloat16, (entry.shape[0], 1))
        return entry._replace(dtype=self._format.dtype), scales

    def _quantized(self, part: Part) -> Iterator[Part]:
        assert self._format
        for entry, offset, rows in self.whole_rows(part):
            codes, scales = _quantize(rows, self._format)
            of_codes, of_scales = self._entries(entry)
            yield Part(of_codes, offset, codes)
            yield Part(of_scales, offset // entry.shape[1], scales)


def _quantize(rows: Tensor, to: _Format) -> tuple[Tensor, Tensor]:
    # From bf16, so that fp32 masters and their bf16 copy give the same version.
    values = rows.bfloat16().float()
    largest = values.abs().amax(1, keepdim=True)
    # CUDA divides by a plain number as it multiplies by its inverse, which rounds differently.
    exact = (largest / torch.full_like(largest, to.largest)).clamp_min(_LEAST_SCALE)
    scales = ((exact.view(torch.int32) + _DROPPED_BITS) & ~_DROPPED_BITS).view(torch.float32)
    # A row that is not finite stays so, through its scale.
    is_finite = largest.isfinite()
    values = values.div_(scales).masked_fill_(~is_finite, 0)
    codes = (values if to.dtype.is_floating_point else values.round_()).to(to.dtype)
    return codes, scales.bfloat16().masked_fill_(~is_finite, torch.nan)


def _config(to: _Format, table: Sequence[Entry]) -> dict[str, object]:
    names = {each.name for each in table}
    kept = {
        each.name.removesuffix(".weight")
        for each in table
        if len(each.shape) == 2
        and each.name.endswith(".weight")
        and each.name + SCALE_ENDING not in names
    }
    bits = {"num_bits": 8, "type": to.kind, "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": bits | {"strategy": "channel", "dynamic": False},
        "input_activations": bits | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{to.kind}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        # A tied head is not among the tensors.
        "ignore": sorted(kept | {"lm_head"}),
    }
