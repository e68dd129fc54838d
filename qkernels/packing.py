"""Packing the codes of a row into bytes. The first code takes the highest bits of the first byte."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor


def pack_nibbles(codes: Tensor) -> Tensor:
    return _joined(codes, 4, 2).to(torch.uint8)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed >> 4, packed & 0xF], dim=-1).flatten(-2)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes of 1 to 8 bits, [rows, columns], into [rows, ceil(columns * bits / 8)] bytes."""
    if bits == 8:
        return codes
    if 8 % bits == 0:
        return _joined(codes, bits, 8 // bits).to(torch.uint8)
    count = 8 // math.gcd(bits, 8)
    words = _joined(codes, bits, count)[..., None].view(torch.uint8)
    packed = torch.stack([words[..., byte] for byte in reversed(range(count * bits // 8))], dim=2)
    return packed.flatten(1)[:, : math.ceil(codes.shape[1] * bits / 8)].contiguous()


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Undo `pack_bits`. A row may get a few extra codes at its end."""
    if bits == 8:
        return packed
    return unpack_nibbles(packed) if bits == 4 else _regroup(packed, 8, bits)


def look_up_nibbles(packed: Tensor, levels: tuple[float, ...]) -> Tensor:
    """Return the float32 level of each 4-bit code, [rows, 2 * bytes]."""
    values = _level_pairs(levels, packed.device).index_select(0, packed.flatten().int())
    return values.view(torch.float32).view(len(packed), 2 * packed.shape[1])


def column_window(matrix: Tensor, start: int, width: int) -> Tensor:
    """Return `width` columns from `start`, with zeros past the edge."""
    inside = matrix[:, start : start + width]
    return inside if inside.shape[1] == width else F.pad(inside, (0, width - inside.shape[1]))


def _joined(codes: Tensor, bits: int, count: int) -> Tensor:
    """Join every 2, 4 or 8 uint8 codes in one integer, the first highest. Contiguous passes make it quick on a CPU."""
    rows, words = len(codes), math.ceil(codes.shape[1] / count)
    joined = column_window(codes, 0, words * count).to(torch.uint8).flatten()
    if joined.storage_offset() % count or joined.stride() != (1,):
        joined = joined.clone(memory_format=torch.contiguous_format)
    for dtype in (torch.int16, torch.int32, torch.int64)[: count.bit_length() - 1]:
        pairs, half = joined.view(dtype), 4 * dtype.itemsize
        joined = (pairs >> half).add_(pairs & (2**half - 1), alpha=2 ** (bits * half // 8))
    return joined.view(rows, words)


def _regroup(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """Read each row as one string of bits, padded with zeros, and divide it into fields of another width."""
    word_bits = math.lcm(bits, new_bits)
    count, dtype = word_bits // bits, torch.int32 if word_bits < 32 else torch.int64
    rows, words = len(fields), math.ceil(fields.shape[1] / count)
    fields = column_window(fields, 0, words * count).reshape(rows, words, count).to(dtype)
    joined = (fields << _shifts(word_bits, bits, dtype, fields.device)).sum(dim=2, keepdim=True, dtype=dtype)
    divided = (joined >> _shifts(word_bits, new_bits, dtype, fields.device)).bitwise_and_(2**new_bits - 1)
    return divided.to(torch.uint8).flatten(1)


def _shifts(word_bits: int, bits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(word_bits - bits, -1, -bits, dtype=dtype, device=device)


@functools.cache
def _level_pairs(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """Return the two levels of each byte as one int64, so that a single look-up decodes both."""
    values = torch.tensor(levels, dtype=torch.float32, device=device)
    pairs: Tensor = torch.cartesian_prod(values, values)
    return pairs.view(torch.int64).view(256)
