"""From the heads and columns that a rank is given to the windows of stored tensors that it reads.

This is arithmetic on the config and the headers. The loader follows the result, so its byte counts are the truth.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qkernels import COLUMN_TILE, Nf4Weight, WeightKind, WeightLayout

from .checkpoint import Checkpoint
from .families import Part
from .safetensors_file import StoredTensor
from .spec import ModelSpec

# The decoder's matmuls. However the parts are stored, a rank's pieces of them are fused like this.
_MATMULS: dict[str, tuple[Part, ...]] = {
    "qkv": ("query", "key", "value"),
    "out": ("out",),
    "gate_up": ("gate", "up"),
    "down": ("down",),
}


@dataclass(frozen=True, slots=True)
class LayerShard:
    query_heads: range
    kv_heads: range
    mlp: range


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's share of a model. Any range may be empty."""

    vocabulary: range
    layers: tuple[LayerShard, ...]


@dataclass(frozen=True, slots=True)
class WeightTypes:
    layers: WeightKind
    head: WeightKind  # and embedding
    dtype: torch.dtype  # of all that is dense


@dataclass(frozen=True, slots=True)
class Piece:
    tensor: StoredTensor
    rows: range


@dataclass(frozen=True, slots=True)
class MatrixCut:
    """Pieces to be stacked, each cut to `columns`.

    A quantized matrix is widened to whole tiles, past its edge if need be. Its input gets `zero_columns` zeros, before
    and after, to meet the extra columns.
    """

    pieces: tuple[Piece, ...]
    columns: range
    zero_columns: tuple[int, int]
    layout: WeightLayout


@dataclass(frozen=True, slots=True)
class RankCuts:
    """Keys are the decoder's names: "embedding", "3.qkv", "3.qkv.bias", "3.mlp_norm"."""

    matrices: dict[str, MatrixCut]
    vectors: dict[str, tuple[Piece, ...]]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        vector_length = sum(len(piece.rows) for pieces in self.vectors.values() for piece in pieces)
        return vector_length * self.dtype.itemsize + sum(cut.layout.nbytes for cut in self.matrices.values())


def check_layers(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    """Fail at the first layer that is missing, before anything is sized by a config that may be wrong."""
    for index in range(spec.layer_count):
        for parts in _MATMULS.values():
            _part_piece(spec, checkpoint, index, parts[0], range(0), "weight")


def stored_dtype(spec: ModelSpec, checkpoint: Checkpoint) -> torch.dtype:
    """The checkpoint's type: what its config says, or else what its first matrix has."""
    dtype = spec.dtype or _part_piece(spec, checkpoint, 0, "query", range(0), "weight").tensor.dtype
    return torch.float32 if dtype == torch.float64 else dtype


def cut_checkpoint(spec: ModelSpec, checkpoint: Checkpoint, shard: Shard, types: WeightTypes) -> RankCuts:
    family, hidden = spec.family, range(spec.hidden_size)
    cuts = RankCuts({}, {}, types.dtype)

    def add_norm(name: str, module: str) -> None:
        cuts.vectors[name] = (Piece(checkpoint.tensor(f"{module}.weight", (spec.hidden_size,)), hidden),)

    tables = {"embedding": family.embedding} | ({} if spec.tied_head else {"head": family.head})
    if spec.tied_head and f"{family.embedding}.weight" not in checkpoint and f"{family.head}.weight" in checkpoint:
        tables["embedding"] = family.head
    for name, module in tables.items():
        table = checkpoint.tensor(f"{module}.weight", (spec.vocab_size, spec.hidden_size))
        cuts.matrices[name] = _matrix_cut([Piece(table, shard.vocabulary)], hidden, types.head, types.dtype)
    add_norm("final_norm", family.final_norm)

    for index, layer in enumerate(shard.layers):
        add_norm(f"{index}.attention_norm", family.layer.format(index) + family.attention_norm)
        add_norm(f"{index}.mlp_norm", family.layer.format(index) + family.mlp_norm)
        windows = _windows(spec, layer)
        for name, parts in _MATMULS.items():
            pieces = [_part_piece(spec, checkpoint, index, part, windows[part][0], "weight") for part in parts]
            cuts.matrices[f"{index}.{name}"] = _matrix_cut(pieces, windows[parts[0]][1], types.layers, types.dtype)
            if parts[0] in spec.biased_parts:
                biases = (_part_piece(spec, checkpoint, index, part, windows[part][0], "bias") for part in parts)
                cuts.vectors[f"{index}.{name}.bias"] = tuple(biases)
    return cuts


def _windows(spec: ModelSpec, layer: LayerShard) -> dict[Part, tuple[range, range]]:
    """The rows and columns that a rank holds of each part."""
    hidden = range(spec.hidden_size)
    query, kv = (range(h.start * spec.head_dim, h.stop * spec.head_dim) for h in (layer.query_heads, layer.kv_heads))
    return {
        "query": (query, hidden),
        "key": (kv, hidden),
        "value": (kv, hidden),
        "out": (hidden, query),
        "gate": (layer.mlp, hidden),
        "up": (layer.mlp, hidden),
        "down": (hidden, layer.mlp),
    }


def _part_piece(spec: ModelSpec, checkpoint: Checkpoint, layer: int, part: Part, rows: range, suffix: str) -> Piece:
    """Find some rows of a part in the tensor that holds it, alone or fused with others."""
    module, parts = next((module, parts) for module, parts in spec.family.linears.items() if part in parts)
    heights = [spec.shape_of(each)[0] for each in parts]
    shape = (sum(heights), spec.shape_of(part)[1]) if suffix == "weight" else (sum(heights),)
    tensor = checkpoint.tensor(f"{spec.family.layer.format(layer)}{module}.{suffix}", shape)
    first_row = sum(heights[: parts.index(part)])
    return Piece(tensor, range(first_row + rows.start, first_row + rows.stop))


def _matrix_cut(pieces: Sequence[Piece], columns: range, kind: WeightKind, dtype: torch.dtype) -> MatrixCut:
    held = columns
    if kind != "dense" and columns:
        held = range(columns.start // COLUMN_TILE * COLUMN_TILE, math.ceil(columns.stop / COLUMN_TILE) * COLUMN_TILE)
    source_dtype = functools.reduce(torch.promote_types, (piece.tensor.dtype for piece in pieces))
    layout = WeightLayout(
        kind,
        rows=sum(len(piece.rows) for piece in pieces),
        columns=len(held),
        dtype={"dense": dtype, "fp8": torch.float32, "nf4": source_dtype}[kind],
        group_size=Nf4Weight.group_size_for(pieces[0].tensor.shape[1]),
    )
    return MatrixCut(tuple(pieces), held, (columns.start - held.start, held.stop - columns.stop), layout)
