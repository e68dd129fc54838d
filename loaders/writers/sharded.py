"""Writes a converted folder (docs/format.md). Each rank's files hold only the slices that it loads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from qkernels import Groups

from ..checkpoint import usual_name
from ..converted import CheckedFile, Manifest, slice_name
from ..formats import DecodedMatrix, Native, Scheme, StoredMatrix
from ..formats.native import blanks_of, stored_columns, tensors_of
from ..model import StoredModel
from ..shard import Shard
from ..shard_slices import RowSlice, SegmentSlice, ShardSlices
from ..stored import StoredTensor
from ..tensor_file import TensorFile, blank, in_files, write_rows
from .encoding import check_no_adapter_beside
from .writer import FILE_BYTES, write_text_files

_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class _Window:
    """One rank's slice of one of a matrix's tensors."""

    rank: int
    suffix: str
    rows: range
    columns: range


@dataclass(frozen=True, slots=True)
class _Matrix:
    """A matrix to write. An act-order MLP's neurons are stored sorted by down's groups, the order it is sharded in."""

    source: StoredMatrix
    scattered: bool  # it stays act-order
    row_slices: list[RowSlice] = field(default_factory=list)
    windows: list[_Window] = field(default_factory=list)

    def name_of(self, window: _Window) -> str:
        return slice_name(f"{self.source.module.name}.{window.suffix}", window.rows, window.columns)


class ShardedWriter:
    def __init__(
        self,
        model: StoredModel,
        quantization: str,
        shards: Sequence[Shard],
        slices: Sequence[ShardSlices],
        folder: Path,
    ) -> None:
        check_no_adapter_beside(model)
        self._model, self._quantization, self._shards, self._folder = model, quantization, tuple(shards), folder
        self._matrices = _matrices_of(slices)
        self._vectors: dict[str, tuple[StoredTensor, list[RowSlice]]] = {}
        for own in slices:
            for tensor, rows in (piece for vector in own.vectors.values() for piece in vector.pieces):
                self._vectors.setdefault(usual_name(tensor.name), (tensor, []))[1].append(rows)

        self._files = [
            [
                TensorFile(folder / f"rank-{rank}-part-{part}.safetensors", taken)
                for part, taken in enumerate(in_files(blanks, FILE_BYTES))
            ]
            for rank, blanks in enumerate(self._blanks(len(slices)))
        ]
        self._targets = [{name: t for file in files for name, t in file.tensors.items()} for files in self._files]

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for files in self._files for file in files)

    def write(self, on_progress: Callable[[int], None]) -> None:
        checked = [CheckedFile.of(path, None) for path in write_text_files(self._model, self._folder, {})]
        for files in self._files:
            for file in files:
                file.create()
        for name, values in self._read_vectors():
            for targets in self._targets:
                write_rows(targets[name], values)
        for matrix in self._matrices.values():
            self._write_matrix(matrix, on_progress)
        checked += [CheckedFile.of(file.path, rank) for rank, files in enumerate(self._files) for file in files]
        Manifest(Native(self._quantization, dict(self._schemes())), self._shards, tuple(checked)).write(self._folder)

    def _blanks(self, ranks: int) -> list[dict[str, Tensor]]:
        """List each rank's tensors in loading order: its copy of the vectors, then its matrix slices."""
        vectors = {name: blank(tensor.dtype, *tensor.shape) for name, (tensor, _) in self._vectors.items()}
        for name, matrix in self._matrices.items():
            if matrix.scattered:
                vectors[f"{name}.groups"] = blank(torch.int32, matrix.source.layout.columns)
        blanks = [dict(vectors) for _ in range(ranks)]
        for matrix in self._matrices.values():
            whole = blanks_of(matrix.source.layout)
            for each in matrix.windows:
                shape = (len(each.rows), len(each.columns))
                blanks[each.rank][matrix.name_of(each)] = blank(whole[each.suffix].dtype, *shape)
        return blanks

    def _read_vectors(self) -> Iterator[tuple[str, Tensor]]:
        for name, (tensor, row_slices) in self._vectors.items():
            places = _row_places(tensor.shape[0], row_slices)
            yield name, tensor.read() if places is None else tensor.read()[places.argsort()]
        for name, matrix in self._matrices.items():
            if matrix.scattered:
                yield f"{name}.groups", matrix.source.column_groups()

    def _write_matrix(self, matrix: _Matrix, on_progress: Callable[[int], None]) -> None:
        """Write every rank's slices of a matrix, reading and quantizing each band only once."""
        source = matrix.source
        places = _row_places(source.layout.rows, matrix.row_slices)
        for band in source.bands(range(source.layout.rows)):
            tensors = tensors_of(source.read_unsorted(band, _CPU) if matrix.scattered else source.read_rows(band, _CPU))
            for window in matrix.windows:
                taken, rows = _rows_inside(window.rows, band, places)
                values = tensors[window.suffix][taken, window.columns.start : window.columns.stop]
                write_rows(self._targets[window.rank][matrix.name_of(window)], values, rows)
                on_progress(values.nbytes)

    def _schemes(self) -> Iterator[tuple[str, Scheme]]:
        for name, matrix in self._matrices.items():
            layout = matrix.source.layout
            if layout.kind != "dense":
                assert isinstance(layout.groups, Groups)
                yield name, Scheme(layout.kind, layout.groups)


def _matrices_of(slices: Sequence[ShardSlices]) -> Mapping[str, _Matrix]:
    matrices: dict[str, _Matrix] = {}
    segments: dict[str, list[tuple[int, SegmentSlice]]] = defaultdict(list)
    for rank, own in enumerate(slices):
        for key, own_segments in own.matrices.items():
            segments[key] += [(rank, segment) for segment in own_segments if segment.columns]
    for rank, segment in (each for of_all_ranks in segments.values() for each in of_all_ranks):
        for piece, row_slice in segment.pieces:
            source = piece.source if isinstance(piece, DecodedMatrix) else piece
            scattered = source.is_reordered and (source is not piece or segment.input != "direct")
            matrix = matrices.setdefault(source.module.name, _Matrix(source, scattered))
            matrix.row_slices.append(row_slice)
            if rows := range(row_slice.first_row + row_slice.kept.start, row_slice.first_row + row_slice.kept.stop):
                columns = stored_columns(
                    source.layout, segment.columns if scattered else segment.held_columns, scattered
                )
                matrix.windows.extend(_Window(rank, suffix, rows, own) for suffix, own in columns.items())
    return matrices


def _row_places(rows: int, slices: Sequence[RowSlice]) -> Tensor | None:
    """Return the destination of each source row, or None if the order is unchanged."""
    leaders = {row_slice.first_row: row_slice.sorted_like for row_slice in slices if row_slice.sorted_like}
    if not leaders:
        return None
    places = torch.arange(rows)
    for first_row, down in leaders.items():
        places[first_row : first_row + down.layout.columns] = first_row + down.column_order().argsort()
    return places


def _rows_inside(window: range, band: range, places: Tensor | None) -> tuple[slice | Tensor, int | list[int]]:
    """Return which of a band's rows go into a window, and where."""
    if places is None:
        start = max(window.start, band.start)
        return slice(start - band.start, max(window.stop, start) - band.start), start - window.start
    own = places[band.start : band.stop] - window.start
    inside = (own >= 0) & (own < len(window))
    return inside, own[inside].tolist()
