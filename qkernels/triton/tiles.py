"""Tile sizes. They are fixed, so that nothing is tuned at start-up.

They were chosen from compiler output: no spilled registers, and shared memory that every card has. The interpreter
pays for each operation and little for its size, so it gets large tiles.
"""

from dataclasses import dataclass

import torch
import triton

from .launch import Target

# Up to this many tokens, a matmul is bound by reading the weights.
FEW_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Tile:
    """The meaning of the two sizes is given by the function that picks the tile."""

    rows: int
    width: int
    warps: int = 4
    stages: int = 1

    def options(self, target: Target) -> dict[str, int]:
        # Without a stated limit, ptxas spills a few registers to reach the next step of occupancy.
        return {"num_warps": self.warps, "num_stages": self.stages} | ({"maxnreg": 255} if target.ptx else {})


def matvec_tile(target: Target, rows: int) -> Tile:
    """Rows of the weight, by column tiles read at once."""
    return Tile(_interpreted_rows(rows), 8) if target.interpreted else Tile(16, 8)


def matmul_tile(target: Target, dtype: torch.dtype, rows: int, tokens: int, scale_per_column: bool) -> Tile:
    """Rows of the weight, by tokens."""
    few = tokens <= FEW_TOKENS
    if target.interpreted:
        return Tile(_interpreted_rows(rows), FEW_TOKENS if few else 64)
    if not _on_tensor_cores(target, dtype):
        return Tile(32, FEW_TOKENS) if few else Tile(64, 32, warps=8)
    if scale_per_column:
        return Tile(64, FEW_TOKENS if few else 64, stages=2)
    return Tile(64, FEW_TOKENS, stages=4) if few else Tile(128, 64, stages=3)


def attention_tile(target: Target, dtype: torch.dtype, head_dim: int, group_size: int, decoding: bool) -> Tile:
    """Query rows (a row is one head of one token), by cached tokens."""
    group_rows = triton.next_power_of_2(group_size)
    if target.interpreted:
        return Tile(group_rows if decoding else 128, 128)
    if not _on_tensor_cores(target, dtype):
        return Tile(min(group_rows, 8) if decoding else 16, 16, warps=8)
    if decoding:
        return Tile(16, 64 if head_dim <= 128 else 32, stages=2)
    return Tile(64 if head_dim <= 128 else 32, 32, warps=4 if head_dim <= 64 else 8, stages=2)


def cache_write_rows(target: Target) -> int:
    """A row is one KV head of one token."""
    return 256 if target.interpreted else 8


def _interpreted_rows(rows: int) -> int:
    return int(min(triton.next_power_of_2(rows), 2048))


def _on_tensor_cores(target: Target, dtype: torch.dtype) -> bool:
    return target.tensor_cores and dtype != torch.float32
