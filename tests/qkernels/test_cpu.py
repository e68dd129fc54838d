"""What only the cpu backend has. Its kernels are also in the tests of every backend."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qkernels import WHOLE_ROW, CpuBackend, DenseWeight, Norm, WeightLayout, quantize
from qkernels.cpu import library as library_module
from qkernels.cpu import quantizers
from qkernels.cpu.checksum import sources_checksum
from qkernels.cpu.library import UnavailableError
from tests.models import relative_error
from tests.processes import ROOT
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.weights import LEVELS, random_weight

CPU = torch.device("cpu")


def matrix_of(backend, kind, rows, columns, group_size, dtype):
    if kind == "dense":
        weight = DenseWeight(torch.randn(rows, columns).to(dtype))
        layout, values = WeightLayout(kind, rows, columns, dtype), weight.decode()
    else:
        weight, values = random_weight(kind, rows, columns, group_size, dtype)
        layout = WeightLayout(kind, rows, columns, dtype, weight.groups)
    matrix = backend.allocate(layout, CPU)
    # Whole panels are packed at once, but not the last, whose rows are out of order.
    order = torch.tensor([*range(rows - 2), rows - 1, rows - 2])
    matrix.write_rows(order, weight.slice_rows(order))
    return matrix, values


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["dense", *LEVELS]),
    rows=st.integers(16, 200),
    tiles=st.integers(1, 20),
    group_size=st.sampled_from([8, 32, 64, 96, 128, WHOLE_ROW]),
    tokens=st.sampled_from([1, 1, 2, 3, 7, 8, 9, 23, 550]),
    dtype=st.sampled_from(list(TOLERANCES)),
)
def test_any_shape_is_multiplied_and_read_back(library, three_threads, kind, rows, tiles, group_size, tokens, dtype):
    torch.manual_seed(0)
    columns = 64 * tiles - 24 * (kind == "dense")
    matrix, values = matrix_of(CpuBackend(library), kind, rows, columns, group_size, dtype)
    x, wanted = torch.randn(tokens, columns).to(dtype), torch.randint(rows, (3,), dtype=torch.int32)
    is_exact = dtype == torch.float32 or kind in ("dense", "fp8")
    assert relative_error(matrix.multiply(x, wide=True), x.float() @ values.T) < (1e-5 if is_exact else 1e-3)
    assert torch.equal(matrix.read_rows(wanted), values[wanted])


@pytest.mark.parametrize("kind", ["nf4", "int4", "int8"])
@pytest.mark.parametrize("copies", [1, 3], ids=["in registers", "in a tile"])
def test_the_largest_integer_products_do_not_overflow_and_a_nan_is_not_lost(library, kind, copies):
    weight, _ = random_weight(kind, 16, 64, 64)
    weight.codes[:8], weight.codes[8:] = 255, 0
    matrix = CpuBackend(library).allocate(WeightLayout(kind, 16, 64, torch.float16, weight.groups), CPU)
    matrix.write_rows(slice(0, 16), weight)
    x = torch.tensor([[3e30], [-1], [0], [1], [1]]).tile(1, 64).bfloat16()
    x[3, 5], x[4, 60] = torch.nan, torch.inf
    result = matrix.multiply(x.tile(copies, 1), wide=True)[:5]
    torch.testing.assert_close(
        result[:3] / x[:3, :1].abs().clamp(min=1), x[:3].float().sign() @ weight.decode().T, atol=1e-3, rtol=1e-3
    )
    assert not result[3:].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_read_and_its_neighbours_are_rounded_as_pytorch_does(library, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    matrix = CpuBackend(library).allocate(WeightLayout("dense", 16, 4096, dtype), CPU)
    matrix.write_rows(slice(0, 16), DenseWeight(values.view(16, -1)))
    read = matrix.read_rows(torch.arange(16)).flatten()
    torch.testing.assert_close(read, values.float(), rtol=0, atol=0, equal_nan=True)

    ties = read / 2 + read.roll(1) / 2
    weights = torch.cat([read, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), read * 2])
    rounded = CpuBackend(library).rms_norm(torch.ones(1, len(weights)), Norm(weights, 0.0), dtype)
    torch.testing.assert_close(rounded[0], weights.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quantizer", [quantize.quantize_fp8, quantize.quantize_nf4])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_c_quantizers_give_the_bits_of_pytorchs(library, monkeypatch, quantizer, dtype):
    torch.manual_seed(0)
    values = (torch.randn(64, 1001) * torch.logspace(-44, 4, 64)[:, None]).to(dtype)
    monkeypatch.setattr(quantizers, "Library", lambda: library)
    in_c = quantizer(values)
    monkeypatch.setattr(quantizers, "why_unavailable", lambda: "it is to be compared")
    assert all(map(torch.equal, in_c.tensors, quantizer(values).tensors))


def test_a_replay_repeats_kernels_and_pytorch_calls_in_memory_that_does_not_grow_with_the_layers(cpu_backend):
    torch.manual_seed(0)
    (matrix, _), (tiny, _) = (matrix_of(cpu_backend, "nf4", rows, 64, 64, torch.float16) for rows in (64, 3))
    source, result, norm, addresses = torch.randn(2, 64), torch.empty(2, 3), Norm(torch.ones(64), 1e-6), set()

    def step():
        x = source * 2
        for _ in range(20):
            x = matrix.multiply(cpu_backend.rms_norm(x, norm, torch.float32))
            addresses.add(x.data_ptr())
            x = (x / x.abs().amax(dim=1, keepdim=True)).flip(1)
            addresses.add(x.data_ptr())
        x += source.aminmax().max
        result[:] = tiny.multiply(x.index_select(1, torch.arange(63, -1, -1)))

    replay = cpu_backend.capture(step)
    assert len(addresses) <= 6
    source.normal_()
    step()
    expected = result.clone()
    result.zero_()
    replay()
    assert torch.equal(result, expected)


def test_all_ranks_get_the_same_sum_round_after_round(cpu_backend):
    room = torch.zeros(3 * cpu_backend.mailbox_bytes + 128, dtype=torch.uint8)
    mailboxes, shares = (
        room[-room.data_ptr() % 128 :],
        [torch.randn(3, length).bfloat16() for length in (5, 100_001, 64) * 5],
    )

    def run(rank):
        return [cpu_backend.all_reduce(each[rank], mailboxes, rank, 3) for each in shares]

    with ThreadPoolExecutor(3) as threads:
        for sums in threads.map(run, range(3)):
            assert all(torch.equal(own, a.float() + b + c) for own, (a, b, c) in zip(sums, shares, strict=True))


def test_a_change_to_any_c_file_changes_the_checksum(tmp_path):
    folder = shutil.copytree(ROOT / "qkernels/cpu/c", tmp_path / "c")
    (folder / "._matmul.h").write_text("left by an editor")
    checksums, paths = {sources_checksum(folder)}, list(folder.glob("[a-z]*"))
    assert checksums == {sources_checksum()}
    for path in paths:
        path.write_text(path.read_text() + "\n")
        checksums.add(sources_checksum(folder))
    assert len(checksums) == 1 + len(paths)


@pytest.mark.parametrize("kind", ["dense", *LEVELS])
def test_no_tokens_give_no_rows(cpu_backend, kind):
    matrix, _ = matrix_of(cpu_backend, kind, 17, 64, 64, torch.float32)
    assert matrix.multiply(torch.empty(0, 64)).shape == (0, 17)


def test_a_missing_damaged_or_stale_library_is_explained(cpu_backend, monkeypatch, tmp_path):
    damaged, built = tmp_path / "_kernels.so", list(library_module._built_files())
    damaged.write_text("not a library")
    monkeypatch.setattr(library_module, "sources_checksum", lambda: -1)
    for files, reason in (([], "needs a C compiler"), ([damaged], "cannot be loaded"), (built, "another version")):
        monkeypatch.setattr(library_module, "_built_files", files.copy)
        with pytest.raises(UnavailableError, match=reason):
            library_module._load.__wrapped__()


@pytest.mark.parametrize("tokens", range(2, 7))
def test_a_draft_is_multiplied_by_bfloat16_weights_as_its_tokens_are_alone(library, tokens):
    backend, layout = CpuBackend(library), WeightLayout("dense", 64, 512, torch.bfloat16)
    matrix, x = backend.allocate(layout, torch.device("cpu")), torch.randn(tokens, 512).bfloat16()
    matrix.write_rows(slice(0, 64), DenseWeight(torch.randn(64, 512).bfloat16()))
    assert torch.equal(matrix.multiply(x, True), torch.cat([matrix.multiply(row[None], True) for row in x]))
