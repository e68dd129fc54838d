"""How the bits of a weight move from the C kernels' order to another backend's.

Every backend only permutes the bits within each row, and then interleaves the rows. So the permutation is learned, by
having both backends pack a small weight whose bits spell their own numbers. No order is described a second time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .matrix import Matrix
from .weights import WeightLayout

# More than a panel has, and than the number of a row's bit has binary digits.
_PROBE_ROWS = 64
_WORD_TYPES = {4: torch.int32, 2: torch.int16, 1: torch.uint8}
# A piece's source word and its rotation share an int32.
ROTATION_BITS = 5

Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Reordering:
    """Makes one tensor of a matrix from one of the same matrix in panels. Both have `width` words for each row.

    A panel has `lanes` rows, except that the first takes any remainder, and holds `unit` words of each row in turn.
    Word j of row r goes to `starts[j] + r * strides[j]`. It is made of *pieces*: each is a source word of the same
    row, rotated left as 32 bits, and masked.

    starts, strides: [width] int32
    pieces, masks:   [pieces of a word, width] int32. A piece is its source word << ROTATION_BITS | its rotation
    """

    source: int  # which of the panels' tensors
    dtype: torch.dtype  # of a word
    rows: int
    lanes: int
    unit: int
    starts: Tensor
    strides: Tensor
    pieces: Tensor
    masks: Tensor

    @property
    def width(self) -> int:
        return len(self.starts)

    def apply(self, target: Tensor, source: Tensor, places: Tensor) -> None:
        """The reference for `Backend.reorder`."""
        rows = torch.arange(self.rows, device=target.device)[:, None]
        missing = -self.rows % self.lanes
        stops = (rows + missing) // self.lanes * self.lanes + self.lanes - missing
        firsts = (stops - self.lanes).clamp(min=0)
        target, source = target.view(self.dtype), source.view(self.dtype)
        # The indices take many times the bytes that they move.
        for band in torch.arange(self.rows, device=target.device).split(max((1 << 19) // self.width, 1)):
            first, height, row = firsts[band], stops[band] - firsts[band], rows[band]
            for target_start, source_start in places.tolist():
                words = source[source_start:][first * self.width + self._within_panel(row - first, height)].long()
                result = torch.zeros_like(words)
                for pieces, masks in zip(self.pieces.long(), self.masks, strict=True):
                    moved = (words[:, pieces >> ROTATION_BITS] & 0xFFFFFFFF) << (pieces & 31)
                    result |= (moved | moved >> 32) & masks
                target[target_start:][self.starts + row * self.strides] = result.to(self.dtype)

    def _within_panel(self, places: Tensor, heights: Tensor) -> Tensor:
        words = torch.arange(self.width, device=places.device)
        return (words // self.unit * heights + places) * self.unit + words % self.unit


@dataclass(frozen=True, slots=True)
class _Probed:
    """What one tensor of a packed probe showed."""

    places: Integers  # [bytes of a row] those of the first row
    strides: Integers  # [bytes of a row] how much further the second row's are
    numbers: Integers  # [bits of a row] which bit of a row-major row each is

    @property
    def height(self) -> int:
        """How many rows are interleaved. If there is no second unit of a row to tell by, any number will do."""
        unit = int(self.strides[0])
        return int(self.places[unit]) // unit if unit < len(self.places) else 1


def learn_reorderings(
    layout: WeightLayout,
    in_panels: Callable[[WeightLayout], Matrix],
    on_device: Callable[[WeightLayout], Matrix],
    device: torch.device,
) -> list[Reordering]:
    """Return a reordering for each tensor that has rows, of a matrix that is not empty. The two functions allocate."""
    probe = replace(layout, rows=_PROBE_ROWS)
    sources, targets = _probe(in_panels(probe)), _probe(on_device(probe))
    return [_reordering(layout.rows, sources, target, device) for target in targets]


def _probe(matrix: Matrix) -> list[_Probed]:
    weight = matrix.layout.empty(torch.device("cpu"))
    given = [each.view(torch.uint8).numpy() for each in weight.named_tensors.values()]
    ends = np.cumsum([each.shape[1] for each in given])

    def packed(rows: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        for own, new in zip(given, np.split(rows, ends[:-1], axis=1), strict=True):
            own[:] = new
        matrix.write_rows(slice(0, _PROBE_ROWS), weight)
        # Any table of the columns' groups comes last, and has no rows.
        return [each.view(-1).view(torch.uint8).cpu().numpy().copy() for each in matrix.tensors[: len(given)]]

    def places_of(row: int) -> list[Integers]:
        rows = np.zeros((_PROBE_ROWS, ends[-1]), np.uint8)
        rows[row] = 0xFF
        return list(map(np.flatnonzero, packed(rows)))

    # Row r has binary digit r of each bit's number.
    digits = np.arange(int(8 * ends[-1]).bit_length())
    rows = np.zeros((_PROBE_ROWS, ends[-1]), np.uint8)
    for digit in digits:
        rows[digit] = np.packbits(np.arange(8 * ends[-1]) >> digit & 1, bitorder="little")
    results = []
    for first, second, spelled in zip(places_of(0), places_of(1), packed(rows), strict=True):
        probed = _Probed(first, second - first, np.zeros(8 * len(first), np.int64))
        for digit in digits:
            panel, lane = divmod(digit, probed.height)
            own = spelled[panel * probed.height * len(first) + first + lane * probed.strides]
            probed.numbers[:] |= np.unpackbits(own, bitorder="little").astype(np.int64) << digit
        results.append(probed)
    return results


def _reordering(rows: int, sources: Sequence[_Probed], target: _Probed, device: torch.device) -> Reordering:
    [(index, source)] = [(at, each) for at, each in enumerate(sources) if each.numbers.min() == target.numbers.min()]
    size = int(np.gcd.reduce([4, *source.strides, *target.strides]))
    # For each bit of each word of the target: the source's word and bit.
    origins = np.argsort(source.numbers)[target.numbers - source.numbers.min()].reshape(-1, 8 * size)
    bits = np.arange(8 * size)
    keys = origins // (8 * size) << ROTATION_BITS | (bits - origins % (8 * size)) % 32
    # Bits that come from one word by one rotation are one piece. A word with fewer pieces gets empty masks.
    order = np.argsort(keys, axis=1)
    keys = np.take_along_axis(keys, order, axis=1)
    ranks = np.cumsum(np.diff(keys, axis=1, prepend=keys[:, :1]) > 0, axis=1)
    pieces, masks = np.zeros((2, ranks.max() + 1, len(keys)), np.int64)
    where = ranks, np.arange(len(keys))[:, None]
    pieces[where] = keys
    np.bitwise_or.at(masks, where, 1 << order)

    # The target is blocks of [rows, some words], so a word's place grows by its block's first word with each row.
    words, places = np.arange(len(keys)), target.places[::size] // size
    starts = words + (places - words) // (_PROBE_ROWS - 1) * (rows - 1)
    tables = (starts, target.strides[::size] // size, pieces, masks)
    on_device = (torch.from_numpy(each.astype(np.int32)).to(device) for each in tables)
    return Reordering(index, _WORD_TYPES[size], rows, source.height, int(source.strides[0]) // size, *on_device)
