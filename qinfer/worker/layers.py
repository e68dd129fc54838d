"""The parts of a decoder layer, as one rank holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels import Activation, AttentionShape, Backend, KVCache, PagedBatch, Stack

from ..loaders import Experts

# Far enough below float16's largest number that rounding cannot reach it.
_LARGEST_INPUT = 60_000.0


@dataclass(frozen=True, slots=True)
class Linear:
    """`dtype` is the compute type. An input in float32 instead may exceed that type's range, and so may the result."""

    matrix: Stack
    bias: Tensor | None
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype == self.dtype:
            y = self.matrix.multiply(x)
        elif not x.numel():  # an empty shard has no largest value
            y = self.matrix.multiply(x.to(self.dtype), wide=True)
        else:
            scales = (x.abs().amax(dim=1, keepdim=True) / _LARGEST_INPUT).clamp(min=1)
            y = self.matrix.multiply((x / scales).to(self.dtype), wide=True) * scales
        return y if self.bias is None else y.add_(self.bias)


@dataclass(frozen=True, slots=True)
class RmsNorm:
    weight: Tensor
    eps: float
    backend: Backend

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps, dtype)


@dataclass(frozen=True, slots=True)
class Heads:
    """Attention between its two matmuls. `dtype` is the compute type."""

    norms: tuple[RmsNorm, RmsNorm] | None  # of queries and of keys
    query_heads: int
    kv_heads: int
    shape: AttentionShape
    cache: KVCache
    dtype: torch.dtype
    backend: Backend

    def __call__(self, qkv: Tensor, tables: Mapping[int | None, PagedBatch], cos: Tensor, sin: Tensor) -> Tensor:
        heads = qkv.unflatten(1, (self.query_heads + 2 * self.kv_heads, -1))
        counts, paged = [self.query_heads, self.kv_heads], tables[self.shape.window]
        unrotated, values = heads[:, : -self.kv_heads], heads[:, -self.kv_heads :]
        if self.norms:
            parts = zip(self.norms, unrotated.split(counts, dim=1), strict=True)
            unrotated = torch.cat([norm(part, torch.float32) for norm, part in parts], dim=1)
        rotated = self.backend.rotate(unrotated, cos, sin)
        if qkv.dtype != self.dtype:
            rotated, values = (each.clamp(-_LARGEST_INPUT, _LARGEST_INPUT) for each in (rotated, values))
        queries, keys = rotated.to(self.dtype).split_with_sizes(counts, dim=1)
        self.backend.write_cache(self.cache, keys, values.to(self.dtype), paged.slots)
        return self.backend.attend(queries, self.cache, paged, self.shape).flatten(1).to(qkv.dtype)


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Linear
    heads: Heads
    out: Linear

    def __call__(self, x: Tensor, tables: Mapping[int | None, PagedBatch], cos: Tensor, sin: Tensor) -> Tensor:
        """Return this rank's share of the sum over heads."""
        return self.out(self.heads(self.qkv(x), tables, cos, sin) if self.heads.query_heads else x[:, :0])


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear
    down: Linear
    activation: Activation
    backend: Backend

    def __call__(self, x: Tensor) -> Tensor:
        """Return this rank's share of the sum over neurons."""
        return self.down(self.backend.gate(self.gate_up(x), self.activation))


@dataclass(frozen=True, slots=True)
class MixtureOfExperts:
    """Every rank has the whole router, and so makes the same choices, and its own neurons of every expert."""

    router: Linear
    experts: Sequence[Mlp]
    spec: Experts

    def __call__(self, x: Tensor) -> Tensor:
        weights, chosen = (each.flatten() for each in route(self.router(x), self.spec))
        counts = chosen.bincount(minlength=self.spec.count).tolist()
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert, choices in zip(self.experts, chosen.argsort(stable=True).split_with_sizes(counts), strict=True):
            if len(choices):
                tokens = choices // self.spec.active
                total.index_add_(0, tokens, expert(x[tokens]) * weights[choices, None])
        return total.to(x.dtype)


def route(scores: Tensor, spec: Experts) -> tuple[Tensor, Tensor]:
    """Return the weights of each token's experts, and which those are."""
    weights, chosen = scores.softmax(dim=1, dtype=torch.float32).topk(spec.active)
    return weights / weights.sum(dim=1, keepdim=True) if spec.normalized else weights, chosen
