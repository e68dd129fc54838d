"""GGUF's quantized blocks, rearranged into kinds of weight that have exactly the same values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels import CODECS, WHOLE_ROW, Groups, QuantizedKind, QuantizedWeight, WeightLayout
from qkernels.packing import pack_bits


@dataclass(frozen=True, slots=True)
class BlockType:
    name: str
    kind: QuantizedKind
    columns: int
    field_bytes: tuple[int, ...]
    # From the fields, each [blocks, bytes], to the codec's tensors with a row for each block. Codes are not yet packed.
    unpack: Callable[..., dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(self.field_bytes)


def layout_of(ggml_type: int, rows: int, columns: int, run: int = WHOLE_ROW) -> WeightLayout:
    """Return the layout of a matrix of one of BLOCK_TYPES, after any `reorder_runs` with this `run`."""
    kind = BLOCK_TYPES[ggml_type].kind
    codec = CODECS[kind]
    assert codec.scale_dtype is not None
    groups = codec.usual_groups if codec.usual_groups == Groups() else Groups(math.gcd(codec.usual_groups.size, run))
    return WeightLayout(kind, rows, columns, codec.scale_dtype, groups)


def weight_from_blocks(ggml_type: int, data: Tensor) -> QuantizedWeight:
    """Convert uint8 [rows, bytes] on its own device. Each row is whole blocks: all of a matrix's row, or a window."""
    block_type, (rows, row_bytes) = BLOCK_TYPES[ggml_type], data.shape
    blocks, rest = divmod(row_bytes, block_type.nbytes)
    assert not rest
    layout = layout_of(ggml_type, rows, blocks * block_type.columns)
    if not data.numel():
        empty = layout.empty(data.device)
        assert isinstance(empty, QuantizedWeight)
        return empty
    fields = data.reshape(-1, block_type.nbytes).split_with_sizes(block_type.field_bytes, dim=1)
    # The copies are aligned for wider types, and quicker to work on.
    tensors = block_type.unpack(*(field.clone(memory_format=torch.contiguous_format) for field in fields))
    tensors = {name: tensor.reshape(rows, -1) for name, tensor in tensors.items()}
    tensors["codes"] = pack_bits(tensors["codes"], layout.codec.bits)
    if block_type.kind == "nvfp4":
        tensors["scales"] = torch.ones(rows, 1, device=data.device)
    return QuantizedWeight.of(block_type.kind, layout.columns, layout.groups, tensors)


def _planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack bytes of which each `run` holds that many values in its lowest bits, the next as many above, and so on."""
    runs = packed.view(-1, 1, run)
    # Whole vectors are shifted by one number, which is several times quicker than by a tensor.
    planes = torch.cat([runs >> shift if shift else runs for shift in range(0, 8, bits)], dim=1)
    return planes.bitwise_and_(2**bits - 1).view(len(packed), -1)


def _single_bits(packed: Tensor) -> Tensor:
    """Give each bit a byte, the lowest first."""
    spread = packed.long().mul_(0x0101010101010101).bitwise_and_(0x8040201008040201 - 2**64)
    return spread.view(torch.uint8).clamp_(max=1)


def _half(field: Tensor) -> Tensor:
    return field.view(torch.float16)


def _q4_0(scale: Tensor, codes: Tensor) -> dict[str, Tensor]:
    return {"codes": _planes(codes, 4, 16), "scales": _half(scale)}


def _q4_1(scale: Tensor, offset: Tensor, codes: Tensor) -> dict[str, Tensor]:
    return _q4_0(scale, codes) | {"offsets": _half(offset)}


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> dict[str, Tensor]:
    return {"codes": _planes(low, 4, 16).add_(_single_bits(high), alpha=16), "scales": _half(scale)}


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> dict[str, Tensor]:
    return _q5_0(scale, high, low) | {"offsets": _half(offset)}


def _q8_0(scale: Tensor, codes: Tensor) -> dict[str, Tensor]:
    return {"codes": codes.bitwise_xor_(128), "scales": _half(scale)}


def _q2_k(pairs: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> dict[str, Tensor]:
    nested = {"subscales": pack_bits(pairs & 15, 4), "suboffsets": pack_bits(pairs >> 4, 4)}
    return {"codes": _planes(codes, 2, 32), "scales": _half(scale), "offsets": -_half(minimum), **nested}


def _q3_k(high: Tensor, low: Tensor, sub_low: Tensor, sub_high: Tensor, scale: Tensor) -> dict[str, Tensor]:
    codes = _planes(low, 2, 32).add_(_planes(high, 1, 32), alpha=4)
    subscales = _planes(sub_low, 4, 8).add_(_planes(sub_high, 2, 4), alpha=16).view(torch.int8).sub_(32)
    return {"codes": codes, "scales": _half(scale), "subscales": subscales}


def _q4_k(scale: Tensor, minimum: Tensor, sixes: Tensor, codes: Tensor) -> dict[str, Tensor]:
    # The first four subscales, and minimums, have a byte each. Its top bits go with a nibble of the last four bytes.
    firsts, nibbles = sixes.view(torch.int32)[:, :2], sixes.view(torch.int32)[:, 2]
    lasts = (torch.stack([nibbles, nibbles >> 4], dim=1) & 0x0F0F0F0F) | (firsts >> 2 & 0x30303030)
    firsts = firsts & 0x3F3F3F3F
    subscales, suboffsets = (torch.stack([firsts[:, i], lasts[:, i]], dim=1).view(torch.int8) for i in range(2))
    nested = {"subscales": subscales, "suboffsets": suboffsets}
    return {"codes": _planes(codes, 4, 32), "scales": _half(scale), "offsets": -_half(minimum), **nested}


def _q5_k(scale: Tensor, minimum: Tensor, sixes: Tensor, high: Tensor, low: Tensor) -> dict[str, Tensor]:
    tensors = _q4_k(scale, minimum, sixes, low)
    tensors["codes"].add_(_planes(high, 1, 32), alpha=16)
    return tensors


def _q6_k(low: Tensor, high: Tensor, subscales: Tensor, scale: Tensor) -> dict[str, Tensor]:
    codes = _planes(low, 4, 64).add_(_planes(high, 2, 32), alpha=16)
    return {"codes": codes, "scales": _half(scale), "subscales": subscales.view(torch.int8)}


def _iq4_xs(scale: Tensor, sub_high: Tensor, sub_low: Tensor, codes: Tensor) -> dict[str, Tensor]:
    subscales = _planes(sub_low, 4, 1).add_(_planes(sub_high, 2, 1), alpha=16).view(torch.int8).sub_(32)
    return _q4_0(scale, codes) | {"subscales": subscales}


def _mxfp4(exponent: Tensor, codes: Tensor) -> dict[str, Tensor]:
    return {"codes": _planes(codes, 4, 16), "scales": exponent}


def _nvfp4(subscales: Tensor, codes: Tensor) -> dict[str, Tensor]:
    # Here a subscale has no sign, and NaN's code means zero.
    return {"codes": _planes(codes, 4, 8), "subscales": subscales.masked_fill_(subscales == 0x7F, 0) & 0x7F}


# By ggml's number. The other quantized types must be decoded.
BLOCK_TYPES = {
    2: BlockType("Q4_0", "sym4", 32, (2, 16), _q4_0),
    3: BlockType("Q4_1", "affine4", 32, (2, 2, 16), _q4_1),
    6: BlockType("Q5_0", "sym5", 32, (2, 4, 16), _q5_0),
    7: BlockType("Q5_1", "affine5", 32, (2, 2, 4, 16), _q5_1),
    8: BlockType("Q8_0", "sym8", 32, (2, 32), _q8_0),
    10: BlockType("Q2_K", "affine2_nested", 256, (16, 64, 2, 2), _q2_k),
    11: BlockType("Q3_K", "sym3_nested", 256, (32, 64, 8, 4, 2), _q3_k),
    12: BlockType("Q4_K", "affine4_nested", 256, (2, 2, 12, 128), _q4_k),
    13: BlockType("Q5_K", "affine5_nested", 256, (2, 2, 12, 32, 128), _q5_k),
    14: BlockType("Q6_K", "sym6_nested", 256, (128, 64, 16, 2), _q6_k),
    20: BlockType("IQ4_NL", "nonlinear4", 32, (2, 16), _q4_0),
    23: BlockType("IQ4_XS", "nonlinear4_nested", 256, (2, 2, 4, 128), _iq4_xs),
    39: BlockType("MXFP4", "mxfp4", 32, (1, 16), _mxfp4),
    40: BlockType("NVFP4", "nvfp4", 64, (4, 32), _nvfp4),
}
