"""The cpu backend's one call for all experts. test_experts.py has the cases that every backend shares."""

import pytest
import torch

from qkernels import CpuBackend, FusedWeight, Routes, SigmoidRouter, WeightLayout, WeightSegment
from qkernels.cpu.panel_matrix import KERNEL_KINDS
from qkernels.experts import LoopedExperts
from qkernels.samples import packed, random_weight, usual_layout
from tests.models import relative_error

CPU = torch.device("cpu")


def segment_of(backend, kind, rows, dtype, columns=256, zeros=(0, 0), is_shuffled=False):
    layout = usual_layout(kind, rows, columns + sum(zeros), dtype)
    order = torch.randperm(columns, dtype=torch.int32) if is_shuffled else None
    return WeightSegment(packed(backend, layout, random_weight(layout, CPU)), order, zeros)


def assert_like_one_after_another(backend, experts, x, routes):
    joined = backend.join_experts(experts)
    assert not joined.waits_for_host
    for wide in (False, True):
        result, expected = (each.multiply(x, routes, wide) for each in (joined, LoopedExperts(experts)))
        assert result.dtype == expected.dtype
        assert relative_error(result, expected) < 2 * torch.finfo(result.dtype).eps + 1e-6


@pytest.mark.parametrize(("tokens", "active"), [(1, len(KERNEL_KINDS)), (3, 20), (70, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_kind_may_be_an_expert_beside_every_other(library, three_threads, dtype, tokens, active):
    torch.manual_seed(0)
    backend = CpuBackend(library)
    experts = [FusedWeight((segment_of(backend, kind, 83, dtype),)) for kind in KERNEL_KINDS]
    routes = Routes.of(torch.rand(tokens, len(experts)).topk(active).indices, len(experts))
    assert_like_one_after_another(backend, experts, torch.randn(tokens, 256).to(dtype), routes)


@pytest.mark.parametrize(("tokens", "rows_of_x"), [(1, 1), (1, 4), (2, 2), (3000, 3000)])
def test_experts_may_differ_in_their_segments_orders_and_padding(library, three_threads, tokens, rows_of_x):
    """Some segments can read one copy of a token, and others cannot. The most tokens take several waves."""
    torch.manual_seed(0)
    backend = CpuBackend(library)
    usual, shuffled = ("nf4", 16, (8, 20), False), ("nf4", 16, (8, 20), True)
    parts = [
        [usual, usual, ("dense", 3, (0, 0), False)],
        [shuffled, ("nf4", 0, (8, 20), False), ("int4", 19, (0, 28), True)],
        [("dense", 35, (0, 0), True)],
        [("nf4", 16, (28, 0), False), shuffled, ("dense", 3, (0, 0), False)],
    ]
    experts = [
        FusedWeight(tuple(segment_of(backend, kind, rows, torch.float16, 100, *rest) for kind, rows, *rest in own))
        for own in parts
    ]
    routes = Routes.of(torch.rand(tokens, 4).topk(4).indices, 4)
    assert_like_one_after_another(backend, experts, torch.randn(rows_of_x, 100).half(), routes)


@pytest.mark.parametrize("kind", ["dense", "nf4", "grid4"])
@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (32, 0)])
def test_a_rank_may_have_no_share_of_the_experts(cpu_backend, kind, rows, columns):
    matrix = cpu_backend.allocate(usual_layout(kind, rows, columns, torch.float16), CPU)
    joined = cpu_backend.join_experts([FusedWeight((WeightSegment(matrix, None, (0, 0)),))] * 3)
    result = joined.multiply(torch.ones(4, columns).half(), Routes.of(torch.tensor([[0, 2], [2, 1]]), 3))
    assert not joined.waits_for_host
    assert torch.equal(result, torch.zeros(4, rows).half())


@pytest.mark.parametrize(("rows", "columns"), [(1, 2048), (6, 64), (40, 101)])
def test_a_dense_matrix_may_be_too_short_or_too_odd_for_panels(library, dtype, rows, columns):
    torch.manual_seed(0)
    layout = WeightLayout("dense", rows, columns, dtype)
    weight = random_weight(layout, CPU)
    matrix = packed(CpuBackend(library), layout, weight)
    for x in torch.randn(13, columns).to(dtype).split([4, 9]):
        assert relative_error(matrix.multiply(x, wide=True), x.float() @ weight.decode().T) < 1e-5
    assert torch.equal(matrix.read_rows(torch.tensor([rows - 1])), weight.decode()[-1:])


def test_a_mixture_of_experts_is_replayed_from_c_alone(cpu_backend):
    torch.manual_seed(0)
    x, results, chooser = torch.randn(2, 256).half(), [], SigmoidRouter(torch.zeros(6), 3, 2)
    router = segment_of(cpu_backend, "dense", 6, x.dtype).matrix
    gate_up, down = (
        cpu_backend.join_experts([FusedWeight((segment_of(cpu_backend, "nf4", rows, x.dtype),)) for _ in range(6)])
        for rows in (512, 256)
    )

    def step():
        scores = router.multiply(x, wide=True)
        routes = cpu_backend.route(cpu_backend.preferences(scores, chooser), 2)
        each = down.multiply(cpu_backend.gate(gate_up.multiply(x, routes), "silu"), routes)
        results.append(cpu_backend.combine(each, scores, routes, normalized=True, sigmoid=True))

    replay = cpu_backend.capture(step)
    assert len(replay.__self__._steps) == 1
    x.normal_()
    replay(), step()
    assert torch.equal(*results)
