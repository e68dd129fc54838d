"""Loads a rank's weights one band (a chunk of whole rows) at a time: convert, slice, then pack into place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qkernels import Arena, Backend, FusedWeight, Matrix, Rows, TorchBackend, Weight, WeightSegment

from .formats import StoredMatrix
from .shard_slices import ORDER_DTYPE, VECTOR_DTYPE, RowSlice, SegmentSlice, ShardSlices, VectorSlice
from .stored import StoredTensor

Pieces = Sequence[tuple[StoredMatrix, RowSlice]]


@dataclass(frozen=True, slots=True)
class RankWeights:
    """A rank's loaded weights, under the keys of its ShardSlices."""

    matrices: dict[str, FusedWeight]
    vectors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for held in (self.matrices, self.vectors) for each in held.values())


def load_weights(
    slices: ShardSlices, backend: Backend, device: torch.device, on_progress: Callable[[int], None]
) -> RankWeights:
    """Load these slices onto the device. `on_progress` gets the bytes of each finished segment."""
    slices.check_idle_biases()
    vectors = {name: _read_vector(held).to(device) for name, held in slices.vectors.items()}

    # Allocating first finds a lack of memory at once, and keeps the bands from fragmenting the heap.
    arena = Arena((size for own in slices.matrices.values() for held in own for size in held.reserved_bytes), device)
    empty = {
        name: [(segment, held, pieces) for held in own for segment, pieces in _allocate(held, backend, arena)]
        for name, own in slices.matrices.items()
    }
    for segments in empty.values():
        for segment, held, pieces in segments:
            _fill(segment.matrix, held, pieces, device)
            on_progress(segment.matrix_bytes)
    return RankWeights(
        {name: FusedWeight(tuple(segment for segment, _, _ in own)) for name, own in empty.items()}, vectors
    )


def _allocate(held: SegmentSlice, backend: Backend, arena: Arena) -> Iterator[tuple[WeightSegment, Pieces]]:
    zero_columns = (held.columns.start - held.held_columns.start, held.held_columns.stop - held.columns.stop)
    if held.layout.codec.is_rotated:  # the transform pads the input
        zero_columns = (0, 0)
    if held.input == "direct":
        matrix = (TorchBackend() if held.row_major else backend).allocate(held.layout, arena)
        yield WeightSegment(matrix, None, zero_columns, held.blocks), held.pieces
        return
    orders = torch.stack([_input_order(source, held.columns) for source, _ in held.pieces]).to(
        arena.device, ORDER_DTYPE
    )
    # Modules with the same input nearly always share their order. If not, they cannot share a matmul.
    runs = [held.pieces] if (orders == orders[0]).all() else [(piece,) for piece in held.pieces]
    for pieces, order in zip(runs, orders, strict=False):
        layout = replace(held.layout, rows=sum(len(rows.kept) for _, rows in pieces))
        yield WeightSegment(backend.allocate(layout, arena), order, zero_columns), pieces


def _fill(matrix: Matrix, held: SegmentSlice, pieces: Pieces, device: torch.device) -> None:
    if not held.columns:
        return
    first_row = 0
    for source, rows in pieces:
        for places, band in _bands(source, rows, held, first_row, device):
            matrix.write_rows(places, band)
        first_row += len(rows.kept)


def _bands(
    source: StoredMatrix, rows: RowSlice, held: SegmentSlice, first_place: int, device: torch.device
) -> Iterator[tuple[Rows, Weight]]:
    """Yield bands sliced to the rank's columns, each with its destination rows in the rank's matrix."""

    def read(band: range) -> Weight:
        if held.input == "ragged":
            return source.read_scattered(band, held.columns, device).slice_columns(range(len(held.held_columns)))
        return source.read_window(band, held.held_columns, device)

    if rows.sorted_like is None:
        stored = range(rows.first_row + rows.kept.start, rows.first_row + rows.kept.stop)
        shift = first_place - stored.start
        for band in source.bands(stored):
            yield slice(band.start + shift, band.stop + shift), read(band)
    elif rows.kept:
        wanted = _stored_rows(rows).to(device)
        for band in source.bands(range(int(wanted.min()), int(wanted.max()) + 1)):
            places = ((wanted >= band.start) & (wanted < band.stop)).nonzero().flatten()
            if len(places):
                yield first_place + places, read(band).slice_rows(wanted[places] - band.start)


def _input_order(source: StoredMatrix, columns: range) -> Tensor:
    """Return the indices that gather the input of these columns into group-sorted order."""
    order = source.column_order()
    return order[(order >= columns.start) & (order < columns.stop)] - columns.start


def _stored_rows(rows: RowSlice) -> Tensor:
    kept = torch.arange(rows.kept.start, rows.kept.stop)
    return rows.first_row + (kept if rows.sorted_like is None else rows.sorted_like.column_order()[kept])


def _read_vector(held: VectorSlice) -> Tensor:
    def read(tensor: StoredTensor, rows: RowSlice) -> Tensor:
        if rows.sorted_like or not rows.kept:
            return tensor.read()[_stored_rows(rows)]
        return tensor.read_rows(range(rows.first_row + rows.kept.start, rows.first_row + rows.kept.stop))

    return torch.cat([read(*piece).to(VECTOR_DTYPE) for piece in held.pieces]) + held.added
