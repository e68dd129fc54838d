"""All the experts of a layer in one launch, with no trip to the host."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..banded_matrix import BandedMatrix
from ..experts import Routes
from ..fused_weight import FusedWeight, WeightSegment
from .launch import Launch, Target, cached_launch, cdiv, launch, prepare, target_of
from .routing import CODES, INPUT_ORDER, TABLE_WIDTH, own_tensor, own_tokens
from .tiled_matrix import TiledMatrix
from .tiles import dense_tile

_GATHERED_TOKENS, _GATHERED_COLUMNS = 4, 256


def can_group(experts: Sequence[FusedWeight]) -> bool:
    """Whether all these experts have kernels."""
    return not any(isinstance(segment.matrix, BandedMatrix) for each in experts for segment in each.segments)


class GroupedExperts:
    """A grouped matmul. The experts stay where they were loaded, and the kernels find them by a table of offsets.

    Segments with the same rows and format share a launch, which leaves the choices of other experts alone.
    """

    waits_for_host = False

    def __init__(self, experts: Sequence[FusedWeight]) -> None:
        alike: dict[tuple[int, Hashable], dict[int, WeightSegment]] = {}
        for expert, weight in enumerate(experts):
            first_row = 0
            for segment in weight.segments:
                form = segment.matrix.layout, segment.zero_columns, segment.input_order is None
                alike.setdefault((first_row, form), {})[expert] = segment
                first_row += segment.matrix.layout.rows
        self._rows = max(each.rows for each in experts)
        self._segments = [(row, _GroupedSegment(segments, len(experts))) for (row, _), segments in alike.items()]

    def multiply(self, x: Tensor, routes: Routes, wide: bool = False) -> Tensor:
        result = x.new_empty(routes.chosen.numel(), self._rows, dtype=torch.float32 if wide else x.dtype)
        self.multiply_into(result, x, routes)
        return result

    def multiply_into(self, result: Tensor, x: Tensor, routes: Routes) -> None:
        for first_row, segment in self._segments:
            part = result if segment.rows == self._rows else result.narrow(1, first_row, segment.rows)
            segment.multiply_into(part, x, routes)


class _GroupedSegment:
    """The same segment of the weights of some experts, by their numbers."""

    def __init__(self, segments: Mapping[int, WeightSegment], experts: int) -> None:
        self._first, self._experts = next(iter(segments.values())), experts
        self._segments = segments  # keeps alive the tensors that the offsets point to
        self.rows = self._first.matrix.layout.rows
        firsts, table = _addressed(self._first), [[0] * TABLE_WIDTH.value for _ in range(experts)]
        for expert, segment in segments.items():
            pairs = zip(_addressed(segment), firsts, strict=True)
            offsets = [(own.data_ptr() - first.data_ptr()) // own.itemsize for own, first in pairs]
            table[expert][: 1 + len(offsets)] = [1, *offsets]
        self._table = torch.tensor(table, device=firsts[0].device)

    def multiply_into(self, result: Tensor, x: Tensor, routes: Routes) -> None:
        matrix, (tokens, active), target = self._first.matrix, routes.chosen.shape, target_of(x.device)
        choices, rows, columns = tokens * active, matrix.layout.rows, matrix.layout.columns
        if not (choices and rows and columns):
            result.zero_()
            return
        sharers = active if x.shape[0] < choices else 1
        if self._first.input_order is not None:
            x, sharers = self._gathered(x, self._routes(routes, sharers), choices), 1
        if any(self._first.zero_columns):
            x = torch.nn.functional.pad(x, self._first.zero_columns)

        # An expert sees few of a step's tokens.
        most_tokens = 1 if tokens == 1 else 16 if tokens <= 128 else 64
        if isinstance(matrix, TiledMatrix):
            tile = matrix.tile_for(target, x.dtype, most_tokens, may_use_cublas=False)
            blocks, usual_blocks = _most_blocks(len(self._segments), choices, tile.width), active * (tokens == 1)
            matrix.multiply_routed(result, x, tile, blocks, usual_blocks, self._routes(routes, sharers))
        else:
            matmul = _dense_launch(target, x.dtype, rows, len(self._segments), choices, most_tokens)
            matmul(
                result, x.contiguous(), *matrix.tensors, result.stride(0), rows, columns, self._routes(routes, sharers)
            )

    def _routes(self, routes: Routes, sharers: int) -> tuple[Any, ...]:
        experts, leaves_some = tl.constexpr(self._experts), tl.constexpr(len(self._segments) < self._experts)
        return routes.choices, routes.counts, self._table, experts, tl.constexpr(sharers), routes.chosen, leaves_some

    def _gathered(self, x: Tensor, routes: tuple[Any, ...], choices: int) -> Tensor:
        """Return each choice's input, with its columns in the order that its expert needs."""
        order = self._first.input_order
        assert order is not None
        result = x.new_empty(choices, len(order))
        grid = (_most_blocks(len(self._segments), choices, _GATHERED_TOKENS), cdiv(len(order), _GATHERED_COLUMNS))
        arguments = (result, x.contiguous(), order, len(order), routes)
        launch(_gather, grid, *arguments, COLUMNS=_GATHERED_COLUMNS, TOKENS=_GATHERED_TOKENS)
        return result


def _most_blocks(experts: int, choices: int, block_tokens: int) -> int:
    """Return the most blocks of tokens that can be needed. Each expert that is used may have one partial block."""
    used = min(experts, choices)
    return used + (choices - used) // block_tokens


@cached_launch
def _dense_launch(
    target: Target, dtype: torch.dtype, rows: int, experts: int, choices: int, most_tokens: int
) -> Launch:
    tile = dense_tile(target, dtype, most_tokens)
    grid = (cdiv(rows, tile.rows) * _most_blocks(experts, choices, tile.width),)
    return prepare(_dense_matmul, grid, ROWS=tile.rows, TOKENS=tile.width, **tile.options(target))


def _addressed(segment: WeightSegment) -> list[Tensor]:
    """Return the tensors whose offsets are in the table. A missing order is replaced by one that is never read."""
    matrix = segment.matrix
    weight = matrix.operands if isinstance(matrix, TiledMatrix) else matrix.tensors
    return [weight[0] if segment.input_order is None else segment.input_order, *weight]


@triton.jit
def _gather(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    order_ptr: tl.tensor,
    column_count: tl.tensor,
    routes: tl.tuple,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    expert, inputs, outputs, real_tokens = own_tokens(tl.program_id(0), 0, routes, TOKENS)
    if expert < 0:
        return
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sources = tl.load(own_tensor(order_ptr, routes, expert, INPUT_ORDER) + columns, columns < column_count, other=0)
    inside = real_tokens[:, None] & (columns < column_count)
    x = tl.load(x_ptr + inputs[:, None] * column_count + sources, inside, other=0.0)
    tl.store(result_ptr + outputs[:, None] * column_count + columns, x, inside)


@triton.jit
def _dense_matmul(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    result_stride: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    routes: tl.tuple,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """As `matmul`, for row-major weights of x's own type."""
    STEP: tl.constexpr = 64
    token_blocks = tl.num_programs(0) // tl.cdiv(row_count, ROWS)
    expert, inputs, outputs, real_tokens = own_tokens(tl.program_id(0) % token_blocks, 0, routes, TOKENS)
    if expert < 0:
        return
    rows = (tl.program_id(0) // token_blocks * ROWS + tl.arange(0, ROWS))[:, None]
    weights_ptrs = own_tensor(weights_ptr, routes, expert, CODES) + rows.to(tl.int64) * column_count
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, column_count, STEP):
        columns = start + tl.arange(0, STEP)
        real = columns < column_count
        weights = tl.load(weights_ptrs + columns[None, :], (rows < row_count) & real[None, :], other=0.0)
        x = tl.load(
            x_ptr + inputs[None, :] * column_count + columns[:, None], real[:, None] & real_tokens[None, :], other=0.0
        )
        sums = tl.dot(weights, x, sums, input_precision="ieee")
    tl.store(result_ptr + outputs[None, :] * result_stride + rows, sums, (rows < row_count) & real_tokens[None, :])
