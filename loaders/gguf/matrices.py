"""The Format of a quantized GGUF file."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from qkernels import WHOLE_ROW, QuantizedWeight, Weight

from ..checkpoint import Checkpoint
from ..formats import Format, Module, StoredMatrix
from ..stored import FLOATS
from .blocks import BLOCK_TYPES, layout_of, weight_from_blocks
from .choice import spelled_size
from .config import GgufIndex
from .lattices import HELD_AS, requantize
from .tensors import FileTensor, MatrixView

_NAN_EXPONENT = 255
# Reordered runs of columns must be whole subgroups, of any kind.
_RUN_UNIT = 32


@dataclass(frozen=True)
class BlockMatrix(StoredMatrix):
    view: MatrixView

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        return self.read_window(rows, range(self.layout.columns), device)

    def read_window(self, rows: range, columns: range, device: torch.device) -> Weight:
        view, width = self.view, self.layout.columns
        block = BLOCK_TYPES[_held_type(view.source)].columns
        # Only the blocks that hold these columns are unpacked.
        wanted = range(width) if view.column_runs else columns
        first, stop = wanted.start // block, math.ceil(min(wanted.stop, width) / block)
        block_bytes = view.source.row_bytes * block // width
        weight = _weight(view.source, view.read_bytes(rows)[:, first * block_bytes : stop * block_bytes], device)
        if view.column_runs:
            order = view.column_order()
            weight = weight.reorder_runs(order, width // len(order))
        if view.factor:
            weight = replace(weight, scales=weight.scales * view.factor.read().to(device))
        return weight.slice_columns(range(columns.start - first * block, columns.stop - first * block))


@dataclass(frozen=True)
class Gguf(Format):
    @property
    def names(self) -> tuple[str, ...]:
        return ("gguf",)

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        view = checkpoint[f"{module.name}.weight"]
        if view.type_name in FLOATS:
            return None
        assert isinstance(view, MatrixView)
        run = module.columns // math.prod(view.column_runs.shape) if view.column_runs else WHOLE_ROW
        if view.column_runs and run % _RUN_UNIT:
            raise view.source.error(f"has heads of {run} columns, which divide its blocks", "Use a 16-bit file.")
        return BlockMatrix(module, layout_of(_held_type(view.source), module.rows, module.columns, run), view)


def warn_of_requantizing(index: GgufIndex | None) -> None:
    """Say what it costs to hold a file's lattice types in other kinds, if it has any."""
    if not (index and (lattices := [each for each in index.tensors.values() if each.ggml_type in HELD_AS])):
        return
    types, stored = sorted({each.type_name for each in lattices}), sum(each.nbytes for each in lattices)
    held = sum(layout_of(_held_type(each), each.rows, each.shape[-1]).nbytes for each in lattices)
    logging.getLogger("qinfer").warning(
        f"{len(lattices)} tensor(s) in {', '.join(types)} are quantized again as they load. That is slow, adds a few "
        f"percent to their error, and takes {spelled_size(held)} in place of {spelled_size(stored)}. "
        "`qinfer convert` does it once. The K types and IQ4 run as they are."
    )


def _held_type(tensor: FileTensor) -> int:
    return HELD_AS.get(tensor.ggml_type, tensor.ggml_type)


def _weight(tensor: FileTensor, data: torch.Tensor, device: torch.device) -> QuantizedWeight:
    if tensor.ggml_type in HELD_AS:
        weight = requantize(tensor.ggml_type, tensor.decode(data).to(device))
    else:
        weight = weight_from_blocks(tensor.ggml_type, data.to(device))
    if weight.kind == "mxfp4" and (weight.scales == _NAN_EXPONENT).any():
        raise tensor.error("holds NaN or infinity")
    for factors in filter(torch.is_floating_point, weight.tensors):
        tensor.checked(factors)
    return weight
