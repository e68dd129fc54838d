"""The types whose codes pick several weights at once. No kernel reads them, so they are decoded and quantized again.

The weights of a subgroup lie on or near a few evenly spaced levels. Finding those keeps the new error small.
"""

import numpy as np
import torch
from torch import Tensor

from qkernels import QuantizedWeight
from qkernels.codecs.blocks import NestedCodec
from qkernels.packing import pack_bits

from .blocks import layout_of

_Q2_K, _Q4_K = 10, 12
# By ggml's numbers, each such type and the one whose kind it is held in.
HELD_AS = {
    **dict.fromkeys((19, 29, 34, 35), _Q2_K),  # IQ1_S, IQ1_M, TQ1_0 and TQ2_0 have three levels
    **dict.fromkeys((16, 17, 22, 18, 21), _Q4_K),  # IQ2_XXS, IQ2_XS and IQ2_S have six, and IQ3_XXS and IQ3_S sixteen
}


def decode_lattice(ggml_type: int, data: Tensor) -> Tensor:
    """Decode uint8 [rows, bytes] on the CPU to float32 [rows, columns]."""
    from gguf import GGMLQuantizationType, dequantize

    # The caller refuses values that are not finite.
    with np.errstate(all="ignore"):
        return torch.from_numpy(dequantize(data.contiguous().numpy(), GGMLQuantizationType(ggml_type)))


def requantize(ggml_type: int, values: Tensor) -> QuantizedWeight:
    """Quantize the decoded values of whole blocks to the kind that their type is held in."""
    layout = layout_of(HELD_AS[ggml_type], *values.shape)
    codec = layout.codec
    assert isinstance(codec, NestedCodec)
    assert layout.kind != "dense"
    runs, top = values.view(-1, codec.usual_groups.size // codec.subgroup, codec.subgroup), 2**codec.bits - 1
    low = runs.amin(2, keepdim=True).clamp_(max=0)
    above_low = runs - low
    spread = above_low.amax(2, keepdim=True)
    # The wider types have odd multiples of a unit, so their levels are twice the least magnitude apart.
    count = (spread / 2 / runs.abs().amin(2, keepdim=True)).round_().nan_to_num_(1).clamp_(1, top) if top > 3 else 2
    on_levels, finest = spread / count, spread / top
    steps = torch.where(_error(above_low, on_levels) <= _error(above_low, finest), on_levels, finest)
    steps, low = _fitted(runs, (above_low / steps).nan_to_num_(0).round_(), steps, low)

    scales, subscales = _nested(steps, codec.subscale_bits)
    offsets, suboffsets = _nested(low, codec.subscale_bits)
    codes = (runs - offsets * suboffsets).div_(scales * subscales).nan_to_num_(0).round_().clamp_(0, top)
    small = {"subscales": subscales, "suboffsets": suboffsets}
    tensors = {name: each.view(layout.rows, -1).to(torch.uint8) for name, each in small.items()}
    is_packed = codec.subscale_bits == 4
    tensors = {name: pack_bits(each, 4) if is_packed else each.view(torch.int8) for name, each in tensors.items()}
    tensors |= {"scales": scales.view(layout.rows, -1), "offsets": offsets.view(layout.rows, -1)}
    tensors["codes"] = pack_bits(codes.view(layout.rows, -1).to(torch.uint8), codec.bits)
    return QuantizedWeight.of(layout.kind, layout.columns, layout.groups, tensors)


def _error(values: Tensor, steps: Tensor) -> Tensor:
    return (values / steps).round_().mul_(steps).sub_(values).square_().sum(2, keepdim=True)


def _fitted(values: Tensor, codes: Tensor, steps: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step and the offset that fit these codes best. Where all codes are equal, they stay as they are."""
    centred = codes - (mean_code := codes.mean(2, keepdim=True))
    slopes = (centred * values).sum(2, keepdim=True) / centred.square().sum(2, keepdim=True)
    offsets = values.mean(2, keepdim=True) - slopes * mean_code
    return torch.where(offsets <= 0, slopes, steps), torch.where(offsets <= 0, offsets, low)


def _nested(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Factor [groups, subgroups, 1], all of one sign, into a float16 for each group and small integers."""
    factors = (values.gather(1, values.abs().argmax(1, keepdim=True)) / (2**bits - 1)).half()
    return factors, (values / factors).nan_to_num_(0).round_().clamp_(0, 2**bits - 1)
