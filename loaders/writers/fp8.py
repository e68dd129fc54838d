"""FP8 as compressed-tensors stores it, with a scale for each row or for each group of a row."""

from collections.abc import Sequence
from typing import Any

import torch

from qkernels import QuantizedWeight

from ..tensor_file import Blanks, blank, write_rows
from .encoding import Encoding, Export, Targets, shared_group_size


class Fp8Encoding(Encoding):
    def __init__(self, modules: Sequence[Export]) -> None:
        self._group_size = shared_group_size(modules)

    def blanks(self, module: Export) -> Blanks:
        layout = module.layout
        return {
            "weight": blank(torch.float8_e4m3fn, layout.rows, layout.columns),
            "weight_scale": blank(layout.dtype, layout.rows, module.groups.count(layout.columns)),
        }

    def write_band(self, module: Export, band: range, targets: Targets) -> None:
        weight = module.read(band)
        assert isinstance(weight, QuantizedWeight)
        write_rows(targets["weight"], weight.codes.view(torch.float8_e4m3fn), band.start)
        write_rows(targets["weight_scale"], weight.scales, band.start)

    def finish(self, targets: Sequence[Targets], unquantized: Sequence[str]) -> dict[str, Any]:
        strategy = {"strategy": "group" if self._group_size else "channel", "group_size": self._group_size}
        weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False} | strategy
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
            "ignore": list(unquantized),
        }
