"""qinfer's own quantizers that need no calibration. On a CPU the C kernels, if they are built, give the same bits."""

import math

import torch
from torch import Tensor

from .cpu.library import FLOAT_TYPES, Codes, Library, why_unavailable
from .fp8 import encode_e4m3
from .groups import Groups
from .nf4 import NF4_BLOCK, encode_nf4
from .packing import column_window, pack_nibbles, unpack_nibbles
from .weights import CODE_BITS, QuantizedKind, QuantizedWeight


def quantize_fp8(values: Tensor) -> QuantizedWeight:
    codes, scales = _encode_in_c("encode_e4m3", "fp8", values) or encode_e4m3(values)
    return QuantizedWeight("fp8", values.shape[1], Groups(), codes, scales[:, None])


def quantize_nf4(values: Tensor) -> QuantizedWeight:
    """Quantize as bitsandbytes does. The scales keep the type of the values, which is exact."""
    rows, columns = values.shape
    blocks = column_window(values.reshape(1, -1), 0, math.ceil(rows * columns / NF4_BLOCK) * NF4_BLOCK).view(
        -1, NF4_BLOCK
    )
    codes, largest = _encode_in_c("encode_nf4", "nf4", blocks) or encode_nf4(blocks)
    groups = nf4_groups(columns, NF4_BLOCK)
    scales = largest.to(values.dtype).repeat_interleave(NF4_BLOCK // groups.size)[: rows * columns // groups.size]
    if columns % 2:
        codes = pack_nibbles(unpack_nibbles(codes).view(-1)[: rows * columns].view(rows, columns))
    else:
        codes = codes.view(-1)[: rows * columns // 2].view(rows, columns // 2)
    return QuantizedWeight("nf4", columns, groups, codes, scales.view(rows, -1))


def nf4_groups(columns: int, block: int) -> Groups:
    """NF4's blocks run on from one row into the next. Groups shrink until none straddles a block, and scales repeat."""
    return Groups(math.gcd(columns, block))


def _encode_in_c(kernel: str, kind: QuantizedKind, values: Tensor) -> tuple[Tensor, Tensor] | None:
    if not (values.is_cpu and values.dtype in FLOAT_TYPES and values.numel()) or why_unavailable():
        return None
    rows, width = values.shape
    codes = values.new_empty(rows, width * CODE_BITS[kind] // 8, dtype=torch.uint8)
    scales = values.new_empty(rows, dtype=torch.float32)
    Library().call(kernel, Codes(codes, kind), scales, values.contiguous(), rows, width)
    return codes, scales
