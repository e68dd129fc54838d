"""Reading a rank's weights: a band of rows at a time, quantized whole, then cut, then packed into place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels import NF4_BLOCK, Backend, DenseWeight, Fp8Weight, Matrix, Nf4Weight, Weight

from .cuts import MatrixCut, Piece, RankCuts
from .errors import QinferError
from .safetensors_file import StoredTensor

# Values read at a time. With the float32 copies that quantizing makes, this is all the staging memory there is.
BAND_VALUES = 1 << 20


@dataclass(frozen=True, slots=True)
class RankWeights:
    """Under the same keys as the RankCuts that they were read by."""

    matrices: dict[str, Matrix]
    vectors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for held in (self.matrices, self.vectors) for each in held.values())


def load_weights(
    cuts: RankCuts, backend: Backend, device: torch.device, on_progress: Callable[[int], None]
) -> RankWeights:
    """`on_progress` is given the bytes of each matrix as it is finished."""
    # Allocating first finds a lack of memory at once, and keeps the bands from fragmenting the heap.
    matrices = {name: backend.allocate(cut.layout, device) for name, cut in cuts.matrices.items()}
    vectors = {
        name: torch.cat([_read(piece.tensor, piece.rows, device).to(cuts.dtype) for piece in pieces])
        for name, pieces in cuts.vectors.items()
    }
    for name, cut in cuts.matrices.items():
        first_row = 0
        for band in _bands(cut, device):
            matrices[name].write_rows(first_row, band)
            first_row += band.shape[0]
        on_progress(matrices[name].nbytes)
    return RankWeights(matrices, vectors)


def _bands(cut: MatrixCut, device: torch.device) -> Iterator[Weight]:
    if cut.columns:
        for piece in cut.pieces:
            for band in _full_width_bands(piece, cut, device):
                yield band.cut_columns(cut.columns)


def _full_width_bands(piece: Piece, cut: MatrixCut, device: torch.device) -> Iterator[Weight]:
    """Scales belong to the whole matrix, so they are taken over whole rows, whichever columns the rank keeps."""
    height, width = piece.tensor.shape
    kind = cut.layout.kind
    # NF4 blocks run on across rows, and a band has to begin where one does.
    period = NF4_BLOCK // cut.layout.group_size if kind == "nf4" else 1
    band_rows = max(BAND_VALUES // width // period, 1) * period
    start, stop = piece.rows.start, piece.rows.stop
    if start == stop:
        return
    last_needed = min(stop + -stop % period, height)
    for first in range(start - start % period, stop, band_rows):
        values = _read(piece.tensor, range(first, min(first + band_rows, last_needed)), device)
        band = DenseWeight(values) if kind == "dense" else (Fp8Weight if kind == "fp8" else Nf4Weight).quantize(values)
        yield band.cut_rows(slice(max(start - first, 0), stop - first))


def _read(tensor: StoredTensor, rows: range, device: torch.device) -> Tensor:
    values = tensor.read_rows(rows).to(device)
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise QinferError(f"Tensor {tensor.name} in {tensor.path} holds NaN or infinity. Download the file again.")
    return values
