"""The C kernels behind the backends' interface. Each call's arguments are the fields of its struct, in their order."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arena import Memory
from ..backend import REPLAYED_SIZES, SCRATCH_BYTES, Activation, ClampedSwiglu, HeadPlaces, Norm, Rotation, Step
from ..banded_matrix import BandedMatrix
from ..cache import AttentionShape, KVCache, PagedBatch
from ..delta import LENGTH_EPS, DeltaRule, RecurrentState, StateBatch
from ..experts import ExpertBias, ExpertWeights, Routes, SigmoidRouter
from ..fused_weight import FusedWeight
from ..hadamard import HADAMARD_BLOCK, InputTransform
from ..latent import LatentAttention
from ..matrix import Matrix
from ..reference import TorchBackend
from ..weights import WeightLayout
from .attention import attend, latent_attention, rotate_and_cache
from .experts import JoinedExperts, has_kernel
from .graph import KernelLauncher
from .library import FLOAT_TYPES, Argument, Library
from .panel_matrix import KERNEL_KINDS, PanelMatrix, fits_in_panels
from .plain_matrix import PlainMatrix

# In the order of the enum in c/elementwise.h, where the clamped SwiGLU follows them.
_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh")


class CpuBackend(TorchBackend):
    """The `cpu` backend. It inherits sampling from the reference."""

    def __init__(self, library: Library | None = None) -> None:
        self._launcher = KernelLauncher(library or Library())

    @property
    def replayed_sizes(self) -> tuple[int, ...]:
        return REPLAYED_SIZES["cpu"]

    def capture(self, step: Step) -> Step:
        return self._launcher.capture(step)

    def allocate(self, layout: WeightLayout, memory: Memory) -> Matrix:
        if layout.kind not in KERNEL_KINDS:
            return BandedMatrix(layout, layout.empty(memory), SCRATCH_BYTES["cpu"])
        if fits_in_panels(layout):
            return PanelMatrix(layout, memory, self._launcher)
        if layout.kind == "dense" and layout.dtype in FLOAT_TYPES:
            return PlainMatrix(layout, memory, self._launcher)
        return super().allocate(layout, memory)

    def join_experts(self, experts: Sequence[FusedWeight]) -> ExpertWeights:
        if all(has_kernel(segment) for expert in experts for segment in expert.segments):
            return JoinedExperts(experts, self._launcher)
        return super().join_experts(experts)

    def transform(self, x: Tensor, transform: InputTransform) -> Tensor:
        result = self._launcher.empty((len(x), transform.width), x.dtype)
        self._launcher("transform", result, x.contiguous(), *x.shape, *_transform_fields(transform, *x.shape))
        return result

    def rms_norm(
        self,
        x: Tensor,
        norm: Norm,
        dtype: torch.dtype,
        update: Tensor | None = None,
        then: InputTransform | None = None,
    ) -> Tensor:
        result = self._launcher.empty((len(x), then.width) if then else x.shape, dtype)
        fields = _transform_fields(then, *x.shape)
        self._launcher("rms_norm", result, x, update, norm.weight, float(norm.eps), *x.shape, *fields)
        return result

    def rotate_and_cache(
        self,
        qkv: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotation: Rotation,
        cache: KVCache,
        slots: Tensor,
        places: HeadPlaces | None = None,
    ) -> Tensor:
        places = places or HeadPlaces.usual(qkv, cache)
        return rotate_and_cache(self._launcher, qkv, norms, rotation, cache, slots, places)

    def attend(
        self, queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape, sinks: Tensor | None = None
    ) -> Tensor:
        return attend(self._launcher, queries, cache, batch, shape, sinks)

    def latent_attention(
        self,
        queries: Tensor,
        compressed: Tensor,
        layer: LatentAttention,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        return latent_attention(self._launcher, queries, compressed, layer, rotation, cache, batch)

    def delta_rule(
        self, projected: Tensor, rates: Tensor, rule: DeltaRule, state: RecurrentState, batch: StateBatch
    ) -> Tensor:
        result = self._launcher.empty((len(projected), rule.shape.value_heads * rule.shape.value_dim), projected.dtype)
        parameters = rule.convolution, rule.log_decays, rule.decay_biases, rule.norm.weight, float(rule.norm.eps)
        slots = batch.query_starts, batch.sources, batch.targets, len(batch.sources)
        inputs = projected, rates, *rule.shape, rule.by_key_head
        self._launcher("delta_rule", result, *inputs, *parameters, LENGTH_EPS, *state.tensors, *slots)
        return result

    def gate(
        self,
        gate_up: Tensor,
        activation: Activation,
        then: InputTransform | None = None,
        bias: ExpertBias | None = None,
    ) -> Tensor:
        shape = len(gate_up), gate_up.shape[1] // 2
        result = self._launcher.empty((len(gate_up), then.width) if then else shape, gate_up.dtype)
        biases = (bias.values, bias.experts) if bias else (None, None)
        fields = (*_activation_fields(activation), *biases, *_transform_fields(then, *shape))
        self._launcher("gate", result, gate_up, *shape, *fields)
        return result

    def preferences(self, scores: Tensor, router: SigmoidRouter) -> Tensor:
        result = self._launcher.empty(scores.shape, torch.float32)
        self._launcher("preferences", result, scores, *scores.shape, router.bias, router.groups, router.kept_groups)
        return result

    def route(self, scores: Tensor, active: int) -> Routes:
        shapes = (len(scores), active), scores.shape, scores.shape[1:]
        chosen, choices, counts = (self._launcher.empty(shape, torch.int32) for shape in shapes)
        self._launcher("route", chosen, choices, counts, scores, *scores.shape, active)
        return Routes(chosen, choices, counts)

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
        total = self._launcher.empty((len(scores), results.shape[1]), results.dtype)
        sizes = (*scores.shape, routes.chosen.shape[1], results.shape[1])
        self._launcher("combine", total, results, scores, routes.chosen, *sizes, normalized, sigmoid, scales, bias)
        return total

    @property
    def mailbox_bytes(self) -> int:
        """The bytes of shared memory that `all_reduce` needs for each rank."""
        library = self._launcher.library
        return ctypes.c_int64.in_dll(library.functions, f"mailbox_bytes_{library.instruction_set}").value

    def all_reduce(self, partial: Tensor, mailboxes: Tensor, rank: int, ranks: int) -> Tensor:
        """Return the float32 sum over the ranks. `mailboxes` is their shared memory, aligned and initially zero."""
        result = self._launcher.empty(partial.shape, torch.float32)
        self._launcher("all_reduce", result, partial.contiguous(), partial.numel(), mailboxes, rank, ranks)
        return result


def _activation_fields(activation: Activation) -> tuple[Argument, ...]:
    if isinstance(activation, ClampedSwiglu):
        return len(_ACTIVATIONS), float(activation.alpha), float(activation.limit)
    return _ACTIVATIONS.index(activation), 0.0, 0.0


def _transform_fields(transform: InputTransform | None, tokens: int, columns: int) -> tuple[Argument, ...]:
    """Return the `Transform` of c/elementwise.h for an input of this shape."""
    if transform is None:
        return None, None, 0, columns
    assert not transform.width % HADAMARD_BLOCK
    assert transform.offset + columns <= transform.width
    assert transform.experts is None or (transform.experts.shape, transform.experts.dtype) == ((tokens,), torch.int32)
    return transform.factors.contiguous(), transform.experts, transform.offset, transform.width
