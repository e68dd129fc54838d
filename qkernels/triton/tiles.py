"""Tile sizes: a small table by card, format and number of tokens, so that nothing is tuned at start-up.

They were chosen from compiler output: few instructions for each weight, no spilled registers, and shared memory that
the card has. `tuning.py` can replace a matmul's with ones that it has timed. The interpreter pays for each operation
and little for its size, so it gets large tiles.
"""

import bisect
from dataclasses import dataclass, replace
from typing import Literal

import torch

from .launch import Target, next_power_of_2
from .warp_matmul import WARP_ROWS

# A matmul has one tile for up to each of these numbers of tokens, and one for more.
TOKEN_CLASSES = (1, 4, 8, 16, 32, 64, 128, 256, 512)
MANY = 1 << 30
_ALL_CLASSES = (*TOKEN_CLASSES, MANY)
# Every card from sm_80 on gives a program this much shared memory.
_LEAST_SHARED_BYTES = 99 << 10


@dataclass(frozen=True, slots=True)
class Tile:
    """For a matmul, rows of the weight by tokens. For attention, (token, head) pairs by cached tokens."""

    rows: int
    width: int
    warps: int = 4
    stages: int = 1
    waves: int = 0  # the work is split until each processor has this many programs
    # "cublas" decodes a band of rows and multiplies by that.
    kernel: Literal["matmul", "matvec", "warp_matmul", "cublas", "decode_rows"] = "matmul"

    def programs(self, target: Target) -> int:
        return max(self.waves * target.processors, 1)

    def options(self, target: Target) -> dict[str, int]:
        # Without a stated limit, ptxas spills a few registers to reach the next step of occupancy.
        return {"num_warps": self.warps, "num_stages": self.stages} | ({"maxnreg": 255} if target.arch else {})


CUBLAS = Tile(0, 0, kernel="cublas")


def token_class(tokens: int) -> int:
    """Round a token count up to the largest of its class."""
    return _ALL_CLASSES[bisect.bisect_left(TOKEN_CLASSES, tokens)]


def matmul_tile(
    target: Target, dtype: torch.dtype, rows: int, bits: int, most_tokens: int, scale_per_column: bool
) -> Tile:
    if target.interpreted:
        rows = min(next_power_of_2(rows), 2048)
        return Tile(rows, 1, kernel="matvec") if most_tokens == 1 else Tile(rows, 16 if most_tokens <= 16 else 64)
    if target.arch == 75 and dtype == torch.float16 and not scale_per_column and 1 < most_tokens <= 128:
        # Four passes over the codes, of 32 tokens each, still move fewer bytes than a decoded band.
        return _warp_tile(most_tokens)
    if not target.has_tensor_cores_for(dtype):
        # A dot without tensor cores costs as much as four or five single tokens.
        if most_tokens <= 4:
            return Tile(32 if scale_per_column else 64, 1, warps=2, waves=8, kernel="matvec")
        return Tile(32, 16, waves=4) if most_tokens <= 32 else CUBLAS
    if scale_per_column:
        return Tile(64, max(most_tokens, 8), stages=2, waves=4) if most_tokens <= 64 else CUBLAS
    if most_tokens <= 32:
        return Tile(128, max(most_tokens, 8), stages=3, waves=2)
    large = Tile(128, 128, warps=4 if bits == 4 else 8, stages=3)
    if most_tokens < MANY:
        return Tile(128, 64, stages=3, waves=2) if most_tokens <= 128 else replace(large, waves=1)
    # Where products are asynchronous, Triton waits for each before it decodes the next operand. sm_120 has `mma.sync`.
    return CUBLAS if 90 <= target.arch < 120 else large


def lane_tile(
    target: Target, dtype: torch.dtype, rows: int, row_bytes: int, most_tokens: int, scale_per_column: bool
) -> Tile:
    """`row_bytes` is the shared memory that 128 columns of a row take, with their scales."""
    if target.arch == 75 and dtype == torch.float16 and not scale_per_column and most_tokens <= 128:
        # Even for one token, this takes fewer instructions than a kernel with no dot.
        return _warp_tile(most_tokens)
    tile = matmul_tile(target, dtype, rows, bits=8, most_tokens=most_tokens, scale_per_column=scale_per_column)
    if tile.kernel != "matmul" or target.interpreted:
        return tile
    if not target.has_tensor_cores_for(dtype):
        # With one stage, ptxas loads so far ahead that it spills. A T4 has no other, so its threads get less to do.
        return replace(tile, warps=4 if scale_per_column else 8) if target.arch == 75 else replace(tile, stages=2)
    if scale_per_column:
        return tile
    has_wgmma = 90 <= target.arch < 120
    if tile.width <= (32 if has_wgmma else 8):
        # With four warps, a thread's share of 8 tokens is too small to be fetched ahead. Two also rule out `wgmma`,
        # whose operands get their bytes only two at a time.
        return replace(tile, rows=64, warps=2, waves=4)
    if tile.width == 128 and not has_wgmma:
        # Without `wgmma` each warp reads all of x, and needs 32 rows to repay that. Their sums allow only 64 tokens.
        fits = (tile.stages - 1) * (256 * row_bytes + 64 * 128 * dtype.itemsize) <= _LEAST_SHARED_BYTES
        return replace(tile, rows=256, width=64, warps=8) if fits else replace(tile, width=64, warps=4)
    return tile


def _warp_tile(most_tokens: int) -> Tile:
    """Return a tile with as many waves as the registers allow, since only other warps hide the memory latency."""
    width = min(max(most_tokens, 8), 32)
    return Tile(4 * WARP_ROWS.value, width, warps=4, waves=2 if width == 32 else 3, kernel="warp_matmul")


def candidate_tiles(target: Target, bits: int, most_tokens: int) -> list[Tile]:
    """Return the tiles that a tuning run tries for 16-bit activations, the default first."""
    usual = matmul_tile(target, torch.float16, 128, bits, most_tokens, scale_per_column=False)
    matvecs = [Tile(rows, 1, warps=rows // 32, waves=waves, kernel="matvec") for rows, waves in ((32, 32), (128, 4))]
    others = [CUBLAS] if most_tokens > 16 else matvecs * (most_tokens <= 8)
    if target.arch == 75 and most_tokens < MANY:
        others.append(_warp_tile(most_tokens))
    if usual.kernel == "matvec":
        others += [replace(usual, waves=2 * usual.waves), Tile(32, 16, waves=4)]
    elif usual.kernel == "warp_matmul":
        others += [replace(usual, waves=waves) for waves in (2, 4, 8)]
    elif usual.kernel == "matmul" and usual.waves:
        others += [replace(usual, waves=waves) for waves in (1, 2, 4, 8)]
        others.append(replace(usual, rows=64, waves=4, stages=usual.stages + (usual.stages > 1)))
    elif usual.kernel == "matmul":
        others += [replace(usual, width=64), replace(usual, rows=256, warps=8)]
    elif target.has_tensor_cores_for(torch.float16):
        others.append(Tile(128, 128, stages=3))
    return list(dict.fromkeys([usual, *others]))


def dense_tile(target: Target, dtype: torch.dtype, most_tokens: int) -> Tile:
    """Return the tile for experts that are not quantized."""
    if target.interpreted:
        return Tile(256, 16)
    if not target.has_tensor_cores_for(dtype):
        return Tile(32, 16)
    return Tile(64, 16, stages=4) if most_tokens <= 16 else Tile(128, 64, stages=3)


def rows_at_once(target: Target, rows: int, width: int) -> int:
    """Return the rows for each program of a kernel whose rows are independent."""
    return int(min(next_power_of_2(rows), max((1 << 18) // width, 1))) if target.interpreted else max(512 // width, 1)
