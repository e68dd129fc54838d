"""Checks each kernel of a backend against the reference, on the device that will run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .backend import Backend, Norm, Rotation
from .block_checks import BLOCK_CASES
from .cache import AttentionShape, CacheKind, CacheLayout
from .codecs import GRID_KINDS, WeightKind
from .fused_weight import FusedWeight, WeightSegment
from .groups import Groups, RaggedGroups
from .hadamard import InputTransform
from .reference import TorchBackend
from .samples import packed, random_cache, random_weight, scattered_batch, usual_layout
from .sampling import SamplingSettings
from .weights import WeightLayout

# These are relative to the largest value. They allow for a key that rounds to the neighbouring FP8 code.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
# Each kernel takes a card seconds to compile, so one grid stands for all, and Q4_K and Q6_K for GGUF's blocks.
_MATMUL_KINDS: tuple[WeightKind, ...] = ("dense", "fp8", "nf4", "int4", "int8", "grid5")
_BLOCK_KINDS: tuple[WeightKind, ...] = ("affine4_nested", "sym6_nested")
_EXPERT_KINDS: tuple[WeightKind, ...] = ("dense", "int4", "grid3", "mxfp4")
# The pairs write and read every width, as keys and as values.
_CACHE_KINDS: tuple[CacheKind, ...] = ("plain", "fp8", "fp8_e5m2", "int8,int4", "int6,int8", "int4,int6")


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    error: float  # relative to the largest value
    tolerance: float
    is_replayed: bool

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def check_kernels(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    cases: dict[str, Callable[[Backend, torch.device, torch.dtype], list[Tensor]]] = {
        **{f"{kind} matmul": partial(_matmul, kind) for kind in _MATMUL_KINDS + _BLOCK_KINDS},
        "small and ragged groups": _odd_groups,
        "grids of every width": _grid_widths,
        **{f"{kind} experts": partial(_experts, kind) for kind in _EXPERT_KINDS},
        **{f"attention, {kind} cache": partial(_attention, kind) for kind in _CACHE_KINDS},
        **BLOCK_CASES,
        "sampling": _sampling,
        "norm and gate": _norm_and_gate,
        "rotated inputs": _rotated_inputs,
        "a replayed step": (replayed := partial(_norm_and_gate, replays=True)),
    }
    for name, case in cases.items():
        results = []
        for each in (backend, TorchBackend()):
            torch.manual_seed(0)
            results.append([result.float() for result in case(each, device, dtype)])
        errors = [(own - right).abs().max() / right.abs().max() for own, right in zip(*results, strict=True)]
        yield Check(name, float(torch.stack(errors).max()), _TOLERANCES[dtype], case is replayed)


def _matmul(kind: WeightKind, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    layout = usual_layout(kind, 136, 1024, dtype)
    # On a GPU, each token count uses another tile width.
    token_counts = (1, 13, 30, 50, 130, 600) if device.type == "cuda" else (1, 13)
    matrix = packed(backend, layout, random_weight(layout, device))
    inputs = [torch.randn(tokens, 1024, dtype=dtype, device=device) for tokens in token_counts]
    return [matrix.read_rows(torch.tensor([135, 0], dtype=torch.int32, device=device)), *map(matrix.multiply, inputs)]


def _odd_groups(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    results = []
    for groups in (Groups(32), RaggedGroups(5)):
        layout = WeightLayout("int4", 136, 256, dtype, groups)
        matrix = packed(backend, layout, random_weight(layout, device))
        results += [matrix.multiply(torch.randn(tokens, 256, dtype=dtype, device=device)) for tokens in (1, 13)]
    return results


def _grid_widths(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Every width is read back. Those with code of their own in bfloat16 are also multiplied, as one fused weight."""
    layouts = {bits: usual_layout(kind, 136, 192, dtype) for bits, kind in GRID_KINDS.items()}
    matrices = {bits: packed(backend, layout, random_weight(layout, device)) for bits, layout in layouts.items()}
    fused = FusedWeight(tuple(WeightSegment(matrices[bits], None, (0, 0)) for bits in (2, 8)))
    rows, x = torch.tensor([135, 0], dtype=torch.int32, device=device), torch.randn(13, 192, dtype=dtype, device=device)
    return [fused.multiply(x), *(matrix.read_rows(rows) for matrix in matrices.values())]


def _experts(kind: WeightKind, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    layout, fused = usual_layout(kind, 136, 256, dtype), []
    for _ in range(4):
        order = torch.randperm(256, dtype=torch.int32, device=device) if kind == "int4" else None
        fused.append(
            FusedWeight((WeightSegment(packed(backend, layout, random_weight(layout, device)), order, (0, 0)),))
        )
    experts, results = backend.join_experts(fused), []
    for tokens in (1, 13):
        x, scores = (torch.randn(tokens, width, dtype=dtype, device=device) for width in (256, 4))
        routes = backend.route(scores, 2)
        results.append(backend.combine(experts.multiply(x, routes), scores, routes, normalized=True))
    return results


def _sampling(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return the tokens as one-hot rows, so that a different token counts as a large error."""
    logits = 4 * torch.randn(4, 9000, dtype=dtype, device=device)
    settings = [(0.0, 0, 1.0, 0.0), (0.8, 0, 0.9, 0.0), (1.5, 40, 0.95, 0.0), (1.0, 0, 1.0, 0.05)]
    tokens = backend.sample(logits, [SamplingSettings(*each, draw=0.6) for each in settings])
    return [tokens[:, None] == torch.arange(9000, device=device)]


def _attention(kind: CacheKind, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    cache = random_cache(CacheLayout(kind, 2, 128, dtype), 24, device)
    batch, angles = scattered_batch([300, 70], [1, 20], device), torch.randn(21, 64, device=device)
    qkv = torch.randn(21, 12, 128, dtype=dtype, device=device)
    # The plain cache also covers Gemma's features: head norms, a sliding window and a soft cap.
    norm = Norm(torch.rand(128, device=device), 1e-6)
    norms, window, soft_cap = ((norm, norm), 200, 5.0) if kind == "plain" else (None, None, None)
    queries = backend.rotate_and_cache(qkv, norms, Rotation(angles.cos(), angles.sin()), cache, batch.slots)
    return [queries, backend.attend(queries, cache, batch, AttentionShape(4, 0, 128**-0.5, window, soft_cap))]


def _rotated_inputs(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    hidden, factors = torch.randn(3, 1000, device=device), torch.rand(2, 1024, device=device) + 0.5
    norm, experts = Norm(torch.randn(1000, device=device), 1e-6), torch.tensor([1, 0, 1], device=device).int()
    return [
        backend.rms_norm(hidden, norm, dtype, then=InputTransform(factors[0])),
        backend.gate(hidden.repeat(1, 2).to(dtype), "silu", then=InputTransform(factors, 16, experts)),
        backend.transform(hidden.to(dtype), InputTransform(factors[1], 8)),
    ]


def _norm_and_gate(backend: Backend, device: torch.device, dtype: torch.dtype, replays: bool = False) -> list[Tensor]:
    hidden, update = torch.randn(2, 3, 1000, device=device)
    norm, result = Norm(torch.randn(1000, device=device), 1e-6), torch.empty(3, 500, device=device)

    def step() -> None:
        result.copy_(backend.gate(backend.rms_norm(hidden, norm, dtype, update), "silu"))

    replay = backend.capture(step) if replays else step
    update.normal_()
    replay()
    return [hidden, result]
