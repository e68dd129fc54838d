"""File access for GPTQ calibration: reads unquantized weights, and writes quantized ones."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from qkernels import CODECS, QuantizedWeight, WeightLayout

from .blocks import LinearSpec, Part
from .converted import CheckedFile
from .floats import read_bands, read_bias
from .formats import Native, NativeMatrix, Scheme, StoredMatrix
from .formats.native import blanks_of, tensors_of
from .formats.rotated import FACTOR_DTYPE, rotated_layout
from .model import StoredModel
from .safetensors_file import read_safetensors_header
from .stored import StoredTensor
from .tensor_file import TensorFile, blank, flush_to_disk, write_rows


class CalibrationStore:
    """Stores the quantized weights, one file per layer.

    `quantized` can be used for planning at once, and loaded when every layer has been written.
    """

    def __init__(self, source: StoredModel, scheme: Scheme, folder: Path) -> None:
        self.source, self.scheme, self.folder = source, scheme, folder
        self._files: list[TensorFile] = []
        self._matrices: dict[str, NativeMatrix] = {}
        self._factors: dict[tuple[int, str], StoredTensor] = {}
        for layer in range(len(source.spec.layers)):
            matrices = (
                source.part(layer, part, expert).matrix
                for part, expert in source.spec.layers[layer].quantizable_parts()
            )
            layouts = {each.module: _layout(each, scheme) for each in matrices}
            blanks = {module: blanks_of(layout) for module, layout in layouts.items()}
            named = {f"{module.name}.{suffix}": each for module, own in blanks.items() for suffix, each in own.items()}
            linears = source.spec.layers[layer].linears if CODECS[scheme.kind].is_rotated else ()
            factors = {linear.name: source.factors(layer, linear) for linear in linears if linear.quantizable}
            named |= {each.name: blank(FACTOR_DTYPE, *each.shape) for each in factors.values()}
            self._files.append(TensorFile(folder / f"layer-{layer}.safetensors", named))
            self._factors |= {(layer, name): self._files[-1].tensors[each.name] for name, each in factors.items()}
            for module, layout in layouts.items():
                tensors = {suffix: self._files[-1].tensors[f"{module.name}.{suffix}"] for suffix in blanks[module]}
                self._matrices[module.name] = NativeMatrix(module, layout, tensors)

    @property
    def quantized(self) -> StoredModel:
        model = self.source.with_matrices(self._matrices, Native("gptq", {}))
        model.held_factors = {each.name: each for each in self._factors.values()}
        return model

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self._files)

    def linear(
        self, layer: int, parts: Sequence[Part], expert: int | None, device: torch.device
    ) -> tuple[Tensor, Tensor | None]:
        """Return the float32 weights of these parts, concatenated by rows, and their bias."""
        stored = [self.source.part(layer, part, expert) for part in parts]
        weights = torch.cat([band for each in stored for band in read_bands(each.matrix, each.rows, device)])
        bias = read_bias(self.source, layer, parts, expert)
        return weights, None if bias is None else bias.to(device)

    def begin_layer(self, layer: int) -> None:
        self._files[layer].create()

    def write(self, layer: int, parts: Sequence[Part], expert: int | None, weight: QuantizedWeight) -> None:
        """Store the quantized form of what `linear` returned."""
        first = 0
        for stored in (self.source.part(layer, part, expert) for part in parts):
            own = weight.slice_rows(slice(first, first + len(stored.rows)))
            for suffix, values in tensors_of(own).items():
                write_rows(self._matrices[stored.matrix.module.name].tensors[suffix], values, stored.rows.start)
            first += len(stored.rows)

    def write_factors(self, layer: int, linear: LinearSpec, expert: int | None, factors: Tensor) -> Tensor:
        """Store a linear layer's input factors, in the expert's own run if it has one. Return them as stored."""
        write_rows(self._factors[layer, linear.name], factors, linear.factor_run(expert) * len(factors))
        return factors.to(FACTOR_DTYPE).float()

    def end_layer(self, layer: int) -> None:
        _seal(self._files[layer].path)

    def save_streams(self, finished_layers: int, streams: Sequence[Tensor]) -> None:
        """Save a resume point: the number of finished layers, and the inputs of the next layer."""
        earlier, path = list(self.folder.glob("streams-*")), self._streams_path(finished_layers)
        file = TensorFile(
            self.folder / "unfinished", {str(at): blank(each.dtype, *each.shape) for at, each in enumerate(streams)}
        )
        file.create()
        for at, stream in enumerate(streams):
            write_rows(file.tensors[str(at)], stream)
        _seal(file.path.rename(path))
        for stale in set(earlier) - {path, _seal_of(path)}:
            stale.unlink()

    def load_streams(self, finished_layers: int) -> list[Tensor]:
        return [tensor.read() for tensor in read_safetensors_header(self._streams_path(finished_layers))]

    def finished_layers(self) -> int:
        """Count the layers to resume after, by checksum: a crash can leave a full-size file with data missing."""
        for count in range(len(self._files), 0, -1):
            if all(map(_is_sealed, [self._streams_path(count), *(file.path for file in self._files[:count])])):
                return count
        return 0

    def _streams_path(self, finished_layers: int) -> Path:
        return self.folder / f"streams-{finished_layers}.safetensors"


def _layout(matrix: StoredMatrix, scheme: Scheme) -> WeightLayout:
    if CODECS[scheme.kind].is_rotated:
        return rotated_layout(scheme.kind, matrix.module.rows, matrix.module.columns)
    return matrix.quantized(scheme.kind, scheme.groups).layout


def _seal(path: Path) -> None:
    flush_to_disk(path)
    _seal_of(path).write_text(CheckedFile.of(path, None).checksum)
    flush_to_disk(_seal_of(path))


def _is_sealed(path: Path) -> bool:
    try:
        return _seal_of(path).read_bytes() == CheckedFile.of(path, None).checksum.encode()
    except OSError:
        return False


def _seal_of(path: Path) -> Path:
    return path.with_suffix(".xxh128")
