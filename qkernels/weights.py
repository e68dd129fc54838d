"""Weights in memory, in a row-major form that is the same for every backend. codecs/ defines each kind.

Rows and columns are always the logical ones of W[out, in], never units of packed storage.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
from torch import Tensor

from .arena import Memory, empty_in
from .codecs import CODECS, QuantizedKind, WeightKind
from .codecs.codec import Codec, Tensors
from .codecs.tensor_specs import PerGroup
from .groups import ColumnGroups, Groups, RaggedGroups
from .packing import column_window

# A selection of rows: a slice, or a tensor of indices.
Rows = slice | Tensor

# Kernels read quantized weights this many columns at a time.
COLUMN_TILE = 64


@dataclass(frozen=True, slots=True)
class DenseWeight:
    """An unquantized weight."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values]

    @property
    def named_tensors(self) -> Tensors:
        return {"weight": self.values}

    def decode(self) -> Tensor:
        return CODECS["dense"].decode(self.named_tensors, ColumnGroups(self.shape[1], Groups()))

    def slice_rows(self, rows: Rows) -> Self:
        return replace(self, values=self.values[rows])

    def slice_columns(self, columns: range) -> Self:
        return replace(self, values=column_window(self.values, columns.start, len(columns)))

    def write_rows(self, rows: Rows, band: "Weight") -> None:
        assert isinstance(band, DenseWeight)
        self.values[rows] = band.values.to(self.values)


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """The tensors of a quantized weight. The codec of its kind says which it has and what they mean.

    codes:         [rows, ceil(columns * bits / 8)] uint8
    scales:        [rows, groups], of any float type unless the kind says otherwise
    zeros:         [rows, groups] uint8, for kinds with zero points
    column_groups: [columns] int32, for ragged groups only
    extras:        any other tensors of the kind, by name
    """

    kind: QuantizedKind
    columns: int
    groups: Groups | RaggedGroups
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    column_groups: Tensor | None = None
    extras: Tensors = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        kind: QuantizedKind,
        columns: int,
        groups: Groups | RaggedGroups,
        tensors: Tensors,
        column_groups: Tensor | None = None,
    ) -> Self:
        """Build a weight from its codec's tensors, by name."""
        extras = dict(tensors)
        codes, scales, zeros = extras.pop("codes"), extras.pop("scales"), extras.pop("zeros", None)
        return cls(kind, columns, groups, codes, scales, zeros, column_groups, extras)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.named_tensors.values(), *([] if self.column_groups is None else [self.column_groups])]

    @property
    def named_tensors(self) -> Tensors:
        """The codec's tensors, which do not include `column_groups`."""
        zeros = {} if self.zeros is None else {"zeros": self.zeros}
        return {"codes": self.codes, "scales": self.scales, **zeros, **self.extras}

    def decode(self) -> Tensor:
        """Return the values as float32."""
        return CODECS[self.kind].decode(self.named_tensors, self._columns).reshape(self.shape)

    def slice_rows(self, rows: Rows) -> Self:
        tensors = {name: tensor[rows] for name, tensor in self.named_tensors.items()}
        return self.of(self.kind, self.columns, self.groups, tensors, self.column_groups)

    def slice_columns(self, columns: range) -> Self:
        """Keep exactly these columns. Any past the last one are finite padding, to be multiplied by zeros."""
        specs = CODECS[self.kind].tensors
        tensors = {name: specs[name].slice(tensor, columns, self.groups) for name, tensor in self.named_tensors.items()}
        if isinstance(self.groups, Groups):
            return self.of(self.kind, len(columns), self.groups.from_column(columns.start)[0], tensors)
        assert self.column_groups is not None
        table = column_window(self.column_groups[None], columns.start, len(columns))[0]
        return self.of(self.kind, len(columns), self.groups, tensors, table)

    def take_columns(self, columns: Tensor) -> Self:
        """Keep these columns, in this order, and the scales of every group."""
        specs = CODECS[self.kind].tensors
        tensors = {name: specs[name].take(tensor, columns) for name, tensor in self.named_tensors.items()}
        return self.of(self.kind, len(columns), RaggedGroups(self.scales.shape[1]), tensors, self._columns.of(columns))

    def reorder_runs(self, order: Tensor, run: int) -> Self:
        """Return the weight whose ith run of `run` columns is run order[i] of this one. Longer groups are divided."""
        specs, groups = CODECS[self.kind].tensors, self.groups
        assert isinstance(groups, Groups)
        assert not groups.offset
        assert not any(run % spec.alignment for spec in specs.values())
        size = groups.size if groups == Groups() else math.gcd(groups.size, run)
        tensors = dict(self.named_tensors)
        for name, tensor in tensors.items():
            if isinstance(specs[name], PerGroup):
                if groups == Groups():
                    continue
                tensor = tensor.repeat_interleave(groups.size // size, dim=1)[:, : self.columns // size]
            runs = tensor.unflatten(1, (self.columns // run, specs[name].width(run, Groups(size))))
            tensors[name] = runs.index_select(1, order.to(tensor.device)).flatten(1)
        return self.of(self.kind, len(order) * run, Groups(size), tensors)

    def write_rows(self, rows: Rows, band: "Weight") -> None:
        assert isinstance(band, QuantizedWeight)
        new = band.named_tensors
        for name, tensor in self.named_tensors.items():
            tensor[rows] = new[name].to(tensor)
        if self.column_groups is not None and band.column_groups is not None:
            self.column_groups.copy_(band.column_groups)

    @property
    def _columns(self) -> ColumnGroups:
        return ColumnGroups(self.columns, self.groups, self.column_groups)


Weight = DenseWeight | QuantizedWeight


def weight_from(
    kind: WeightKind, columns: int, groups: Groups | RaggedGroups, tensors: Tensors, column_groups: Tensor | None = None
) -> Weight:
    """Build a weight of any kind from its codec's tensors, by name."""
    if CODECS[kind].is_quantized:
        return QuantizedWeight.of(cast(QuantizedKind, kind), columns, groups, tensors, column_groups)
    return DenseWeight(tensors["weight"])


@dataclass(frozen=True, slots=True)
class WeightLayout:
    """A weight's kind and shape, known before any value is read. They fix its size, which no backend changes."""

    kind: WeightKind
    rows: int
    columns: int
    dtype: torch.dtype  # of the values if dense, else of the scales
    groups: Groups | RaggedGroups = field(default_factory=Groups)

    @property
    def codec(self) -> Codec:
        return CODECS[self.kind]

    @property
    def has_zeros(self) -> bool:
        return "zeros" in self.codec.tensors

    @property
    def nbytes(self) -> int:
        return sum(self.tensor_bytes)

    @property
    def tensor_bytes(self) -> tuple[int, ...]:
        return _tensor_bytes_of(self)

    def empty(self, memory: Memory) -> Weight:
        tensors = {
            name: empty_in(memory, (self.rows, spec.width(self.columns, self.groups)), spec.dtype or self.dtype)
            for name, spec in self.codec.tensors.items()
        }
        is_ragged = self.codec.is_quantized and isinstance(self.groups, RaggedGroups)
        table = empty_in(memory, (self.columns,), torch.int32).zero_() if is_ragged else None
        return weight_from(self.kind, self.columns, self.groups, tensors, table)


# A model with experts has thousands of matrices, and few layouts.
@functools.lru_cache(maxsize=256)
def _tensor_bytes_of(layout: WeightLayout) -> tuple[int, ...]:
    return tuple(tensor.nbytes for tensor in layout.empty(torch.device("meta")).tensors)
