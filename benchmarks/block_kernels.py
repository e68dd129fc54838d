"""The cases of `benchmarks.kernels` for the blocks that only some families have, at those families' sizes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from qkernels import (
    AttentionShape,
    Backend,
    CacheKind,
    CacheLayout,
    ClampedSwiglu,
    DeltaRule,
    DeltaShape,
    ExpertBias,
    HeadPlaces,
    LatentAttention,
    Norm,
    PagedBatch,
    Rotation,
    SigmoidRouter,
    StateBatch,
)

Case = tuple[str, Callable[[Backend], object]]
_META, _TOKENS = torch.device("meta"), 2048


def block_cases(usual: torch.dtype, everything: bool) -> Iterator[Case]:
    def name(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    kinds: list[CacheKind] = ["plain", "fp8", "int8,int6"]
    caches: list[tuple[CacheKind, torch.dtype]] = [("fp8", usual)]
    if everything:
        caches = [*((kind, usual) for kind in kinds), ("plain", torch.float32)]
    for kind, dtype in caches:
        yield f"{kind} cache {name(dtype)} 8x512", partial(_wide_heads, kind, dtype)
        yield f"{kind} latents {name(dtype)} 20x512", partial(_latents, kind, dtype)
    for dtype, group in [(usual, 3), (torch.float16, 2)][: 2 if everything else 1]:
        yield f"delta rule {name(dtype)} 16x{group}", partial(_delta_rule, dtype, group)
    yield f"sinks {name(usual)} 8x64", partial(_sinks, usual)
    yield f"sigmoid router {name(usual)}", partial(_sigmoid_router, usual)


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _indices(*sizes: int) -> list[torch.Tensor]:
    return [_empty(size, dtype=torch.int32) for size in sizes]


def _paged_batch() -> PagedBatch:
    """Return a step that decodes one sequence and prefills another."""
    slots, starts, lengths, pages, firsts = _indices(_TOKENS, 3, 2, 16384, 2)
    return PagedBatch(slots, starts, lengths, pages, firsts, 1, _TOKENS - 1)


def _wide_heads(kind: CacheKind, dtype: torch.dtype, backend: Backend) -> None:
    """A global layer of Gemma 4."""
    cache, norm, batch = CacheLayout(kind, 4, 512, dtype).empty(1 << 20, _META), Norm(_empty(512), 1e-6), _paged_batch()
    qkv, factors, places = _empty(_TOKENS, 36, 512, dtype=dtype), _empty(_TOKENS, 256), HeadPlaces(32, 1, 32, 32, 1e-6)
    rotation = Rotation(factors, factors, _empty(_TOKENS))
    queries = backend.rotate_and_cache(qkv, (norm, norm), rotation, cache, batch.slots, places)
    backend.attend(queries, cache, batch, AttentionShape(8, 0, 1.0, None))


def _latents(kind: CacheKind, dtype: torch.dtype, backend: Backend) -> None:
    """GLM-4.7-Flash's sizes."""
    layer = LatentAttention(_empty(20, 448, 512, dtype=dtype), 192, Norm(_empty(512), 1e-6), 0.0625, True)
    queries, compressed = _empty(_TOKENS, 20, 256, dtype=dtype), _empty(_TOKENS, 576, dtype=dtype)
    cache, factors = CacheLayout(kind, 1, 64, dtype, 512).empty(1 << 20, _META), _empty(_TOKENS, 32)
    backend.latent_attention(queries, compressed, layer, Rotation(factors, factors), cache, _paged_batch())


def _delta_rule(dtype: torch.dtype, group: int, backend: Backend) -> None:
    """Qwen3.5-27B's layer or, with two value heads for each key head, Qwen3-Next's."""
    shape = DeltaShape(16, group, 128, 128, 4)
    rates, starts, sources, targets = _empty(_TOKENS, 2 * shape.value_heads), *_indices(3, 2, _TOKENS)
    rule = DeltaRule(shape, group == 2, _empty(shape.channels, 4), rates[0], rates[0], Norm(_empty(128), 1e-6))
    projected = _empty(_TOKENS, shape.channels + 128 * shape.value_heads, dtype=dtype)
    batch = StateBatch(starts, sources, targets, 1, _TOKENS - 1)
    backend.delta_rule(projected, rates, rule, shape.empty(4096, _META), batch)


def _sinks(dtype: torch.dtype, backend: Backend) -> None:
    """gpt-oss's attention, and the gate of its experts."""
    cache, queries = CacheLayout("plain", 8, 64, dtype).empty(1 << 20, _META), _empty(_TOKENS, 64, 64, dtype=dtype)
    backend.attend(queries, cache, _paged_batch(), AttentionShape(8, 0, 0.125, 128), _empty(64))
    bias = ExpertBias(_empty(32, 5760), *_indices(_TOKENS))
    backend.gate(_empty(_TOKENS, 5760, dtype=dtype), ClampedSwiglu(1.702, 7.0), bias=bias)


def _sigmoid_router(dtype: torch.dtype, backend: Backend) -> None:
    """DeepSeek-V3's, for one token and for a prompt."""
    for tokens in (1, _TOKENS):
        scores, results = _empty(tokens, 256), _empty(8 * tokens, 7168, dtype=dtype)
        routes = backend.route(backend.preferences(scores, SigmoidRouter(_empty(256), 8, 4)), 8)
        backend.combine(results, scores, routes, True, True, _empty(256), _empty(256, 7168))
