"""Takes apart the tensors that hold all of a layer's experts, so that each expert is a module of its own."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from .stored import TYPES, StoredTensor

# The suffixes of the stacked tensors, with those of one expert's. FP8 has `_scale_inv`, and MXFP4 the last two.
_SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight_blocks",
    "_scales": "weight_scales",
}
_STACKED = re.compile(rf"(.*\.experts)\.(gate_up_proj|down_proj)({'|'.join(_SUFFIXES)})")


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
        match = _STACKED.fullmatch(name)
        if not (match and len(tensor.shape) > (1 if match[3] == "_bias" else 2) and tensor.expect(TYPES).nbytes):
            yield name, tensor
            continue
        prefix, module, suffix = match[1], match[2], _SUFFIXES[match[3]]
        first = _first_expert(tensor, suffix == "weight" and _are_transposed(tensors, prefix))
        splits = alternating and module == "gate_up_proj" and not first.shape[0] % 2
        for expert in range(tensor.shape[0]):
            own = replace(first, first_byte=first.first_byte + expert * first.nbytes)
            halves = (("gate_proj", AlternateRows.of(own, 0)), ("up_proj", AlternateRows.of(own, 1))) if splits else ()
            for own_module, view in halves or [(module, own)]:
                own_name = f"{prefix}.{expert}.{own_module}.{suffix}"
                # A bias is written under its own name by `convert`. Errors should name the stored tensor of others.
                yield own_name, replace(view, name=own_name) if suffix == "bias" else view


def _first_expert(tensor: StoredTensor, transposed: bool) -> StoredTensor:
    _, rows, *rest = tensor.shape
    shape = (rows, math.prod(rest)) if rest else (rows,)
    return replace(tensor, shape=shape[::-1] if transposed else shape, transposed=transposed)


def _are_transposed(tensors: Mapping[str, StoredTensor], prefix: str) -> bool:
    """True if the matrices are [expert, in, out]. Either may be square, but their two shapes together always tell."""
    gate_up, down = (tensors.get(f"{prefix}.{module}") for module in ("gate_up_proj", "down_proj"))
    return bool(gate_up and down and len(down.shape) == 3 and gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1]))
