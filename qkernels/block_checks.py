"""The cases of `check_kernels` for the blocks that only some families have."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .backend import Backend, ClampedSwiglu, HeadPlaces, Norm, Rotation
from .block_samples import LatentShape, delta_step, latent_step
from .cache import AttentionShape, CacheKind, CacheLayout
from .delta import DeltaShape
from .experts import ExpertBias, SigmoidRouter
from .samples import random_cache, scattered_batch


def _delta_rule(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    projected, rates, rule, state, batch = delta_step(DeltaShape(2, 2, 128, 128, 4), [1, 3, 70], dtype, device)
    return [backend.delta_rule(projected, rates, rule, state, batch), *state.tensors]


def _latents(kind: CacheKind, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    step = latent_step(LatentShape(20, 64, 64, 512, 64), kind, [300, 40], [1, 5], dtype, device)
    return [backend.latent_attention(*step)]


def _wide_heads(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Gemma 4's global layers, whose values start from their keys, with gpt-oss's sinks."""
    cache, batch = (
        random_cache(CacheLayout("plain", 1, 512, dtype), 22, device),
        scattered_batch([300, 40], [1, 5], device),
    )
    qkv, angles = torch.randn(6, 9, 512, dtype=dtype, device=device), torch.randn(6, 64, device=device)
    norm, rotation = Norm(torch.rand(512, device=device), 1e-6), Rotation(angles.cos(), angles.sin())
    queries = backend.rotate_and_cache(qkv, (norm, norm), rotation, cache, batch.slots, HeadPlaces(8, 1, 8, 8, 1e-6))
    sinks = torch.arange(8.0, device=device)
    return [queries, backend.attend(queries, cache, batch, AttentionShape(8, 0, 0.1, None), sinks)]


def _routers(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """DeepSeek-V3's router, with gpt-oss's gate and biases."""
    scores, router = torch.randn(40, 64, device=device), SigmoidRouter(torch.rand(64, device=device), 8, 4)
    routes = backend.route(backend.preferences(scores, router), 4)
    gate_up, bias = 4 * torch.randn(160, 256, dtype=dtype, device=device), torch.randn(64, 256, device=device)
    results = backend.gate(gate_up, ClampedSwiglu(1.702, 7.0), bias=ExpertBias(bias, routes.chosen.view(-1)))
    total = backend.combine(results, scores, routes, True, True, router.bias, bias[:, :128].contiguous())
    return [routes.counts, results, total]


BLOCK_CASES: dict[str, Callable[[Backend, torch.device, torch.dtype], list[Tensor]]] = {
    "delta rule": _delta_rule,
    "latent attention, plain cache": partial(_latents, "plain"),
    "latent attention, int8 cache": partial(_latents, "int8"),
    "heads of 512 and sinks": _wide_heads,
    "sigmoid router and biased experts": _routers,
}
