"""Experts that are sent from the C kernels' panels must become, bit for bit, what the loader would have packed."""

from dataclasses import replace

import pytest
import torch

from qkernels import (
    CODECS,
    Arena,
    CpuBackend,
    ExpertSender,
    FusedWeight,
    Groups,
    RaggedGroups,
    Routes,
    WeightLayout,
    WeightSegment,
    aligned,
    load_backend,
)
from qkernels.reordering import learn_reorderings
from qkernels.samples import packed, random_weight, usual_layout
from tests.qkernels.conftest import make_interpreter_strict
from tests.ranks import DEVICE

CPU = torch.device("cpu")
# The first panel is short, and the last 64 columns are half a step of the Triton kernels.
ROWS, COLUMNS = 45, 320
LAYOUTS = {
    **{kind: usual_layout(kind, ROWS, COLUMNS, torch.float16) for kind in CODECS},
    "float32": WeightLayout("dense", ROWS, 70 * 8, torch.float32),
    "cut-in-a-group": WeightLayout("int4", ROWS, 192, torch.bfloat16, Groups(128, 64)),
    "ragged": WeightLayout("int3", ROWS, 64, torch.float16, RaggedGroups(3)),
    "tall": usual_layout("grid4", 600, 64, torch.float16),
}


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def card(request, monkeypatch, libraries):
    if request.param == "triton":
        pytest.importorskip("triton")
        if DEVICE == CPU:
            make_interpreter_strict(monkeypatch)
    return load_backend(request.param)


def as_bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


def filled(backend, layout, weight, memory):
    matrix = backend.allocate(layout, memory)
    matrix.write_rows(slice(0, layout.rows), weight)
    return matrix


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", LAYOUTS)
def test_reordering_gives_the_bits_that_the_backend_packs(library, card, name):
    torch.manual_seed(0)
    layout, cpu = LAYOUTS[name], CpuBackend(library)
    weight = random_weight(layout, CPU)
    sources, expected = packed(cpu, layout, weight).tensors, filled(card, layout, weight, DEVICE).tensors
    hows = learn_reorderings(
        layout, lambda each: cpu.allocate(each, CPU), lambda each: card.allocate(each, DEVICE), DEVICE
    )
    assert len(hows) == len(weight.named_tensors)
    for how, own in zip(hows, map(as_bytes, expected), strict=False):
        target, places = torch.zeros_like(own), torch.zeros(1, 2, dtype=torch.int64, device=DEVICE)
        card.reorder(target, as_bytes(sources[how.source]).to(DEVICE), places, how)
        assert torch.equal(target, own)


@pytest.mark.parametrize(("times_the_largest", "chunks"), [(1, 4), pytest.param(5, 1, marks=pytest.mark.slow)])
def test_sent_experts_multiply_as_resident_ones_do(card, times_the_largest, chunks):
    """They differ in their kinds, segments and column orders, and one is too short for panels."""
    torch.manual_seed(0)
    nf4, ragged = usual_layout("nf4", 32, 64, torch.float16), replace(LAYOUTS["ragged"], rows=16)
    plain, short = (WeightLayout("dense", rows, 64, torch.float16) for rows in (26, 6))
    parts = [[nf4], [nf4], [ragged, ragged], [plain, short], [nf4]]
    sizes = [[size for layout in own for size in layout.tensor_bytes] for own in parts]
    arena, in_ram, resident = Arena((size for own in sizes for size in own), CPU), [], []
    for own in parts:
        weights, orders = [random_weight(each, CPU) for each in own], torch.rand(len(own), 64).argsort().int()
        for experts, backend, memory in ((in_ram, CpuBackend(), arena), (resident, card, DEVICE)):
            segments = (
                WeightSegment(
                    filled(backend, layout, weight, memory),
                    order.to(CPU if memory is arena else DEVICE) if layout is ragged else None,
                    (0, 0),
                )
                for layout, weight, order in zip(own, weights, orders, strict=True)
            )
            experts.append(FusedWeight(tuple(segments)))
    sender = ExpertSender(in_ram, max(sum(map(aligned, own)) for own in sizes) * times_the_largest, card, DEVICE)
    sent = sender.join(in_ram)
    x, routes = torch.randn(9, 64).half().to(DEVICE), Routes.of(torch.rand(9, 5).topk(3).indices.to(DEVICE), 5)
    assert len(sent.chunks) == chunks
    assert torch.equal(sent.multiply(x, routes), card.join_experts(resident).multiply(x, routes))
