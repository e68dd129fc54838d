"""The `torch` backend: the readable reference that every other backend must agree with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .arena import Memory
from .backend import Activation, ClampedSwiglu, HeadPlaces, Norm, Rotation, Step
from .cache import AttentionShape, KVCache, PagedBatch
from .delta import DeltaRule, RecurrentState, StateBatch
from .experts import (
    ExpertBias,
    ExpertChunk,
    ExpertWeights,
    LoopedExperts,
    Routes,
    SigmoidRouter,
    choose_experts,
    expert_weights,
)
from .fused_weight import FusedWeight
from .hadamard import InputTransform
from .latent import LatentAttention
from .matrix import AddingMatrix, Block, Matrix
from .reference_attention import attend, rotate_and_cache
from .reference_delta import delta_rule
from .reference_latent import latent_attention
from .reordering import Reordering
from .sampling import SamplingSettings, sample
from .weights import DenseWeight, Rows, Weight, WeightLayout

# Weights decoded, or inputs transformed, at a time. It bounds the scratch memory.
_DECODED_WEIGHTS = 1 << 20


@dataclass(frozen=True, slots=True)
class RowMajorMatrix(AddingMatrix):
    """A matrix that keeps its weight as it is, and multiplies with PyTorch."""

    layout: WeightLayout
    weight: Weight

    @property
    def tensors(self) -> list[Tensor]:
        return self.weight.tensors

    @property
    def band_weights(self) -> int:
        """How many weights a matmul decodes at a time."""
        return _DECODED_WEIGHTS

    def write_rows(self, rows: Rows, band: Weight) -> None:
        self.weight.write_rows(rows, band)

    def read_rows(self, rows: Tensor) -> Tensor:
        return self.weight.slice_rows(rows).decode()

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        dtype = torch.float32 if wide else x.dtype
        if isinstance(self.weight, DenseWeight):
            # On most CPUs, PyTorch's 16-bit matmul takes each token on its own.
            if dtype == x.dtype and (len(x) == 1 or dtype == torch.float32 or not x.is_cpu):
                return F.linear(x, self.weight.values)
            if x.is_cuda and self.weight.values.numel():
                return torch.mm(x, self.weight.values.T, out_dtype=dtype)
        rows, columns = self.weight.shape
        result = x.new_empty(len(x), rows, dtype=dtype)
        x = x.float()
        band_rows = max(self.band_weights // max(columns, 1), 1)
        for start in range(0, rows, band_rows):
            band = slice(start, start + band_rows)
            result[:, band] = F.linear(x, self.weight.slice_rows(band).decode())
        return result

    def add_product(self, result: Tensor, x: Tensor, blocks: Sequence[Block]) -> None:
        assert isinstance(self.weight, DenseWeight)
        result.addmm_(x, self.weight.values.T.to(x.dtype))


class TorchBackend:
    @property
    def warm_up_tokens(self) -> tuple[int, ...]:
        return (1,)

    @property
    def replayed_sizes(self) -> tuple[int, ...]:
        return ()

    def capture(self, step: Step) -> Step:
        step()
        return step

    def allocate(self, layout: WeightLayout, memory: Memory) -> Matrix:
        return RowMajorMatrix(layout, layout.empty(memory))

    def join_experts(self, experts: Sequence[FusedWeight]) -> ExpertWeights:
        return LoopedExperts(experts)

    def join_chunk(self, experts: Sequence[FusedWeight]) -> ExpertChunk:
        return LoopedExperts(experts)

    def reorder(self, target: Tensor, source: Tensor, places: Tensor, how: Reordering) -> None:
        how.apply(target, source, places)

    def transform(self, x: Tensor, transform: InputTransform) -> Tensor:
        return _transformed(x, transform, lambda band: band)

    def rms_norm(
        self,
        x: Tensor,
        norm: Norm,
        dtype: torch.dtype,
        update: Tensor | None = None,
        then: InputTransform | None = None,
    ) -> Tensor:
        normalized = norm.apply(x if update is None else x.add_(update))
        return (then.apply(normalized) if then else normalized).to(dtype)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotation: Rotation,
        cache: KVCache,
        slots: Tensor,
        places: HeadPlaces | None = None,
    ) -> Tensor:
        return rotate_and_cache(qkv, norms, rotation, cache, slots, places or HeadPlaces.usual(qkv, cache))

    def attend(
        self, queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape, sinks: Tensor | None = None
    ) -> Tensor:
        return attend(queries, cache, batch, shape, sinks)

    def latent_attention(
        self,
        queries: Tensor,
        compressed: Tensor,
        layer: LatentAttention,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        return latent_attention(queries, compressed, layer, rotation, cache, batch)

    def delta_rule(
        self, projected: Tensor, rates: Tensor, rule: DeltaRule, state: RecurrentState, batch: StateBatch
    ) -> Tensor:
        return delta_rule(projected, rates, rule, state, batch)

    def gate(
        self,
        gate_up: Tensor,
        activation: Activation,
        then: InputTransform | None = None,
        bias: ExpertBias | None = None,
    ) -> Tensor:
        if bias:
            biased = bias.values.index_select(0, bias.experts).add_(gate_up)
            return TorchBackend.gate(self, biased, activation, then).to(gate_up.dtype)
        if then:
            return _transformed(gate_up, then, lambda band: TorchBackend.gate(self, band.float(), activation))
        gate, up = gate_up.tensor_split(2, dim=1)
        if isinstance(activation, ClampedSwiglu):
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            return (up + 1) * gate * (activation.alpha * gate).sigmoid()
        if activation == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up

    def preferences(self, scores: Tensor, router: SigmoidRouter) -> Tensor:
        return router.preferences(scores)

    def route(self, scores: Tensor, active: int) -> Routes:
        return Routes.of(choose_experts(scores, active), scores.shape[1])

    def combine(
        self,
        results: Tensor,
        scores: Tensor,
        routes: Routes,
        normalized: bool,
        sigmoid: bool = False,
        scales: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        weights = expert_weights(scores, routes.chosen, normalized, sigmoid, scales)
        each = results.view(*weights.shape, -1)
        return (
            ((each if bias is None else bias[routes.chosen].add_(each)) * weights[..., None]).sum(1).to(results.dtype)
        )

    def sample(self, logits: Tensor, settings: Sequence[SamplingSettings]) -> Tensor:
        return sample(logits, settings)


def _transformed(x: Tensor, transform: InputTransform, before: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `before(x)` transformed, in x's type. It takes a few float32 copies, so the tokens go in bands."""
    result, band_tokens = x.new_empty(len(x), transform.width), max(_DECODED_WEIGHTS // max(transform.width, 1), 1)
    for start in range(0, len(x), band_tokens):
        band = slice(start, start + band_tokens)
        own = transform if transform.experts is None else replace(transform, experts=transform.experts[band])
        result[band] = own.apply(before(x[band]))
    return result
