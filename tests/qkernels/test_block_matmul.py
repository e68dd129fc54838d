"""The Triton kernels for blocks and for integers of every width, against their codecs."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from qkernels import WHOLE_ROW, FusedWeight, Groups, RaggedGroups, Routes, WeightSegment
from qkernels.codecs import BlockKind
from qkernels.samples import random_weight, usual_layout
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_matmul import assert_multiplies, packed
from tests.ranks import DEVICE

KINDS = [*get_args(BlockKind), "int2", "int3", "int5", "int6", "int7"]
HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
# Each takes another path: a T4's threads, the two kinds of PTX, no dot, and no PTX.
PATHS = pytest.mark.parametrize(
    ("backend", "dtype", "tokens"),
    [
        ("triton-as-sm75", HALF, 3),
        ("triton-as-sm86", HALF, 3),
        ("triton-as-sm86", BRAIN, 3),
        ("triton-as-sm89", FLOAT, 1),
        ("triton", HALF, 3),
    ],
    indirect=["backend", "dtype"],
    ids=str,
)
ON_CARDS = pytest.mark.parametrize("backend", ["triton-as-sm75", "triton-as-sm86", "triton"], indirect=True)


def sample(kind, rows, columns, **changes):
    return random_weight(replace(usual_layout(kind, rows, columns, HALF), **changes), torch.device("cpu"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@PATHS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep(6)
def test_a_shard_that_begins_inside_a_block_multiplies_as_its_decoded_weight(backend, dtype, tokens, kind):
    # A whole step lies in two groups of 256, and half a step follows it.
    weight = sample(kind, 20, 512).slice_columns(range(192, 384))
    assert_multiplies(backend, weight, weight.decode(), dtype, tokens)


@pytest.mark.parametrize("kind", ["nvfp4", "sym6_nested", "affine4_nested", "int3"])
@pytest.mark.parametrize("backend", ["triton-as-sm75", "triton-as-sm86"], indirect=True)
@pytest.mark.sweep(5)
def test_many_tokens_take_wider_tiles(backend, kind):
    weight = sample(kind, 20, 128, **({"groups": Groups(16)} if kind == "int3" else {}))
    assert_multiplies(backend, weight, weight.decode(), HALF, 33)


@pytest.mark.parametrize("backend", ["triton-as-sm86", "triton"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep(3)
def test_rows_are_read_back_exactly(backend, kind):
    weight, rows = sample(kind, 19, 512).slice_columns(range(192, 384)), torch.tensor([18, 0, 7, 7], dtype=torch.int32)
    assert torch.equal(packed(backend, weight).read_rows(rows.to(DEVICE)).cpu(), weight.decode()[rows])


@PATHS
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("affine4_nested", {"groups": Groups(128)}),
        ("sym6_nested", {"groups": Groups(64)}),
        ("affine2_nested", {"groups": Groups(256, 224)}),
        ("affine5", {"groups": Groups(32, 16)}),
        ("mxfp4", {"groups": Groups(32, 16)}),
        ("mxfp4", {"groups": Groups(32, 8)}),
        ("int3", {"groups": Groups(WHOLE_ROW), "dtype": FLOAT}),
        ("int2", {"groups": Groups(16)}),
        ("int6", {"groups": Groups(10, 3)}),
        ("int3", {"groups": RaggedGroups(5)}),
        ("int5", {"groups": Groups(32), "dtype": BRAIN}),
    ],
    ids=str,
)
@pytest.mark.sweep(6)
def test_groups_may_be_of_any_size(backend, dtype, tokens, kind, changes):
    weight = sample(kind, 19 + tokens % 3, 192, **changes)
    assert_multiplies(backend, weight, weight.decode(), dtype, tokens)
    rows = torch.tensor([18, 0], dtype=torch.int32)
    assert torch.equal(packed(backend, weight).read_rows(rows.to(DEVICE)).cpu(), weight.decode()[rows])


@ON_CARDS
@pytest.mark.parametrize(("kind", "tokens"), [("mxfp4", 2), ("mxfp4", 130), ("nvfp4", 2), ("int3", 2)])
@pytest.mark.sweep(2)
def test_scales_may_lie_far_outside_the_range_of_float16(backend, kind, tokens):
    weight = sample(kind, 16, 128, **({"dtype": FLOAT} if kind == "int3" else {}))
    powers = torch.arange(-80, 80, 10)[:, None]
    weight.scales.copy_(weight.scales + powers if kind == "mxfp4" else weight.scales * 2.0**powers)
    x = torch.randn(tokens, 128).half()
    result = packed(backend, weight).multiply(x.to(DEVICE), wide=True).cpu()
    assert relative_error(result / 2.0**powers.T, x.float() @ weight.decode().T / 2.0**powers.T) < 1e-3


@ON_CARDS
@pytest.mark.parametrize("kind", ["sym8", "affine4_nested", "sym6_nested", "nonlinear4_nested"])
@pytest.mark.sweep(5)
def test_a_subnormal_float16_scale_loses_nothing(backend, kind):
    weight = sample(kind, 16, 128)
    for name in {"scales", "offsets"} & set(weight.named_tensors):
        weight.named_tensors[name].fill_(3 * 2.0**-24)
    x = torch.randn(2, 128).half()
    result = packed(backend, weight).multiply(x.to(DEVICE), wide=True)
    assert relative_error(result * 2**24, x.float() @ weight.decode().T * 2**24) < 1e-3


@ON_CARDS
@pytest.mark.parametrize(
    ("parts", "columns", "tokens"),
    [
        ([[("mxfp4", 20)]] * 3, 192, 21),
        ([[("nvfp4", 20)]] * 3, 64, 1),
        ([[("affine4_nested", 20)], [("affine4_nested", 8), ("sym5", 12)], [("affine4_nested", 20)]], 128, 5),
        # On a small card, one token splits these columns in two.
        ([[("mxfp4", 20)], [("int4", 20)], [("int4", 20)]], 1024, 1),
    ],
    ids=["mxfp4", "nvfp4", "mixed", "mixed and split"],
)
@pytest.mark.sweep(2)
def test_experts_of_any_kinds_need_no_host(backend, parts, columns, tokens):
    weights = [[sample(kind, rows, columns) for kind, rows in each] for each in parts]
    fused = [FusedWeight(tuple(WeightSegment(packed(backend, w), None, (0, 0)) for w in each)) for each in weights]
    values = torch.stack([torch.cat([weight.decode() for weight in each]) for each in weights])
    chosen, x = (torch.rand(tokens, 3) * torch.tensor([99, 1, 2])).topk(2).indices, torch.randn(tokens, columns).half()
    experts = backend.join_experts(fused)
    result = experts.multiply(x.to(DEVICE), Routes.of(chosen.to(DEVICE), 3))
    assert not experts.waits_for_host
    expected = torch.einsum("tcrk,tk->tcr", values[chosen], x.float()).flatten(0, 1)
    assert relative_error(result, expected) < TOLERANCES[HALF]
