"""Grouped integers as GPTQ; loaders/formats/gptq.py describes the tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qkernels import CODE_BITS, QuantizedWeight, unpack_nibbles

from ..formats.gptq import ONES
from ..formats.integers import words_for
from ..tensor_file import Blanks, blank, write_rows
from .encoding import Encoding, Export, Targets, shared_group_size


class GptqEncoding(Encoding):
    def __init__(self, modules: Sequence[Export]) -> None:
        self._bits = CODE_BITS[modules[0].layout.kind]
        self._group_size = shared_group_size(modules)
        self._act_order = any(module.source.is_reordered for module in modules)
        self._zero_points: set[int] = set()

    def blanks(self, module: Export) -> Blanks:
        layout, groups = module.layout, module.groups.count(module.layout.columns)
        return {
            "qweight": blank(torch.int32, words_for(layout.columns, self._bits), layout.rows),
            "qzeros": blank(torch.int32, groups, words_for(layout.rows, self._bits)),
            "scales": blank(layout.dtype, groups, layout.rows),
            "g_idx": blank(torch.int32, layout.columns),
        }

    def write_band(self, module: Export, band: range, targets: Targets) -> None:
        weight = module.read(band)
        assert isinstance(weight, QuantizedWeight)
        assert weight.zeros is not None
        codes = weight.codes if self._bits == 8 else unpack_nibbles(weight.codes)[:, : weight.columns]
        write_rows(targets["qweight"], self._words(codes).T, first_column=band.start)
        write_rows(targets["scales"], weight.scales.T, first_column=band.start)
        write_rows(targets["qzeros"], self._words(weight.zeros.T), first_column=words_for(band.start, self._bits))
        self._zero_points.update(weight.zeros.unique().tolist())
        if not band.start:
            write_rows(targets["g_idx"], module.source.column_groups())

    def finish(self, targets: Sequence[Targets], unquantized: Sequence[str]) -> dict[str, Any]:
        # Every tool reads version 1, but it cannot hold a zero point of 0.
        version_1 = 0 not in self._zero_points
        for each in targets if version_1 else ():
            write_rows(each["qzeros"], each["qzeros"].read() - ONES[self._bits])
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if version_1 else "gptq_v2",
            "bits": self._bits,
            "group_size": self._group_size or -1,
            "sym": self._zero_points == {1 << (self._bits - 1)},
            "desc_act": self._act_order,
        }

    def _words(self, fields: Tensor) -> Tensor:
        """Pack uint8 along the last axis into int32, lowest bits first."""
        fields = F.pad(fields, (0, -fields.shape[1] % (32 // self._bits)), value=1 << (self._bits - 1))
        packed = fields if self._bits == 8 else fields[:, 0::2] | (fields[:, 1::2] << 4)
        return packed.flatten().clone().view(torch.int32).view(len(fields), -1)
