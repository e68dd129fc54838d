"""NF4 or FP4 as bitsandbytes stores them; loaders/formats/bnb.py describes the tensors."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qkernels import NF4_BLOCK, QuantizedWeight, pack_nibbles, unpack_nibbles

from ..formats.bnb import LEVELS
from ..tensor_file import Blanks, blank, write_rows
from .encoding import Encoding, Export, Targets, cannot_export


class BitsandbytesEncoding(Encoding):
    def __init__(self, kind: str, dtype: torch.dtype) -> None:
        self._kind, self._state_name = kind, f"weight.quant_state.bitsandbytes__{kind}"
        self._dtype_name = str(dtype).removeprefix("torch.")

    def blanks(self, module: Export) -> Blanks:
        size = module.layout.rows * module.layout.columns
        return {
            "weight": blank(torch.uint8, math.ceil(size / 2), 1),
            "weight.absmax": blank(torch.float32, math.ceil(size / NF4_BLOCK)),
            "weight.quant_map": blank(torch.float32, len(LEVELS[self._kind])),
            self._state_name: blank(torch.uint8, len(self._state(module))),
        }

    def write_band(self, module: Export, band: range, targets: Targets) -> None:
        weight = module.read(band)
        assert isinstance(weight, QuantizedWeight)
        codes, first = weight.codes, band.start * weight.columns
        if weight.columns % 2:
            codes = pack_nibbles(unpack_nibbles(codes)[:, : weight.columns].reshape(1, -1))
        write_rows(targets["weight"], codes.reshape(-1, 1), first // 2)

        # Blocks run on from row to row. Our groups are whole blocks, or pieces of blocks with their scales repeated.
        piece = math.gcd(module.groups.size, NF4_BLOCK)
        scales = weight.scales.flatten().repeat_interleave(module.groups.size // piece)
        largest = scales[:: NF4_BLOCK // piece]
        if not torch.equal(largest.repeat_interleave(NF4_BLOCK // piece)[: len(scales)], scales):
            cannot_export(f"the scales of {module.name} do not fall on blocks of {NF4_BLOCK}")
        write_rows(targets["weight.absmax"], largest, first // NF4_BLOCK)
        if not band.start:
            write_rows(targets["weight.quant_map"], torch.tensor(LEVELS[self._kind]))
            write_rows(targets[self._state_name], self._state(module))

    def finish(self, targets: Sequence[Targets], unquantized: Sequence[str]) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self._kind,
            "bnb_4bit_compute_dtype": self._dtype_name,
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
            "llm_int8_skip_modules": list(unquantized),
        }

    def _state(self, module: Export) -> Tensor:
        shape = [module.layout.rows, module.layout.columns]
        state = {"quant_type": self._kind, "blocksize": NF4_BLOCK, "dtype": self._dtype_name, "shape": shape}
        return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
