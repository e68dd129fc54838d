"""Computes which slices of the stored tensors a rank reads for its shard.

It needs only the config and the headers. The loader follows the result, so its byte counts are exact.
"""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from qkernels import CODECS, COLUMN_TILE, Block, Groups, RaggedGroups, WeightKind, WeightLayout

from .blocks import LinearSpec, Part
from .formats import DecodedMatrix, Module, StoredMatrix
from .formats.rotated import RotatingMatrix, part_of, rotated_layout, rotated_width
from .lora.beside import FirstFactor, SecondFactor, blocks_of, rank_spans
from .model import StoredModel, StoredPart
from .shard import LayerShard, Shard
from .stored import MISMATCH, StoredTensor
from .weight_types import WeightTypes

# Norms and biases, whatever the compute type: Gemma's 1 + weight is not exact in 16 bits.
VECTOR_DTYPE = torch.float32
ORDER_DTYPE = torch.int32


@dataclass(frozen=True, slots=True)
class RowSlice:
    """A row slice: rows `kept` of the part at `first_row`, counted in the column order of `sorted_like` if given."""

    first_row: int
    kept: range
    sorted_like: StoredMatrix | None = None


@dataclass(frozen=True, slots=True)
class SegmentSlice:
    """One segment of a fused weight: row slices of the same layout and columns, to be concatenated.

    A quantized segment is widened to whole tiles, past the matrix's edge if need be, and its input is zero-padded to
    match. `input` says how the input is matched to act-order columns, which are sorted by group:

    direct: it is in their order already
    sorted: it is gathered into their order; each piece may have its own
    ragged: the rank has only some of the true columns, so it sorts those, and its groups are of unequal size
    """

    pieces: tuple[tuple[StoredMatrix, RowSlice], ...]
    columns: range  # before widening
    held_columns: range
    input: Literal["direct", "sorted", "ragged"]
    layout: WeightLayout
    row_major: bool = False  # as in `LinearSpec`
    blocks: tuple[Block, ...] = ()  # where an adapter's B is not zero

    @property
    def nbytes(self) -> int:
        order_length = 0 if self.input == "direct" else len(self.pieces) * len(self.columns)
        return self.layout.nbytes + order_length * ORDER_DTYPE.itemsize

    @property
    def narrowest_layouts(self) -> list[WeightLayout]:
        """The layouts of its matrices at the worst: act-order pieces may each need one of their own."""
        heights = [self.layout.rows] if self.input == "direct" else [len(rows.kept) for _, rows in self.pieces]
        return [replace(self.layout, rows=rows) for rows in heights]

    @property
    def reserved_bytes(self) -> list[int]:
        return [size for layout in self.narrowest_layouts for size in layout.tensor_bytes]


@dataclass(frozen=True, slots=True)
class VectorSlice:
    pieces: tuple[tuple[StoredTensor, RowSlice], ...]
    added: float = 0.0

    @property
    def nbytes(self) -> int:
        return sum(len(rows.kept) * math.prod(each.shape[1:]) for each, rows in self.pieces) * VECTOR_DTYPE.itemsize


@dataclass(frozen=True, slots=True)
class ShardSlices:
    """The slices that one rank loads, by parameter name.

    For example: "embedding", "3.qkv", "3.qkv.bias", "3.qkv.input_factors", "3.before_mlp", "3.router", "3.0.down".
    The biases and the input factors of all of a layer's experts are one vector each, such as "3.down.bias".
    An adapter beside a quantized matrix is "3.qkv.lora_a" and "3.qkv.lora_b".
    """

    matrices: dict[str, tuple[SegmentSlice, ...]] = field(default_factory=dict)
    vectors: dict[str, VectorSlice] = field(default_factory=dict)
    # auto-gptq stores a bias of zeros for each module that has none. They are only checked.
    idle_biases: set[StoredTensor] = field(default_factory=set)

    @property
    def nbytes(self) -> int:
        matrix_bytes = sum(each.nbytes for segments in self.matrices.values() for each in segments)
        return matrix_bytes + sum(vector.nbytes for vector in self.vectors.values())

    def matrices_of(self, *owners: int | str) -> "ShardSlices":
        """Return the matrices of these layers, or of these tables."""
        prefixes = set(map(str, owners))
        return ShardSlices({key: own for key, own in self.matrices.items() if key.partition(".")[0] in prefixes})

    def experts_of(self, layer: int) -> list["ShardSlices"]:
        """Return the matrices of a layer's routed experts: the first of every expert, then the second, and so on."""
        alike: dict[str, ShardSlices] = {}
        for key, own in self.matrices_of(layer).matrices.items():
            expert, _, name = key.partition(".")[2].partition(".")
            if expert.isdigit():
                alike.setdefault(name, ShardSlices()).matrices[key] = own
        return list(alike.values())

    def without_matrices(self, keys: Container[str]) -> "ShardSlices":
        return replace(self, matrices={key: own for key, own in self.matrices.items() if key not in keys})

    def check_idle_biases(self) -> None:
        for bias in self.idle_biases:
            if bias.read().any():
                raise bias.error("is a bias that the config does not allow for", MISMATCH)


def slice_model(model: StoredModel, shard: Shard, types: WeightTypes) -> ShardSlices:
    planner = ShardPlanner(model, types)
    if shard.has_tables:
        planner.add_tables(shard.vocabulary)
    for index, layer in shard.own_layers.items():
        for owner in model.spec.layers[index].owners:
            planner.add_parameters(index, owner, layer)
    return planner.slices


class ShardPlanner:
    """Collects the slices of the parameters that it is given."""

    def __init__(self, model: StoredModel, types: WeightTypes) -> None:
        self._model, self._spec, self._types = model, model.spec, types
        self.slices = ShardSlices()

    def add_tables(self, vocabulary: range) -> ShardSlices:
        """Add what belongs to no layer: the embeddings, the head and the final norm."""
        model, types = self._model, self._types
        if model.predicts:
            return self._add_prediction_ends()
        tables = {
            "embedding": (model.embedding, types.embedding if model.head else types.head),
            "head": (model.head, types.head),
            "layer_table": (model.layer_table, types.embedding),
        }
        for name, (table, kind) in tables.items():
            if table:
                # Rows are looked up in an embedding, so its columns must keep their order.
                table = DecodedMatrix.of(table) if table.is_reordered and name != "head" else table
                factors, columns = model.table_factors(table), range(table.module.columns)
                matrix, _ = _quantized(table, range(table.layout.rows), None, kind, Groups(), factors, 0)
                self._add_matrix(name, [(matrix, RowSlice(0, vocabulary))], columns)
                if matrix.layout.codec.is_rotated:
                    self._add_factors(name, factors, len(columns), columns)
                self._expect_no_bias(table.module)
        if projection := model.layer_projection:
            whole = DecodedMatrix.of(projection), RowSlice(0, range(projection.layout.rows))
            self._add_matrix("layer_projection", [whole], range(projection.layout.columns))
            self._add_norm("layer_input_norm", model.layer_input_norm())
        self._add_norm("final_norm", model.final_norm())
        return self.slices

    def add_parameters(self, index: int, expert: int | None, shard: LayerShard) -> ShardSlices:
        """Add the parameters of one expert or, if `expert` is None, the layer's other parameters."""
        layer = self._spec.layers[index]
        for norm in layer.norms if expert is None else ():
            self._add_norm(f"{index}.{norm}", self._model.norm(index, norm))
        for vector in layer.vectors if expert is None else ():
            tensor, starts = (
                self._model.vector(index, vector),
                itertools.accumulate((run.size for run in vector.rows), initial=0),
            )
            pieces = (
                (tensor, RowSlice(start, run.held_by(shard))) for run, start in zip(vector.rows, starts, strict=False)
            )
            self.slices.vectors[f"{index}.{vector.name}"] = VectorSlice(tuple(pieces))
        for linear in (each for each in layer.linears if self._is_biased(each) and expert is None):
            owners = layer.owners[1:] if linear.per_expert else [None]
            biases = (piece for owner in owners for piece in self._bias_pieces(index, owner, linear, shard))
            self.slices.vectors[f"{index}.{linear.name}.bias"] = VectorSlice(tuple(biases))
        linears = layer.linears_of(expert)
        sorted_inputs = {linear.sorted_like for linear in linears}
        for linear in linears:
            self._add_linear(index, expert, linear, shard, input_is_sorted=linear.part_names[0] in sorted_inputs)
        for linear in (each for each in layer.linears if each.quantizable and expert is None):
            part, owner = linear.part_names[0], 0 if linear.per_expert else None
            matrix, _ = self._loaded_as(self._model.part(index, part, owner), index, owner, linear, part)
            if matrix.layout.codec.is_rotated:
                factors, columns = self._model.factors(index, linear), linear.columns
                self._add_factors(f"{index}.{linear.name}", factors, columns.size, columns.held_by(shard))
        return self.slices

    def _add_prediction_ends(self) -> ShardSlices:
        """Add what a prediction head has in place of tables."""
        embedding_norm, state_norm, projection = self._model.prediction_input()
        whole = DecodedMatrix.of(projection), RowSlice(0, range(projection.layout.rows))
        self._add_matrix("projection", [whole], range(projection.module.columns))
        self._add_norm("embedding_norm", embedding_norm)
        self._add_norm("state_norm", state_norm)
        self._add_norm("final_norm", self._model.final_norm())
        return self.slices

    def _add_linear(
        self, layer: int, expert: int | None, linear: LinearSpec, shard: LayerShard, input_is_sorted: bool
    ) -> None:
        """Add the rank's slices of a linear layer's parts, fused for one matmul however they are stored."""
        key = f"{layer}.{linear.name}" if expert is None else f"{layer}.{expert}.{linear.name}"
        sorted_like, pieces = self._sorted_like(layer, expert, linear), []
        for part, rows in linear.parts:
            stored = self._model.part(layer, part, expert)
            matrix, first_row = self._loaded_as(stored, layer, expert, linear, part)
            pieces.append((matrix, RowSlice(first_row, rows.held_by(shard), sorted_like)))
            if not self._is_biased(linear):
                self._expect_no_bias(stored.module)
        self._add_matrix(key, pieces, linear.columns.held_by(shard), input_is_sorted)
        if linear.row_major:
            self.slices.matrices[key] = tuple(replace(each, row_major=True) for each in self.slices.matrices[key])
        if self._model.rank_beside(layer, linear):
            self._add_adapter(key, layer, expert, linear, input_is_sorted, pieces, linear.columns.held_by(shard))

    def _add_adapter(
        self,
        key: str,
        layer: int,
        expert: int | None,
        linear: LinearSpec,
        input_is_sorted: bool,
        pieces: Sequence[tuple[StoredMatrix, RowSlice]],
        columns: range,
    ) -> None:
        """Add A for the rank's columns and B for its rows, each in the order of the matrix that they run beside."""
        updates, matrix = self._model.updates_beside(layer, linear, expert), pieces[0][0]
        rank, spans = self._model.rank_beside(layer, linear), rank_spans(updates)
        width, factors = linear.columns.size, None
        if matrix.layout.codec.is_rotated:
            width, columns = matrix.layout.columns, _in_tiles(columns) if columns else columns
            first = linear.factor_run(expert) * width
            factors = self._model.factors(layer, linear), range(first, first + width)
        order = matrix if input_is_sorted and matrix.is_reordered else None
        module, layout = Module(key, (rank,), linear.columns.size), WeightLayout("dense", rank, width, torch.float32)
        a = FirstFactor(module, layout, tuple(spans.items()), order, factors)
        self._add_matrix(f"{key}.lora_a", [(a, RowSlice(0, range(rank)))], columns)
        b = [
            (SecondFactor.of(Module(key, (height.size,), rank), update, spans), replace(rows, first_row=0))
            for (_, height), (_, rows), update in zip(linear.parts, pieces, updates, strict=True)
        ]
        self._add_matrix(f"{key}.lora_b", b, range(rank))
        blocks = blocks_of(updates, [len(rows.kept) for _, rows in pieces])
        self.slices.matrices[f"{key}.lora_b"] = (replace(self.slices.matrices[f"{key}.lora_b"][0], blocks=blocks),)

    def _sorted_like(self, layer: int, expert: int | None, linear: LinearSpec) -> StoredMatrix | None:
        reader = self._model.part(layer, linear.sorted_like, expert).matrix if linear.sorted_like else None
        return reader if reader and reader.is_reordered else None

    def _is_biased(self, linear: LinearSpec) -> bool:
        return self._spec.biased_parts.issuperset(linear.part_names)

    def _bias_pieces(
        self, layer: int, expert: int | None, linear: LinearSpec, shard: LayerShard
    ) -> Iterator[tuple[StoredTensor, RowSlice]]:
        sorted_like = self._sorted_like(layer, expert, linear)
        for part, rows in linear.parts:
            stored = self._model.part(layer, part, expert)
            yield self._model.bias(stored.module), RowSlice(stored.module_rows.start, rows.held_by(shard), sorted_like)

    def _loaded_as(
        self, stored: StoredPart, layer: int, expert: int | None, linear: LinearSpec, part: Part
    ) -> tuple[StoredMatrix, int]:
        """Return the matrix that gives a part in the kind to load, and the part's first row in it."""
        if not linear.quantizable:
            return DecodedMatrix.of(stored.matrix), stored.rows.start
        kind, factors = self._types.kind_of(layer, part), self._model.factors(layer, linear)
        return _quantized(
            stored.matrix, stored.rows, part, kind, self._types.groups, factors, linear.factor_run(expert)
        )

    def _add_factors(self, key: str, factors: StoredTensor, width: int, columns: range) -> None:
        """Add the factors of the tiles that hold these columns, from each run of a matrix of this width."""
        if columns:
            starts = range(0, factors.shape[0], rotated_width(width))
            pieces = tuple((factors, RowSlice(start, _in_tiles(columns))) for start in starts)
            self.slices.vectors[f"{key}.input_factors"] = VectorSlice(pieces)

    def _expect_no_bias(self, *modules: Module) -> None:
        self.slices.idle_biases.update(map(self._model.bias, filter(self._model.has_bias, modules)))

    def _add_matrix(
        self, key: str, pieces: Sequence[tuple[StoredMatrix, RowSlice]], columns: range, input_is_sorted: bool = False
    ) -> None:
        def form(piece: tuple[StoredMatrix, RowSlice]) -> tuple[WeightLayout, bool]:
            layout = piece[0].layout
            dtype = self._types.dtype if layout.kind == "dense" else layout.dtype
            return replace(layout, rows=0, dtype=dtype), piece[0].is_reordered and not input_is_sorted

        self.slices.matrices[key] = tuple(
            _segment_slice(tuple(run), columns, *run_form) for run_form, run in itertools.groupby(pieces, form)
        )

    def _add_norm(self, key: str, weights: StoredTensor) -> None:
        piece = (weights, RowSlice(0, range(weights.shape[0])))
        self.slices.vectors[key] = VectorSlice((piece,), self._spec.family.offset_of(key.rpartition(".")[2]))


def _quantized(
    matrix: StoredMatrix,
    rows: range,
    part: Part | None,
    kind: WeightKind,
    groups: Groups,
    factors: StoredTensor,
    run: int,
) -> tuple[StoredMatrix, int]:
    """Return a part's matrix as this kind, unless it is stored quantized, and the part's first row in it."""
    if kind == "dense" or matrix.layout.kind != "dense" or not CODECS[kind].is_rotated:
        return matrix.quantized(kind, groups), rows.start
    module = part_of(matrix.module, part, rows) if part else matrix.module
    layout = rotated_layout(kind, len(rows), module.columns)
    return RotatingMatrix(module, layout, matrix, rows.start, factors, run * layout.columns), 0


def _segment_slice(
    pieces: tuple[tuple[StoredMatrix, RowSlice], ...], columns: range, whole: WeightLayout, needs_gather: bool
) -> SegmentSlice:
    layout = replace(whole, rows=sum(len(rows.kept) for _, rows in pieces), columns=len(columns))
    if whole.kind == "dense" or not columns:
        return SegmentSlice(pieces, columns, columns, "direct", layout)
    assert isinstance(whole.groups, Groups)
    if needs_gather and len(columns) < whole.columns:
        held = range(columns.start, columns.start + _whole_tiles(len(columns)))
        groups = RaggedGroups(whole.groups.count(whole.columns))
        return SegmentSlice(pieces, columns, held, "ragged", replace(layout, columns=len(held), groups=groups))
    held = _in_tiles(columns)
    layout = replace(layout, columns=len(held), groups=whole.groups.from_column(held.start)[0])
    return SegmentSlice(pieces, columns, held, "sorted" if needs_gather else "direct", layout)


def _in_tiles(columns: range) -> range:
    return range(columns.start // COLUMN_TILE * COLUMN_TILE, _whole_tiles(columns.stop))


def _whole_tiles(columns: int) -> int:
    return math.ceil(columns / COLUMN_TILE) * COLUMN_TILE
