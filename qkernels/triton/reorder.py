"""The kernel that puts weights which arrive in the C kernels' order into that of the Triton kernels."""

import triton
import triton.language as tl
from torch import Tensor

from ..reordering import ROTATION_BITS, Reordering
from .launch import cdiv, launch, target_of

_ROTATION_BITS = tl.constexpr(ROTATION_BITS)


def reorder(target: Tensor, source: Tensor, places: Tensor, how: Reordering) -> None:
    # Eight words of a row fill a sector of the target, and eight rows one of the source.
    words, rows = (128, 512) if target_of(target.device).interpreted else (8, 256)
    grid = (cdiv(how.rows, rows) * cdiv(how.width, words), len(places))
    tables = how.starts, how.strides, how.pieces, how.masks
    arguments = target.view(how.dtype), source.view(how.dtype), places, tables, how.rows, how.width, len(how.pieces)
    launch(_reorder, grid, *arguments, LANES=how.lanes, UNIT=how.unit, WORDS=words, ROWS=rows)


@triton.jit
def _reorder(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    places_ptr: tl.tensor,
    tables: tl.tuple,
    row_count: tl.tensor,
    width: tl.tensor,
    piece_count: tl.tensor,
    LANES: tl.constexpr,
    UNIT: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Programs with neighbouring numbers take the same rows, and so read the same few panels."""
    target_ptr += tl.load(places_ptr + 2 * tl.program_id(1))
    source_ptr += tl.load(places_ptr + 2 * tl.program_id(1) + 1)
    word_blocks = tl.cdiv(width, WORDS)
    all_words = (tl.program_id(0) % word_blocks * WORDS + tl.arange(0, WORDS))[:, None]
    all_rows = (tl.program_id(0) // word_blocks * ROWS + tl.arange(0, ROWS))[None, :]
    # Those past the edge repeat the last, so that no load needs a mask.
    words, rows = tl.minimum(all_words, width - 1), tl.minimum(all_rows, row_count - 1)

    missing = (LANES - row_count % LANES) % LANES
    stops = (rows + missing) // LANES * LANES + LANES - missing
    firsts = tl.maximum(stops - LANES, 0)
    row_starts, unit_strides = firsts * width + (rows - firsts) * UNIT, (stops - firsts) * UNIT

    result = tl.zeros((WORDS, ROWS), tl.uint32)
    for piece in range(piece_count):
        own = tl.load(tables[2] + piece * width + words)
        word, rotation = own >> _ROTATION_BITS, (own & 31).to(tl.uint32)
        bits = tl.load(source_ptr + (row_starts + word // UNIT * unit_strides + word % UNIT)).to(tl.uint32)
        rotated = bits << rotation | bits >> ((32 - rotation) & 31)
        result |= rotated & tl.load(tables[3] + piece * width + words).to(tl.uint32)
    places = tl.load(tables[0] + words) + rows * tl.load(tables[1] + words)
    tl.store(target_ptr + places, result.to(target_ptr.dtype.element_ty), (all_words < width) & (all_rows < row_count))
