"""The tensors of a GGUF file, and views that give their rows the names and the order of a Hugging Face checkpoint."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import QinferError
from ..stored import FLOATS, TYPES, StoredTensor
from .blocks import BLOCK_TYPES, weight_from_blocks
from .lattices import HELD_AS, decode_lattice


@dataclass(frozen=True, slots=True)
class FileTensor:
    """A tensor as the file has it. All its axes but the last count as rows, and each row is whole blocks."""

    name: str
    path: Path
    ggml_type: int
    type_name: str
    shape: tuple[int, ...]
    row_bytes: int
    first_byte: int

    @classmethod
    def of(cls, name: str, path: Path, ggml_type: int, shape: tuple[int, ...], first_byte: int) -> Self:
        # Workers get their tensors ready-made, and so have no use for this package.
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        known = GGMLQuantizationType(ggml_type) if ggml_type in GGML_QUANT_SIZES else None
        if known is None or not (known.name in FLOATS or ggml_type in BLOCK_TYPES or ggml_type in HELD_AS):
            raise QinferError(
                f"Tensor {name} in {path} has the type {'number ' + str(ggml_type) if known is None else known.name}, "
                "which qinfer does not read. Use another quantization of the model, such as Q4_K_M."
            )
        block_columns, block_bytes = GGML_QUANT_SIZES[known]
        tensor = cls(name, path, ggml_type, known.name, shape, shape[-1] // block_columns * block_bytes, first_byte)
        if shape[-1] % block_columns:
            raise tensor.error(f"has rows of {shape[-1]}, which are not whole blocks of {known.name}")
        return tensor

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def as_bytes(self) -> StoredTensor:
        return StoredTensor(self.name, self.path, "U8", (self.rows, self.row_bytes), self.first_byte)

    def error(self, *complaint_and_way_out: str) -> QinferError:
        return self.as_bytes.error(*complaint_and_way_out)

    def read_rows(self, rows: np.ndarray) -> Tensor:
        """Return the bytes of these rows, with one read for each run of neighbours."""
        ordered = np.sort(rows)
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1)
        pieces = [
            self.as_bytes.read_rows(range(int(run[0]), int(run[-1]) + 1) if len(run) else range(0)) for run in runs
        ]
        data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return data if np.array_equal(ordered, rows) else data[torch.from_numpy(ordered.searchsorted(rows))]

    def decode(self, data: Tensor) -> Tensor:
        """Return the values of some of its rows: in their own type if they are floats, and else as float32."""
        if self.type_name in FLOATS:
            values = data.view(TYPES[self.type_name])
        elif self.ggml_type in BLOCK_TYPES:
            values = weight_from_blocks(self.ggml_type, data).decode()
        else:
            values = decode_lattice(self.ggml_type, data)
        return self.checked(values)

    def checked(self, values: Tensor) -> Tensor:
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            raise self.error("holds NaN or infinity")
        return values


class Rows(NamedTuple):
    """Some rows of a tensor, in the order of a strided view of their indices."""

    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = (1,)

    def indices(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(self.first + np.asarray(self.strides) @ np.stack(np.unravel_index(places, self.shape)))


def indices_of(runs: tuple[Rows, ...], places: range) -> np.ndarray:
    """Return the stored rows at these places among the runs' rows."""
    edges = itertools.pairwise(itertools.accumulate((math.prod(run.shape) for run in runs), initial=0))
    own = (np.arange(max(places.start, start), min(places.stop, stop)) - start for start, stop in edges)
    return np.concatenate([run.indices(each) for run, each in zip(runs, own, strict=True)])


@dataclass(frozen=True, slots=True, kw_only=True)
class MatrixView(StoredTensor):
    source: FileTensor
    runs: tuple[Rows, ...]
    # If the columns are reordered: their runs in the usual order, which are all of one width.
    column_runs: Rows | None = None
    # A factor for the whole matrix, as NVFP4 has.
    factor: StoredTensor | None = None

    def read_bytes(self, rows: range) -> Tensor:
        return self.source.read_rows(indices_of(self.runs, rows))

    def column_order(self) -> Tensor:
        assert self.column_runs
        return torch.from_numpy(self.column_runs.indices(np.arange(math.prod(self.column_runs.shape))))

    def read_rows(self, rows: range) -> Tensor:
        values = self.source.decode(self.read_bytes(rows))
        if self.column_runs:
            order = self.column_order()
            values = values.unflatten(1, (len(order), self.shape[1] // len(order)))[:, order].flatten(1)
        return values


@dataclass(frozen=True, slots=True, kw_only=True)
class VectorView(StoredTensor):
    """A small tensor, as float32. The rows of one with a single axis are its elements."""

    source: FileTensor
    runs: tuple[Rows, ...]
    added: float = 0.0  # by the converter
    is_negative_exponential: bool = False  # the converter stored -exp(x)

    def read_rows(self, rows: range) -> Tensor:
        places, width = indices_of(self.runs, rows), math.prod(self.shape[1:])
        # Only an expert's own row of a table of biases is read.
        per_row = self.source.shape[-1] // width
        stored_rows, row_of = np.unique(places // per_row, return_inverse=True)
        values = self.source.decode(self.source.read_rows(stored_rows)).float().view(-1, *self.shape[1:])
        values = values[torch.from_numpy(row_of * per_row + places % per_row)]
        if self.is_negative_exponential:
            # A rate that was too small for float32 is stored as zero.
            values = self.source.checked((-values).log().clamp(min=torch.finfo().min))
        return values - self.added


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpansionView(StoredTensor):
    """Latent attention's kv_b_proj, which the converter takes apart.

    keys: [heads, latent, key width]   values: [heads, value width, latent]
    """

    keys: FileTensor
    values: FileTensor

    def read_rows(self, rows: range) -> Tensor:
        height = self.shape[0] // self.keys.shape[0]
        first, stop = rows.start // height, math.ceil(rows.stop / height)
        keys, values = (
            each.decode(each.read_rows(np.arange(first * each.shape[1], stop * each.shape[1])))
            .float()
            .view(stop - first, *each.shape[1:])
            for each in (self.keys, self.values)
        )
        return torch.cat([keys.mT, values], dim=1).flatten(0, 1)[rows.start - first * height :][: len(rows)]
