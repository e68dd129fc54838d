import gguf
import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from qkernels import CODECS
from qkernels.triton.grid_planes import lane_coding
from qkernels.triton.launch import Target
from qkernels.triton.planes import coding_for
from tests.qkernels.ptx import evaluate
from tests.qkernels.weights import LEVELS

VALUES = LEVELS | {
    "fp8": LEVELS["fp8"] / 256,
    "fp4": torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]).outer(torch.tensor([1.0, -1])).T.flatten() / 12,
    "fp8_e5m2": torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m2).float(),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", VALUES)
def test_the_ptx_decodes_every_int16_in_either_half_of_a_register(kind, dtype):
    coding, levels = coding_for(kind, dtype, Target("card", 86, 1)), VALUES[kind]
    generator, every = np.random.default_rng(0), np.arange(1 << 16, dtype=np.uint16)
    codes = np.stack([every, generator.permutation(every)], axis=1)
    # GPTQ's zero point may be one more than the largest code.
    zeros = generator.integers(min(len(levels), 255) + 1, size=codes.shape, dtype=np.uint16) * coding.has_zeros
    result_type = torch.bfloat16 if coding.as_bfloat16 else torch.float16
    for plane, text in enumerate(coding.ptx):
        fields = codes.astype(int) // len(levels) ** plane % len(levels)
        expected = (levels[fields] - torch.from_numpy(zeros.astype(int))).to(result_type)
        [result] = evaluate(text, *(each.view(np.uint32).flatten() for each in (codes, zeros)))
        decoded, is_number = torch.from_numpy(result).view(result_type).view(-1, 2), ~expected.isnan()
        assert torch.equal(decoded[is_number], expected[is_number])
    assert len(levels) ** len(coding.ptx) == 1 << 16


GRID_ZEROS = {2: 1.5, 3: 4, 4: 8, 5: 17, 6: 34, 7: 71, 8: 142}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
LANE_VALUES = {
    **{f"grid{bits}": np.arange(2**bits) - zero for bits, zero in GRID_ZEROS.items()},
    **{
        kind: np.arange(2 ** int(kind[3])) - 2 ** (int(kind[3]) - 1)
        for kind in ("int2", "int3", "sym4", "int5", "int6", "int7", "sym8")
    },
    "mxfp4": np.array(E2M1),
    "nvfp4": np.array(E2M1),
    "nonlinear4": np.array(gguf.quants.IQ4_NL.kvalues),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", LANE_VALUES)
def test_the_ptx_for_lanes_decodes_every_two_bytes_exactly(kind, dtype):
    coding, bits = lane_coding(CODECS[kind], Target("card", 86, 1)), CODECS[kind].bits
    is_half = dtype == torch.float16
    texts, gain = (coding.float16_ptx, coding.float16_gain) if is_half else (coding.bfloat16_ptx, coding.bfloat16_gain)
    # The order is random, so each byte of a register meets many neighbours.
    first, last = np.divmod(np.random.default_rng(0).permutation(1 << 16), 256)
    assert len(texts) == 8
    for plane, text in enumerate(texts):
        codes = (first * 256 + last) // 2 ** (-(plane + 1) * bits % 8) % 2**bits
        results = evaluate(text, *(each.astype(np.uint8).view(np.uint32) for each in (first, last)), results=2)
        decoded = torch.from_numpy(np.stack(results, axis=1)).view(dtype).flatten()
        assert torch.equal(decoded.double() / gain, torch.from_numpy(LANE_VALUES[kind][codes]).double())
