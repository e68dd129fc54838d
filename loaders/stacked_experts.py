"""Takes apart the tensors that hold all of a layer's experts, so that each expert is a module of its own."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from .stored import TYPES, StoredTensor

# The suffixes of the stacked tensors, with those of one expert's. These have a row for each row of the matrix, so they
# can be divided where the rows of gate and up alternate. The last two are MXFP4's.
_BY_ROW = {"": "weight", "_bias": "bias", "_blocks": "weight_blocks", "_scales": "weight_scales"}
# FP8 has the first of these, and compressed-tensors the others.
_SUFFIXES = _BY_ROW | {suffix: f"weight{suffix}" for suffix in ("_scale_inv", "_packed", "_scale", "_zero_point")}
# Activations stay in the compute type, and the config gives the shapes.
_UNUSED = ("_activation_scale", "_input_scale", "_shape")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(.*)")
# Of a stacked tensor's axes, how many are needed at least.
_LEAST_AXES = {"_bias": 2, "_scale_inv": 1, "_scale": 1}


@dataclass(frozen=True, slots=True, kw_only=True)
class AlternateRows(StoredTensor):
    """Every second row of a tensor."""

    source: StoredTensor
    first_row: int

    @classmethod
    def of(cls, source: StoredTensor, first_row: int) -> Self:
        shape = (source.shape[0] // 2, *source.shape[1:])
        return cls(source.name, source.path, source.type_name, shape, 0, source=source, first_row=first_row)

    def read_rows(self, rows: range) -> Tensor:
        return self.source.read_rows(range(2 * rows.start, 2 * rows.stop))[self.first_row :: 2].contiguous()

    def read_columns(self, columns: range) -> Tensor:
        return self.source.read_columns(columns)[self.first_row :: 2].contiguous()


def unstacked(tensors: Mapping[str, StoredTensor], alternating: bool) -> Iterator[tuple[str, StoredTensor]]:
    """Yield all tensors by name. If `alternating`, the rows of the stacked gate and up matrices take turns."""
    for name, tensor in tensors.items():
        if not (match := _STACKED.fullmatch(name)):
            yield name, tensor
        elif match[3] in (_BY_ROW if alternating else _SUFFIXES):
            yield from _each_expert(tensors, match[1], match[2], match[3], alternating)
        elif match[3] not in _UNUSED:
            raise tensor.error(
                "holds experts in a layout that qinfer does not read",
                "Use the model's original checkpoint, with --quant if it is in 16 bits.",
            )


def _each_expert(
    tensors: Mapping[str, StoredTensor], prefix: str, module: str, suffix: str, alternating: bool
) -> Iterator[tuple[str, StoredTensor]]:
    tensor = tensors[name := f"{prefix}.{module}{suffix}"]
    if len(tensor.shape) < _LEAST_AXES.get(suffix, 3) or not tensor.expect(TYPES).nbytes:
        yield name, tensor
        return
    # The scales of a transposed matrix are transposed with it.
    first = _first_expert(tensor, len(tensor.shape) == 3 and _are_transposed(tensors, prefix))
    splits = alternating and module == "gate_up_proj" and not first.shape[0] % 2
    for expert in range(tensor.shape[0]):
        own = replace(first, first_byte=first.first_byte + expert * first.nbytes)
        halves = (("gate_proj", AlternateRows.of(own, 0)), ("up_proj", AlternateRows.of(own, 1))) if splits else ()
        for own_module, view in halves or [(module, own)]:
            own_name = f"{prefix}.{expert}.{own_module}.{_SUFFIXES[suffix]}"
            # A bias is written under its own name by `convert`. Errors should name the stored tensor of others.
            yield own_name, replace(view, name=own_name) if suffix == "_bias" else view


def _first_expert(tensor: StoredTensor, transposed: bool) -> StoredTensor:
    shape = (tensor.shape[1], math.prod(tensor.shape[2:])) if len(tensor.shape) > 2 else tensor.shape[1:]
    return replace(tensor, shape=shape[::-1] if transposed else shape, transposed=transposed)


def _are_transposed(tensors: Mapping[str, StoredTensor], prefix: str) -> bool:
    """True if the matrices are [expert, in, out]. Either may be square, but their two shapes together always tell."""
    gate_up, down = (tensors.get(f"{prefix}.{module}") for module in ("gate_up_proj", "down_proj"))
    return bool(gate_up and down and len(down.shape) == 3 and gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1]))
