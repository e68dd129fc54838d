"""A block with its norms, all-reduce and residual connection. A decoder layer is two or three of these."""

from typing import Protocol

import torch
from torch import Tensor

from qkernels import InputTransform, KVCache, RecurrentState

from ..loaders import (
    AttentionSpec,
    BlockSpec,
    DeltaSpec,
    LatentAttentionSpec,
    LayerInputSpec,
    LayerShard,
    MlpSpec,
    MoeSpec,
)
from ..planning.ranks import Cache
from .attention import Attention
from .delta import Delta
from .latent import LatentAttention
from .layer_input import LayerInput
from .mlp import Mlp
from .moe import MixtureOfExperts, NormedMixture
from .rank import Rank, StepContext
from .weights import WeightSource, required


class Block(Protocol):
    @property
    def input_transform(self) -> InputTransform | None:
        """The transform of a rotated first matrix, which the norm before the block applies."""

    def __call__(self, x: Tensor, step: StepContext) -> Tensor: ...


def build_block(spec: BlockSpec, shard: LayerShard, weights: WeightSource, cache: Cache, rank: Rank) -> Block:
    match spec, cache:
        case AttentionSpec() as attention, KVCache() as pages:
            return Attention(attention, shard, weights, pages, rank)
        case LatentAttentionSpec() as latent, KVCache() as pages:
            return LatentAttention(latent, shard, weights, pages, rank)
        case DeltaSpec() as delta, RecurrentState() as state:
            return Delta(delta, shard, weights, state, rank)
        case MlpSpec() as mlp, _:
            return Mlp(mlp, weights, rank)
        case MoeSpec() as moe, _:
            return build_mixture(moe, weights, rank)
        case LayerInputSpec() as layer_input, _:
            return LayerInput(layer_input, weights, rank)
    raise NotImplementedError(f"{type(spec).__name__} has no forward pass")


def build_mixture(spec: MoeSpec, weights: WeightSource, rank: Rank) -> MixtureOfExperts:
    return (NormedMixture if spec.experts.has_own_norms else MixtureOfExperts)(spec, weights, rank)


class Sublayer:
    def __init__(self, spec: BlockSpec, block: Block, weights: WeightSource, rank: Rank) -> None:
        self._norm_before = required(weights.norm(spec.norm_before)) if spec.norm_before else None
        self.norm_after, self.output_scale = weights.norm(spec.norm_after, spec.eps_after), spec.output_scale
        self.block, self._is_partial, self._rank = block, spec.is_partial, rank

    def __call__(self, hidden: Tensor, update: Tensor | None, step: StepContext) -> Tensor:
        """Add the previous sublayer's `update` to `hidden`, in place and fused with the norm, and return this one's."""
        return self.finish(self.block(self.normalize(hidden, update), step))

    def normalize(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        if self._norm_before is None:
            return hidden if update is None else hidden.add_(update)
        rank, then = self._rank, self.block.input_transform
        return rank.backend.rms_norm(hidden, self._norm_before, rank.activation_dtype, update, then)

    def finish(self, share: Tensor) -> Tensor:
        """All-reduce the block's partial output and apply any norm after it, which gives the residual update."""
        total = self._rank.all_reduce(share) if self._is_partial else share
        if self.norm_after:
            total = self._rank.backend.rms_norm(total, self.norm_after, torch.float32)
        return total if self.output_scale == 1 else total.mul_(self.output_scale)
