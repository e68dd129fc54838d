"""Each kernel of a backend against the reference, on the device that will run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from .backend import Backend, Norm, Rotation
from .cache import AttentionShape, CacheKind, CacheLayout
from .experts import Routes
from .reference import TorchBackend
from .samples import packed, random_cache, random_weight, scattered_batch, usual_layout
from .stack import Block, Stack
from .weights import WeightKind

# Of the largest value. A rounded key may get the neighbouring FP8 code, which attention then shows.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_KINDS: tuple[WeightKind, ...] = ("dense", "fp8", "nf4", "int4", "int8")


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    error: float  # relative to the largest value
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def check_kernels(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    cases: dict[str, Callable[[Backend, torch.device, torch.dtype], list[Tensor]]] = {
        **{f"{kind} matmul": partial(_matmul, kind) for kind in _KINDS},
        "experts": _experts,
        **{f"attention, {kind} cache": partial(_attention, kind) for kind in get_args(CacheKind)},
        "norm and gate, replayed": _replayed,
    }
    for name, case in cases.items():
        results = []
        for each in (backend, TorchBackend()):
            torch.manual_seed(0)
            results.append([result.float() for result in case(each, device, dtype)])
        errors = [(own - right).abs().max() / right.abs().max() for own, right in zip(*results, strict=True)]
        yield Check(name, float(torch.stack(errors).max()), _TOLERANCES[dtype])


def _matmul(kind: WeightKind, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    layout = usual_layout(kind, 136, 1024, dtype)
    matrix = packed(backend, layout, random_weight(layout, device))
    return [matrix.multiply(torch.randn(tokens, 1024, dtype=dtype, device=device)) for tokens in (1, 13, 130)]


def _experts(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    layout = usual_layout("int4", 136, 256, dtype)
    matrices = [packed(backend, layout, random_weight(layout, device)) for _ in range(4)]
    bank = backend.bank([Stack((Block(matrix, None, (0, 0)),)) for matrix in matrices])
    inputs = [torch.randn(tokens, 256, dtype=dtype, device=device) for tokens in (1, 13)]
    return [bank.multiply(x, Routes.of(torch.rand(len(x), 4, device=device).topk(2).indices, 4)) for x in inputs]


def _attention(kind: CacheKind, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    cache = random_cache(CacheLayout(kind, 2, 128, dtype), 24, device)
    batch, angles = scattered_batch([300, 70], [1, 20], device), torch.randn(21, 64, device=device)
    qkv = torch.randn(21, 12, 128, dtype=dtype, device=device)
    queries = backend.rotate_and_cache(qkv, None, Rotation(angles.cos(), angles.sin()), cache, batch.slots)
    return [queries, backend.attend(queries, cache, batch, AttentionShape(4, 0, 128**-0.5, None))]


def _replayed(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    hidden, update = torch.randn(2, 3, 1000, device=device)
    norm, result = Norm(torch.randn(1000, device=device), 1e-6), torch.empty(3, 500, device=device)

    def step() -> None:
        result.copy_(backend.gate(backend.rms_norm(hidden, norm, dtype, update), "silu"))

    replay = backend.record(step)
    update.normal_()
    replay()
    return [hidden, result]
