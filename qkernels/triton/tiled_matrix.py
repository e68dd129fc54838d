"""What all matrices with kernels share: the choice of a kernel for a number of tokens, and its launches."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import band_bytes
from ..matrix import InPlaceMatrix
from ..weights import COLUMN_TILE, Rows, Weight, WeightLayout
from .launch import Launch, Target, cached_launch, cdiv, prepare, target_of
from .matmul import sum_parts
from .tiles import Tile, token_class

# A part of the columns has at least this many, so that its loop fills the pipeline.
_NARROWEST_PART = 512


# Matrices of the same kind and shape share one instance, which makes it a cheap key for cached launches.
@dataclass(frozen=True, slots=True, eq=False)
class Form(ABC):
    """All that the launches for a matrix depend on."""

    rows: int
    columns: int

    @abstractmethod
    def kernel(self, name: str) -> object:
        """Return the kernel that a tile names."""

    @abstractmethod
    def format(self, dtype: torch.dtype, target: Target, tile: Tile) -> Hashable:
        """Return the kernels' FORMAT."""

    @abstractmethod
    def tile(self, target: Target, dtype: torch.dtype, most_tokens: int) -> Tile: ...

    @abstractmethod
    def step(self, tile: Tile) -> int:
        """Return how many columns this tile's kernel takes at a time."""


@dataclass(frozen=True, slots=True)
class _Plan:
    """The launches of one matmul. If it splits the columns into parts, a second launch adds them up."""

    matmul: Launch
    sum_parts: Launch | None
    parts: int
    needs_aligned_input: bool


class TiledMatrix(InPlaceMatrix):
    """A quantized weight in the order that its kernels read. A subclass holds the tensors, and packs them."""

    def __init__(self, layout: WeightLayout, form: Form, weight: tuple[Tensor | None, ...], group_offset: int) -> None:
        self.layout, self._form, self._size = layout, form, (layout.rows, layout.columns, group_offset)
        codes = weight[0]
        assert codes is not None
        # This is the kernels' `weight` argument. The codes replace any missing tensor, which is never read.
        self.operands = tuple(codes if each is None else each for each in weight)

    @property
    @abstractmethod
    def tensors(self) -> list[Tensor]: ...

    @abstractmethod
    def write_rows(self, rows: Rows, band: Weight) -> None: ...

    def read_rows(self, rows: Tensor) -> Tensor:
        result = torch.empty(len(rows), self.layout.columns, device=rows.device)
        return self._decode(result, rows, 0, target_of(rows.device))

    def multiply(self, x: Tensor, wide: bool = False, tile: Tile | None = None) -> Tensor:
        """Return x @ W.T. Only a tuning run passes `tile`."""
        (tokens, columns), rows, dtype = x.shape, self._form.rows, torch.float32 if wide else x.dtype
        if not (tokens and rows and columns):
            return x.new_zeros(tokens, rows, dtype=dtype)
        target = target_of(x.device)
        if not (plan := _plan_for_tokens(self._form, target, x.dtype, tokens, tile)):
            return self._multiply_in_bands(x, dtype, target)
        # Passing a dtype takes longer than the allocation itself.
        result = x.new_empty(tokens, rows, dtype=dtype) if wide else x.new_empty(tokens, rows)
        self._run(plan, result, x, None)
        return result

    def multiply_into(self, result: Tensor, x: Tensor) -> None:
        target = target_of(x.device)
        if not (x.numel() and self._form.rows):
            result.zero_()
        elif plan := _plan_for_tokens(self._form, target, x.dtype, x.shape[0], None):
            self._run(plan, result, x, None)
        else:
            self._multiply_in_bands(x, result.dtype, target, result)

    def multiply_routed(
        self, result: Tensor, x: Tensor, tile: Tile, blocks: int, usual_blocks: int, routes: tuple[Any, ...]
    ) -> None:
        """Multiply `blocks` blocks of tokens by their experts, which `routes` locates relative to this matrix."""
        target, tokens = target_of(x.device), result.shape[0]
        self._run(_plan(self._form, target, x.dtype, tokens, tile, blocks, usual_blocks), result, x, routes)

    def tile_for(self, target: Target, dtype: torch.dtype, most_tokens: int, may_use_cublas: bool = True) -> Tile:
        tile = _tile_for(self._form, target, dtype, most_tokens)
        # Up to 16 tokens never take cuBLAS.
        return tile if may_use_cublas or tile.kernel != "cublas" else _tile_for(self._form, target, dtype, 16)

    def _run(self, plan: _Plan, result: Tensor, x: Tensor, routes: tuple[Any, ...] | None) -> None:
        (tokens, rows), x = result.shape, x.contiguous()
        if plan.needs_aligned_input and x.data_ptr() % 16:
            x = x.clone()
        if plan.sum_parts is None:
            plan.matmul(result, x, tokens, result.stride(0), self.operands, self._size, routes)
        else:
            sums = result.new_empty(plan.parts, tokens, rows, dtype=torch.float32)
            plan.matmul(sums, x, tokens, rows, self.operands, self._size, routes)
            plan.sum_parts(result, sums, result.stride(0), rows, plan.parts, routes)

    def _multiply_in_bands(self, x: Tensor, dtype: torch.dtype, target: Target, result: Tensor | None = None) -> Tensor:
        rows, columns = self._form.rows, self._form.columns
        band_rows = min(max(band_bytes(target.arch) // (columns * x.itemsize) // 64, 1) * 64, rows)
        decoded = x.new_empty(band_rows, columns)
        if result is None:
            if band_rows == rows and dtype == x.dtype:
                return F.linear(x, self._decode(decoded, None, 0, target))
            result = x.new_empty(x.shape[0], rows, dtype=dtype)
        for start in range(0, rows, band_rows):
            band = self._decode(decoded if start + band_rows <= rows else decoded[: rows - start], None, start, target)
            own = result[:, start : start + band_rows]
            if dtype == x.dtype:
                torch.mm(x, band.T, out=own)
            else:
                own.copy_(torch.mm(x, band.T, out_dtype=dtype) if x.is_cuda else x.float() @ band.float().T)
        return result

    def _decode(self, result: Tensor, rows: Tensor | None, first_row: int, target: Target) -> Tensor:
        launch = _decode_launch(self._form, target, result.dtype, count := result.shape[0])
        launch(result, rows, first_row, count, self.operands, self._size)
        return result


@cached_launch
def _tile_for(form: Form, target: Target, dtype: torch.dtype, most_tokens: int) -> Tile:
    return form.tile(target, dtype, most_tokens)


@cached_launch
def _plan_for_tokens(form: Form, target: Target, dtype: torch.dtype, tokens: int, tile: Tile | None) -> _Plan | None:
    """Return None where cuBLAS does the work."""
    most_tokens = token_class(tokens)
    if (tile := tile or _tile_for(form, target, dtype, most_tokens)).kernel == "cublas":
        return None
    return _plan(form, target, dtype, tokens, tile, cdiv(tokens, tile.width), cdiv(most_tokens, tile.width))


@cached_launch
def _plan(
    form: Form, target: Target, dtype: torch.dtype, tokens: int, tile: Tile, blocks: int, usual_blocks: int
) -> _Plan:
    """Plan a matmul of `blocks` token blocks. `usual_blocks` sets the split, so similar sizes compile only once."""
    row_blocks = cdiv(form.rows, tile.rows)
    wanted = tile.programs(target) // (row_blocks * usual_blocks) if usual_blocks else 1
    parts = max(min(wanted, form.columns // _NARROWEST_PART), 1)
    launch = prepare(
        form.kernel(tile.kernel),
        (row_blocks * blocks, parts),
        FORMAT=form.format(dtype, target, tile),
        ROWS=tile.rows,
        TOKENS=tile.width,
        STEP=form.step(tile),
        **tile.options(target),
    )
    summing = prepare(sum_parts, (tokens, cdiv(form.rows, 256)), BLOCK=256) if parts > 1 else None
    return _Plan(launch, summing, parts, needs_aligned_input=tile.kernel == "warp_matmul")


@cached_launch
def _decode_launch(form: Form, target: Target, dtype: torch.dtype, count: int) -> Launch:
    tile = Tile(256 if target.interpreted else 64, COLUMN_TILE, kernel="decode_rows")
    kernel, grid = form.kernel(tile.kernel), (cdiv(count, tile.rows), cdiv(form.columns, form.step(tile)))
    return prepare(kernel, grid, FORMAT=form.format(dtype, target, tile), ROWS=tile.rows, **tile.options(target))
