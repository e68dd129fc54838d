"""Random layers and steps of the delta rule and of latent attention, for checking and timing a backend."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Rotation
from .cache import NO_SLOT, PAGE_TOKENS, CacheKind, CacheLayout, KVCache, PagedBatch
from .delta import DeltaRule, DeltaShape, RecurrentState, StateBatch
from .latent import LatentAttention
from .norm import Norm
from .samples import random_cache, scattered_batch


class LatentShape(NamedTuple):
    heads: int
    plain_dim: int
    value_dim: int
    latent_dim: int
    key_dim: int  # of the rotated key


def delta_step(
    shape: DeltaShape, counts: list[int], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, DeltaRule, RecurrentState, StateBatch]:
    """Return the arguments of `delta_rule`, for sequences with these counts of tokens. Each keeps to a slot."""
    tokens, heads = sum(counts), shape.value_heads
    projected = torch.randn(tokens, shape.channels + heads * shape.value_dim, dtype=dtype, device=device)
    convolution, norm = torch.randn(shape.channels, shape.taps, device=device) / 2, _norm(shape.value_dim, device)
    # Some heads remember hundreds of tokens, and others hardly one.
    log_decays, biases = torch.linspace(-6, 3, heads, device=device), torch.randn(heads, device=device)
    state = shape.empty(len(counts), device)
    for tensor in state.tensors:
        tensor.normal_()
    targets = [each for slot, count in enumerate(counts) for each in [NO_SLOT] * (count - 1) + [slot]]
    lists = (list(itertools.accumulate(counts, initial=0)), list(range(len(counts))), targets)
    starts, sources, targets_ = (torch.tensor(each, dtype=torch.int32, device=device) for each in lists)
    rule, rates = DeltaRule(shape, False, convolution, log_decays, biases, norm), torch.randn(tokens, 2 * heads)
    return projected, rates.to(device), rule, state, StateBatch(starts, sources, targets_, counts.count(1), max(counts))


def latent_step(
    shape: LatentShape, kind: CacheKind, lengths: list[int], counts: list[int], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, LatentAttention, Rotation, KVCache, PagedBatch]:
    """Return the arguments of `latent_attention`, for sequences with these lengths and these counts of new tokens."""
    (heads, plain_dim, value_dim, latent_dim, key_dim), tokens = shape, sum(counts)
    queries = torch.randn(tokens, heads, plain_dim + key_dim, dtype=dtype, device=device)
    compressed = torch.randn(tokens, latent_dim + key_dim, dtype=dtype, device=device)
    expansion = torch.randn(heads, plain_dim + value_dim, latent_dim, dtype=dtype, device=device) * latent_dim**-0.5
    layer = LatentAttention(expansion, plain_dim, _norm(latent_dim, device), (plain_dim + key_dim) ** -0.5, True)
    angles = torch.randn(tokens, key_dim // 2, device=device)
    pages = sum(math.ceil(length / PAGE_TOKENS) for length in lengths)
    cache = random_cache(CacheLayout(kind, 1, key_dim, dtype, latent_dim), pages, device)
    batch = scattered_batch(lengths, counts, device)
    return queries, compressed, layer, Rotation(angles.cos(), angles.sin()), cache, batch


def _norm(width: int, device: torch.device) -> Norm:
    return Norm(torch.rand(width, device=device) + 0.5, 1e-6)
