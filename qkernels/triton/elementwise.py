"""The kernels between the matmuls that touch no cache: residual and norm in one, activation and gate in one.

Either can also transform its result for a rotated matrix. Their argument `then` is None, or an `InputTransform` as
(factors, offset, width), followed by its experts if it has any.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Activation, ClampedSwiglu, Norm
from ..experts import ExpertBias
from ..hadamard import HADAMARD_BLOCK, InputTransform
from .launch import Launch, Target, cached_launch, cdiv, next_power_of_2, prepare, target_of
from .tiles import rows_at_once

_STAGES, _NORMALIZER = tl.constexpr(HADAMARD_BLOCK.bit_length() - 1), tl.constexpr(HADAMARD_BLOCK**-0.5)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype, update: Tensor | None, then: InputTransform | None) -> Tensor:
    """x, update: [tokens, width], contiguous."""
    tokens, width = x.shape
    result = x.new_empty(tokens, then.width, dtype=dtype) if then else torch.empty_like(x, dtype=dtype)
    if result.numel():
        launch = _norm_launch(target_of(x.device), tokens, width, then.width if then else width)
        launch(result, x, update, norm.weight, norm.eps, tokens, _as_argument(then))
    return result


def gate(gate_up: Tensor, activation: Activation, then: InputTransform | None, bias: ExpertBias | None) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    result = gate_up.new_empty(tokens, result_width := then.width if then else width)
    if tokens and result_width:
        clamp = (float(activation.alpha), float(activation.limit)) if isinstance(activation, ClampedSwiglu) else None
        name = "clamped" if clamp else activation
        launch = _launch_in_blocks(_gate, target_of(result.device), tokens, result_width, ACTIVATION=name)
        launch(result, gate_up, tokens, width, _as_argument(then), bias and (bias.values, bias.experts), clamp)
    return result


def transform_input(x: Tensor, transform: InputTransform) -> Tensor:
    (tokens, width), result = x.shape, x.new_empty(x.shape[0], transform.width)
    if result.numel():
        launch = _launch_in_blocks(_transform, target_of(x.device), tokens, transform.width)
        launch(result, x, tokens, width, _as_argument(transform))
    return result


def _as_argument(then: InputTransform | None) -> tuple[Tensor | int, ...] | None:
    if then is None:
        return None
    # Triton 3.6 cannot pass on a tuple that holds None.
    common = then.factors.contiguous(), then.offset, then.width
    return common if then.experts is None else (*common, then.experts)


@cached_launch
def _norm_launch(target: Target, tokens: int, width: int, result_width: int) -> Launch:
    block = next_power_of_2(result_width)
    rows, warps = rows_at_once(target, tokens, block), min(max(block // 512, 4), 16)
    return prepare(_rms_norm, (cdiv(tokens, rows),), WIDTH=width, BLOCK=block, ROWS=rows, num_warps=warps)


@cached_launch
def _launch_in_blocks(kernel: object, target: Target, tokens: int, result_width: int, **constants: str) -> Launch:
    block = min(next_power_of_2(result_width), 1024)
    rows = rows_at_once(target, tokens, block)
    return prepare(kernel, (cdiv(tokens, rows), cdiv(result_width, block)), **constants, BLOCK=block, ROWS=rows)


@triton.jit(do_not_specialize=["token_count"])
def _rms_norm(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    token_count: tl.tensor,
    then: tl.tuple,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens, columns, inside = _own_block(token_count, WIDTH, then, BLOCK, ROWS)
    places = tokens * WIDTH + columns
    x = tl.load(x_ptr + places, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        x += tl.load(update_ptr + places, inside, other=0.0).to(tl.float32)
        # Where threads hold copies of a value, one must not store the sum before another has loaded the old one.
        tl.debug_barrier()
        tl.store(x_ptr + places, x, inside)
    weight = tl.load(weight_ptr + columns, (columns >= 0) & (columns < WIDTH), other=0.0)
    _store(result_ptr, x * inverse_rms(x, eps, WIDTH) * weight, token_count, WIDTH, then)


@triton.jit(do_not_specialize=["token_count"])
def _gate(
    result_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    token_count: tl.tensor,
    width: tl.tensor,
    then: tl.tuple,
    bias: tl.tuple,
    clamp: tl.tuple,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`bias` is None or the fields of an `ExpertBias`, and `clamp` None or those of a `ClampedSwiglu`."""
    tokens, columns, inside = _own_block(token_count, width, then, BLOCK, ROWS)
    x = tl.load(gate_up_ptr + 2 * tokens * width + columns, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + (2 * tokens + 1) * width + columns, inside, other=0.0).to(tl.float32)
    if bias is not None:
        bias_ptrs = bias[0] + 2 * tl.load(bias[1] + tokens, tokens < token_count, other=0) * width + columns
        x += tl.load(bias_ptrs, inside, other=0.0)
        up += tl.load(bias_ptrs + width, inside, other=0.0)
    if ACTIVATION == "clamped":
        x, up = tl.where(x > clamp[1], clamp[1], x), saturated(up, clamp[1]) + 1
        signed_share = tanh(0.5 * clamp[0] * x)
    elif ACTIVATION == "silu":
        signed_share = tanh(0.5 * x)
    elif ACTIVATION == "gelu_tanh":
        signed_share = tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
    else:
        signed_share = tl.erf(0.7071067811865476 * x)
    _store(result_ptr, 0.5 * x * (1 + signed_share) * up, token_count, width, then)


@triton.jit(do_not_specialize=["token_count"])
def _transform(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    token_count: tl.tensor,
    width: tl.tensor,
    then: tl.tuple,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens, columns, inside = _own_block(token_count, width, then, BLOCK, ROWS)
    x = tl.load(x_ptr + tokens * width + columns, inside, other=0.0).to(tl.float32)
    _store(result_ptr, x, token_count, width, then)


@triton.jit
def _own_block(
    token_count: tl.tensor, width: tl.tensor, then: tl.tuple, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the tokens and columns of the input that go with the program's block of the result, and which exist."""
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    if then is not None:
        columns -= then[1]
    return tokens, columns, (tokens < token_count) & (columns >= 0) & (columns < width)


@triton.jit
def _store(result_ptr: tl.tensor, values: tl.tensor, token_count: tl.tensor, width: tl.tensor, then: tl.tuple) -> None:
    """Transform the program's block if `then` asks for it, and store it. It must be zero where there is no input."""
    result_width = width if then is None else then[2]
    tokens, columns, inside = _own_block(token_count, result_width, None, values.shape[1], values.shape[0])
    if then is not None:
        factors_ptr = then[0]
        if len(then) > 3:
            factors_ptr += tl.load(then[3] + tokens, tokens < token_count, other=0) * result_width
        values = hadamard(values * tl.load(factors_ptr + columns, columns < result_width, other=0.0))
    tl.store(result_ptr + tokens * result_width + columns, values, inside)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """Rotate each block of the last axis. A sum over a pair is one addition, after a shuffle if two threads hold it."""
    # A pair (a, b) becomes (a + b, a + b - 2b).
    own_shares = (-2.0 * tl.arange(0, 2))[None, :, None]
    values = x
    for stage in tl.static_range(_STAGES):
        pairs = tl.reshape(values, (x.numel >> (stage + 1), 2, 1 << stage))
        values = tl.reshape(tl.sum(pairs, axis=1, keep_dims=True) + own_shares * pairs, x.shape)
    return values * _NORMALIZER


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + eps)


@triton.jit
def saturated(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Unlike `tl.clamp`, it keeps a NaN on every card."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.sigmoid`, it never overflows."""
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice, and the hardware's own tanh is too coarse once a cap multiplies it."""
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -magnitude, magnitude)
