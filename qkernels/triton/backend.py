"""The `triton` backend: our kernels, and cuBLAS for dense matrices."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..arena import Memory, device_of
from ..backend import REPLAYED_SIZES, SCRATCH_BYTES, Activation, HeadPlaces, Norm, Rotation, Step
from ..banded_matrix import BandedMatrix
from ..cache import AttentionShape, KVCache, PagedBatch
from ..codecs import GRID_KINDS
from ..delta import DeltaRule, RecurrentState, StateBatch
from ..experts import ExpertBias, ExpertChunk, ExpertWeights, LoopedExperts, Routes, SigmoidRouter
from ..fused_weight import FusedWeight
from ..hadamard import InputTransform
from ..latent import LatentAttention
from ..matrix import Matrix
from ..reference import RowMajorMatrix
from ..reordering import Reordering
from ..sampling import SamplingSettings
from ..weights import WeightLayout
from .attention import attend
from .delta import delta_rule
from .elementwise import gate, rms_norm, transform_input
from .experts import GroupedExperts, can_group
from .grid_matrix import GridMatrix
from .latent import latent_attention
from .launch import INTERPRETED, target_of
from .plane_matrix import PlaneMatrix
from .planes import PLANE_KINDS
from .reorder import reorder
from .rotate_and_cache import rotate_and_cache
from .router import combine, preferences, route
from .sampling import sample
from .tile_cache import Tuned, read_tuned
from .tiles import TOKEN_CLASSES


class TritonBackend:
    def __init__(self) -> None:
        self._tuned: dict[torch.device, Tuned] = {}
        # PyTorch 2.11 fails an assertion if a capture uses a pool whose graphs have all been freed.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        if not INTERPRETED:
            # Starting the driver needs a C compiler. Fail now if there is none, rather than after loading.
            triton.runtime.driver.active.get_current_target()

    @property
    def warm_up_tokens(self) -> tuple[int, ...]:
        return () if INTERPRETED else (*TOKEN_CLASSES, TOKEN_CLASSES[-1] + 1)

    @property
    def replayed_sizes(self) -> tuple[int, ...]:
        return () if INTERPRETED else REPLAYED_SIZES["triton"]

    def capture(self, step: Step) -> Step:
        # Running it first also compiles its kernels, which must not happen during a capture.
        step()
        if INTERPRETED:
            return step
        # The graphs never run at the same time, so they share their memory.
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        # NCCL's watchdog thread makes calls of its own, which would end a capture in the global mode.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            step()
        self._graphs.append(graph)
        return graph.replay

    def allocate(self, layout: WeightLayout, memory: Memory) -> Matrix:
        if not layout.codec.is_quantized:
            return RowMajorMatrix(layout, layout.empty(memory))
        if layout.kind in GRID_KINDS.values():
            return GridMatrix(layout, memory)
        if layout.kind not in PLANE_KINDS:
            return BandedMatrix(layout, layout.empty(memory), SCRATCH_BYTES["triton"])
        if (device := device_of(memory)) not in self._tuned:
            self._tuned[device] = read_tuned(target_of(device))
        return PlaneMatrix(layout, memory, self._tuned[device])

    def join_experts(self, experts: Sequence[FusedWeight]) -> ExpertWeights:
        return GroupedExperts(experts) if can_group(experts) else LoopedExperts(experts)

    def join_chunk(self, experts: Sequence[FusedWeight]) -> ExpertChunk:
        return GroupedExperts(experts) if can_group(experts) else LoopedExperts(experts)

    def reorder(self, target: Tensor, source: Tensor, places: Tensor, how: Reordering) -> None:
        reorder(target, source, places, how)

    def transform(self, x: Tensor, transform: InputTransform) -> Tensor:
        return transform_input(x, transform)

    def rms_norm(
        self,
        x: Tensor,
        norm: Norm,
        dtype: torch.dtype,
        update: Tensor | None = None,
        then: InputTransform | None = None,
    ) -> Tensor:
        return rms_norm(x, norm, dtype, update, then)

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
        return gate(gate_up, activation, then, bias)

    def preferences(self, scores: Tensor, router: SigmoidRouter) -> Tensor:
        return preferences(scores, router)

    def route(self, scores: Tensor, active: int) -> Routes:
        return route(scores, active)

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
        return combine(results, scores, routes, normalized, sigmoid, scales, bias)

    def sample(self, logits: Tensor, settings: Sequence[SamplingSettings]) -> Tensor:
        return sample(logits, settings)
