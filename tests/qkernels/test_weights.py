from typing import get_args

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qkernels import WHOLE_ROW, DenseWeight, Groups, QuantizedWeight, quantize_fp8, quantize_nf4, samples
from qkernels.codecs import BlockKind
from qkernels.packing import pack_bits, unpack_bits
from tests.models import fp8_round_trip, nf4_round_trip
from tests.qkernels.weights import LEVELS, random_weight

STORED_TYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(scope="module")
def bnb():
    return pytest.importorskip("bitsandbytes.functional")


@st.composite
def matrices(draw):
    shape = draw(st.integers(1, 9)), draw(st.sampled_from([64, 128, 192, 80, 96]) | st.integers(1, 200))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    magnitude = draw(st.sampled_from([1e-3, 0.02, 100.0]))
    return (torch.randn(shape, generator=generator) * magnitude).to(draw(st.sampled_from(STORED_TYPES)))


def ranges(draw, limit):
    return range(*sorted([draw(st.integers(0, limit)), draw(st.integers(0, limit))]))


@pytest.mark.parametrize("kind", ["dense", *LEVELS])
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 200)),
    group_size=st.sampled_from([1, 7, 32, 64, 128, WHOLE_ROW]),
    scale_type=st.sampled_from(STORED_TYPES),
    data=st.data(),
)
def test_slicing_commutes_with_decoding(kind, shape, group_size, scale_type, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    weight, values = random_weight("fp8" if kind == "dense" else kind, *shape, group_size, scale_type)
    if kind == "dense":
        weight = DenseWeight(values)
    elif data.draw(st.booleans(), label="ragged"):
        order = torch.randperm(shape[1])
        weight, values = weight.take_columns(order), values[:, order]
    for _ in range(2):  # a cut can be cut again
        rows, columns = ranges(data.draw, len(values)), ranges(data.draw, values.shape[1] + 70)
        weight = weight.slice_rows(slice(rows.start, rows.stop)).slice_columns(columns)
        values, decoded = values[rows.start : rows.stop, columns.start : columns.stop], weight.decode()
        assert decoded.shape == (len(rows), len(columns))
        assert decoded.isfinite().all()
        assert torch.equal(decoded[:, : values.shape[1]], values)


@pytest.mark.parametrize("stored_type", STORED_TYPES)
def test_nf4_codes_and_scales_are_those_of_bitsandbytes(bnb, stored_type):
    values = (torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0)) * 0.02).to(stored_type)
    values[3] = 0
    codes, state = bnb.quantize_4bit(values, blocksize=64, quant_type="nf4")
    weight = quantize_nf4(values)
    assert torch.equal(weight.codes.flatten(), codes.flatten())
    assert torch.equal(weight.scales.flatten().float(), state.absmax)
    assert weight.scales.dtype == stored_type
    assert torch.equal(weight.decode(), nf4_round_trip(values))


def test_nf4_breaks_ties_as_bitsandbytes_does(bnb):
    levels = bnb.get_4bit_type("nf4", device="cpu")
    edges = (levels[:-1] + levels[1:]) / 2
    values = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), torch.ones(19)])[None]
    codes, _ = bnb.quantize_4bit(values, blocksize=64, quant_type="nf4")
    assert torch.equal(quantize_nf4(values).codes.flatten(), codes.flatten())


@given(values=matrices())
def test_nf4_values_are_those_of_bitsandbytes_at_any_width(bnb, values):
    # Flat, since bitsandbytes decodes wrongly on a CPU if the width is no multiple of 64.
    codes, state = bnb.quantize_4bit(values.float().reshape(1, -1), blocksize=64, quant_type="nf4")
    indices = torch.stack([codes >> 4, codes & 15], dim=1).flatten()[: values.numel()]
    expected = (state.code[indices.long()] * state.absmax.repeat_interleave(64)[: values.numel()]).view(values.shape)
    assert torch.equal(quantize_nf4(values).decode(), expected)
    assert torch.equal(nf4_round_trip(values), expected)


@given(values=matrices())
def test_fp8_values_are_those_of_pytorchs_own_casts(values):
    assert torch.equal(quantize_fp8(values).decode(), fp8_round_trip(values))


@pytest.mark.parametrize("quantize", [quantize_fp8, quantize_nf4])
def test_a_row_of_zeros_stays_zeros(quantize):
    assert torch.equal(quantize(torch.zeros(2, 64)).decode(), torch.zeros(2, 64))


@pytest.mark.parametrize("stored_type", STORED_TYPES)
@pytest.mark.parametrize(("quantize", "round_trip"), [(quantize_fp8, fp8_round_trip), (quantize_nf4, nf4_round_trip)])
def test_a_tensor_that_is_not_contiguous_is_quantized_by_its_values(quantize, round_trip, stored_type):
    whole = torch.randn(192, 256, generator=torch.Generator().manual_seed(0)).to(stored_type)
    for view in (whole.T, whole[:, 64:192], whole[:, 3:103], whole[::2], whole[:, ::2], whole[:1].expand(5, -1)):
        assert not view.is_contiguous()
        assert torch.equal(quantize(view).decode(), round_trip(view.contiguous()))


@given(bits=st.integers(1, 8), rows=st.integers(0, 3), columns=st.integers(0, 40), start=st.integers(0, 3))
def test_packed_codes_are_one_string_of_bits(bits, rows, columns, start):
    codes = torch.randint(2**bits, (rows, start + columns), dtype=torch.uint8)[:, start:]
    single_bits = (codes[..., None] >> torch.arange(bits - 1, -1, -1)) & 1
    expected = torch.from_numpy(numpy.packbits(single_bits.flatten(1).numpy(), axis=1))
    assert torch.equal(pack_bits(codes, bits), expected)
    assert torch.equal(unpack_bits(expected, bits)[:, :columns], codes)


def test_fp4_values_are_those_of_bitsandbytes(bnb):
    codes, state = bnb.quantize_4bit(torch.randn(8, 256), blocksize=64, quant_type="fp4")
    weight = QuantizedWeight("fp4", 256, Groups(64), codes.view(8, -1), state.absmax.view(8, -1))
    expected = state.code[unpack_bits(codes.view(-1, 32), 4).long()] * state.absmax[:, None]
    assert torch.equal(weight.decode(), expected.view(8, 256))
    torch.testing.assert_close(weight.decode(), bnb.dequantize_4bit(codes, state))


@pytest.mark.parametrize("kind", get_args(BlockKind))
def test_random_blocks_give_products_of_the_order_of_one(kind):
    values = samples.random_weight(samples.usual_layout(kind, 16, 2880, torch.float16), torch.device("cpu")).decode()
    assert 0.1 < values.square().sum(1).mean() < 10


def test_a_cut_inside_a_subgroup_is_refused():
    weight = samples.random_weight(samples.usual_layout("nvfp4", 2, 64, torch.float16), torch.device("cpu"))
    with pytest.raises(ValueError, match="only every 16 columns, not at 8"):
        weight.slice_columns(range(8, 64))
