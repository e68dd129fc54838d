import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qkernels import DenseWeight, Fp8Weight, Nf4Weight
from tests.models import fp8_round_trip, nf4_round_trip

STORED_TYPES = [torch.float16, torch.bfloat16, torch.float32]


@st.composite
def matrices(draw):
    shape = draw(st.integers(1, 9)), draw(st.sampled_from([64, 128, 192, 80, 96]) | st.integers(1, 200))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    magnitude = draw(st.sampled_from([1e-3, 0.02, 100.0]))
    return (torch.randn(shape, generator=generator) * magnitude).to(draw(st.sampled_from(STORED_TYPES)))


def ranges(draw, limit):
    return range(*sorted([draw(st.integers(0, limit)), draw(st.integers(0, limit))]))


@pytest.mark.parametrize("make", [DenseWeight, Fp8Weight.quantize, Nf4Weight.quantize])
@given(values=matrices(), data=st.data())
def test_cutting_commutes_with_decoding(make, values, data):
    weight = make(values)
    rows, columns = ranges(data.draw, len(values)), ranges(data.draw, values.shape[1] + 70)
    cut = weight.cut_rows(slice(rows.start, rows.stop)).cut_columns(columns)
    with_zeros_beyond = torch.nn.functional.pad(weight.decode(), (0, 70))
    assert torch.equal(cut.decode(), with_zeros_beyond[rows.start : rows.stop, columns.start : columns.stop])


@pytest.mark.parametrize("stored_type", STORED_TYPES)
def test_nf4_codes_and_scales_are_those_of_bitsandbytes(stored_type):
    values = (torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0)) * 0.02).to(stored_type)
    values[3] = 0
    codes, state = bnb.quantize_4bit(values, blocksize=64, quant_type="nf4")
    weight = Nf4Weight.quantize(values)
    assert torch.equal(weight.codes.flatten(), codes.flatten())
    assert torch.equal(weight.scales.flatten().float(), state.absmax)
    assert weight.scales.dtype == stored_type


def test_nf4_breaks_ties_as_bitsandbytes_does():
    levels = bnb.get_4bit_type("nf4", device="cpu")
    edges = (levels[:-1] + levels[1:]) / 2
    values = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), torch.ones(19)])[None]
    codes, _ = bnb.quantize_4bit(values, blocksize=64, quant_type="nf4")
    assert torch.equal(Nf4Weight.quantize(values).codes.flatten(), codes.flatten())


@given(values=matrices())
def test_nf4_values_are_those_of_bitsandbytes_at_any_width(values):
    assert torch.equal(Nf4Weight.quantize(values).decode(), nf4_round_trip(values))


@given(values=matrices())
def test_fp8_values_are_those_of_pytorchs_own_casts(values):
    assert torch.equal(Fp8Weight.quantize(values).decode(), fp8_round_trip(values))


@pytest.mark.parametrize("kind", [Fp8Weight, Nf4Weight])
def test_a_row_of_zeros_stays_zeros(kind):
    assert torch.equal(kind.quantize(torch.zeros(2, 64)).decode(), torch.zeros(2, 64))
