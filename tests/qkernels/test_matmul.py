from unittest import mock

import pytest
import torch

from qkernels import (
    WHOLE_ROW,
    Block,
    CpuBackend,
    DenseWeight,
    FusedWeight,
    Groups,
    Routes,
    WeightLayout,
    WeightSegment,
)
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.weights import LEVELS, random_grid, random_weight, weight_of
from tests.ranks import DEVICE


def packed(backend, weight):
    layout = WeightLayout(weight.kind, *weight.shape, weight.scales.dtype, weight.groups)
    matrix = backend.allocate(layout, DEVICE)
    # One band lies together, and the other is scattered.
    scattered = torch.arange(layout.rows - 1, 6, -1)
    matrix.write_rows(slice(0, 7), weight.slice_rows(slice(0, 7)))
    matrix.write_rows(scattered.to(DEVICE), weight.slice_rows(scattered))
    assert sum(tensor.nbytes for tensor in matrix.tensors) == layout.nbytes
    return matrix


def tolerance(backend, kind, dtype):
    """The C kernels round the 16-bit input of a narrow grid to 8 bits. test_cpu_grid.py bounds that more closely."""
    rounds = isinstance(backend, CpuBackend) and dtype != torch.float32 and kind in ("grid2", "grid3", "grid4", "grid5")
    return TOLERANCES[dtype] + 1e-2 * rounds


def assert_multiplies(backend, weight, values, dtype, tokens):
    x = torch.randn(tokens, values.shape[1]).to(dtype)
    padded = torch.nn.functional.pad(x, (0, weight.columns - values.shape[1]))
    result = packed(backend, weight).multiply(padded.to(DEVICE))
    assert result.dtype == dtype
    assert relative_error(result, x.float() @ values.T) < tolerance(backend, getattr(weight, "kind", "dense"), dtype)


@pytest.mark.parametrize("tokens", [1, 3, 67])
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "group_size"),
    [
        ("fp8", 35, 576, WHOLE_ROW),
        ("nf4", 131, 128, 64),
        ("nf4", 19, 81, 1),
        ("int4", 19, 192, 128),
        ("int8", 17, 96, 32),
    ],
)
@pytest.mark.sweep(2, of="triton")
def test_matmul_is_that_of_the_decoded_weight(backend, dtype, kind, rows, columns, group_size, tokens):
    torch.manual_seed(0)
    weight, values = random_weight(kind, rows, columns, group_size)
    assert_multiplies(backend, weight.slice_columns(range(columns + -columns % 64)), values, dtype, tokens)


@pytest.mark.parametrize(("tokens", "rows", "wide"), [(1, 48, False), (3, 83, True), (9, 600, False), (2, 5, False)])
@pytest.mark.sweep(3, of="triton")
def test_a_thin_matrix_adds_its_product_once_to_each_row(backend, dtype, tokens, rows, wide):
    torch.manual_seed(0)
    values, outer = torch.randn(rows, 24).to(dtype), torch.float32 if wide else dtype
    # The blocks meet inside a panel.
    blocks = Block(range(rows // 2), range(8)), Block(range(rows // 2, rows - 1), range(8, 24))
    values[rows // 2 :, :8] = values[: rows // 2, 8:] = values[-1] = 0
    x, before = torch.randn(tokens, 24).to(outer), torch.randn(tokens, rows).to(outer)
    matrix, result = backend.allocate(WeightLayout("dense", rows, 24, dtype), DEVICE), before.to(DEVICE, copy=True)
    matrix.write_rows(slice(0, rows), DenseWeight(values.to(DEVICE)))
    matrix.add_product(result, x.to(DEVICE), blocks)
    assert relative_error(result, before.float() + x.float() @ values.float().T) < TOLERANCES[outer]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("kind", "group_size"),
    [("fp8", 128), ("fp8", 16), ("int4", WHOLE_ROW), ("int4", 96), ("int4", 48), ("int4", 10), ("int8", 192)],
)
def test_a_shard_may_begin_inside_a_group_of_any_size(backend, kind, group_size, tokens):
    torch.manual_seed(0)
    weight, values = random_weight(kind, 17, 200, group_size)
    assert_multiplies(backend, weight.slice_columns(range(64, 256)), values[:, 64:], torch.float16, tokens)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_groups_may_be_ragged(backend, dtype, kind, tokens):
    torch.manual_seed(0)
    weight, values = random_weight(kind, 17, 512, 32)
    columns = torch.randperm(448)[:90].sort().values
    assert_multiplies(
        backend, weight.take_columns(columns).slice_columns(range(128)), values[:, columns], dtype, tokens
    )


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(("kind", "group_size", "tiles"), [("int4", 128, 26), ("nf4", 64, 17), ("fp8", WHOLE_ROW, 18)])
@pytest.mark.sweep(5, of="triton")
def test_a_narrow_shard_is_split_by_columns(backend, kind, group_size, tiles, tokens):
    torch.manual_seed(0)
    assert_multiplies(backend, *random_weight(kind, 17, 64 * tiles, group_size), torch.float16, tokens)


@pytest.mark.parametrize("wide", [False, True])
def test_many_tokens_meet_one_bounded_band_after_another(backend, monkeypatch, wide):
    monkeypatch.setattr("qkernels.reference._DECODED_WEIGHTS", 64 * 64)
    if type(backend).__name__ == "TritonBackend":
        monkeypatch.setattr("qkernels.triton.tiled_matrix.band_bytes", lambda arch: 1)
    torch.manual_seed(0)
    (weight, values), x = random_weight("int4", 150, 64, 64), torch.randn(130, 64).half()
    assert relative_error(packed(backend, weight).multiply(x.to(DEVICE), wide), x.float() @ values.T) < 2e-3


@pytest.mark.parametrize("kind", LEVELS)
def test_every_code_decodes_exactly_in_every_place(backend, dtype, kind):
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(64)) % 256
    if len(LEVELS[kind]) == 16:  # every byte, since two codes may be decoded together
        codes = torch.stack([codes[:, :32] >> 4, codes[:, :32] & 15], dim=2).flatten(1)
    elif kind == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
    zeros = (torch.arange(256) * 7 % len(LEVELS[kind])).byte()[:, None] if kind.startswith("int") else None
    weight, values = weight_of(kind, codes.byte(), torch.ones(256, 1), zeros, Groups(64))
    decoded = packed(backend, weight).multiply(torch.eye(64, dtype=dtype, device=DEVICE)).T.cpu()
    if kind == "nf4" and dtype != torch.float32 and isinstance(backend, CpuBackend):
        values = (values * 2048).round() / 2048
    assert torch.equal(decoded, values.to(dtype))


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_wide_result_may_exceed_float16(backend, tokens):
    torch.manual_seed(0)
    weight, values = random_weight("int4", 17, 128, 64)
    dense = backend.allocate(WeightLayout("dense", 17, 128, torch.float16), DEVICE)
    dense.write_rows(slice(0, 17), DenseWeight(values))
    x = (values[:tokens].sign() * 3e4).half()
    for matrix in (packed(backend, weight), dense):
        result = matrix.multiply(x.to(DEVICE), wide=True)
        assert result.max() > 1e5
        assert relative_error(result, x.float() @ values.T) < 1e-3


@pytest.mark.parametrize("kind", LEVELS)
def test_rows_are_read_back_from_the_packed_matrix(backend, kind):
    weight, values = random_weight(kind, 70, 192, 64)
    rows = torch.tensor([69, 0, 7, 7], dtype=torch.int32)
    assert torch.equal(packed(backend, weight).read_rows(rows.to(DEVICE)).cpu(), values[rows])


@pytest.mark.parametrize(("tokens", "wide"), [(1, False), (3, True), (130, False), (0, False)])
@pytest.mark.sweep(3, of="triton")
def test_segments_of_several_formats_give_one_result(backend, tokens, wide):
    torch.manual_seed(0)
    # On a small card, few tokens split these columns in two.
    columns = 1024 if tokens < 4 else 64
    pieces = [
        random_weight("int4", 19, columns, 128),
        random_grid(3, 17, columns),
        random_weight("fp8", 9, columns, 64),
    ]
    fused = FusedWeight(tuple(WeightSegment(packed(backend, weight), None, (0, 4)) for weight, _ in pieces))
    x, values = torch.randn(tokens, columns - 4).half(), torch.cat([values for _, values in pieces])
    with mock.patch("torch.cat", wraps=torch.cat) as joining:
        result = fused.multiply(x.to(DEVICE), wide)
    assert not (joining.called and type(backend).__name__ == "TritonBackend")
    assert (result.shape, result.dtype) == ((tokens, 45), torch.float32 if wide else torch.float16)
    assert not tokens or relative_error(result, x.float() @ values[:, :-4].T) < tolerance(backend, "grid3", x.dtype)


@pytest.mark.parametrize("kind", ["dense", *LEVELS])
@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (5, 0)])
def test_an_empty_shard_gives_zeros(backend, kind, rows, columns):
    matrix = backend.allocate(WeightLayout(kind, rows, columns, torch.float32), DEVICE)
    assert torch.equal(matrix.multiply(torch.ones(2, columns, device=DEVICE)).cpu(), torch.zeros(2, rows))


@pytest.mark.parametrize(
    ("kind", "rows", "columns", "group_size", "tokens"),
    [
        ("int4", 131, 256, 128, 32),
        ("int4", 9, 1024, 128, 5),
        ("int4", 70, 192, WHOLE_ROW, 2),
        ("int4", 70, 128, 32, 11),
        ("int4", 19, 64, 16, 8),
        ("nf4", 128, 128, 64, 16),
        ("fp8", 65, 128, WHOLE_ROW, 41),
        ("fp8", 19, 256, 128, 9),
        ("int8", 70, 128, 32, 17),
    ],
)
def test_a_t4_multiplies_on_its_tensor_cores(t4, kind, rows, columns, group_size, tokens):
    torch.manual_seed(0)
    assert_multiplies(t4, *random_weight(kind, rows, columns, group_size), torch.float16, tokens)


def test_a_t4_sums_in_float32_from_an_input_at_any_address(t4):
    torch.manual_seed(0)
    weight, values = random_weight("int8", 17, 256, 128, torch.float32)
    x = (torch.randn(1 + 3 * 192) * 1e4).half().to(DEVICE)[1:].view(3, 192)
    result = packed(t4, weight.slice_columns(range(64, 256))).multiply(x, wide=True)
    assert relative_error(result, x.cpu().float() @ values[:, 64:].T) < 1e-5


def test_a_t4_multiplies_experts_on_its_tensor_cores(t4):
    torch.manual_seed(0)
    weights, values = zip(*(random_weight("int4", 70, 128, 128) for _ in range(3)), strict=True)
    all_experts = t4.join_experts(
        [FusedWeight((WeightSegment(packed(t4, weight), None, (0, 0)),)) for weight in weights]
    )
    # Two experts have more than a block of tokens, and one has none.
    chosen, x = torch.tensor([[2, 0], [0, 2]]).repeat(10, 1)[:19], torch.randn(19, 128).half()
    result = all_experts.multiply(x.to(DEVICE), Routes.of(chosen.to(DEVICE), 3))
    expected = torch.einsum("tcrk,tk->tcr", torch.stack(values)[chosen], x.float())
    assert relative_error(result, expected.flatten(0, 1)) < 2e-3
