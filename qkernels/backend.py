"""The interface of a backend. Activations are float16, bfloat16 or float32, and sums are taken in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .arena import Memory
from .cache import AttentionShape, KVCache, PagedBatch
from .delta import DeltaRule, RecurrentState, StateBatch
from .experts import ExpertBias, ExpertChunk, ExpertWeights, Routes, SigmoidRouter
from .fused_weight import FusedWeight
from .hadamard import InputTransform
from .latent import LatentAttention
from .matrix import Matrix
from .norm import Norm as Norm
from .reordering import Reordering
from .sampling import SamplingSettings
from .weights import WeightLayout


class ClampedSwiglu(NamedTuple):
    """gpt-oss's gate: (up + 1) * gate * sigmoid(alpha * gate), with `gate` at most `limit`, and `up` within it."""

    alpha: float
    limit: float


BackendName = Literal["torch", "triton", "cpu"]
Activation = Literal["silu", "gelu", "gelu_tanh"] | ClampedSwiglu
Step = Callable[[], None]

# Far enough below float16's largest number that rounding cannot reach it.
FLOAT16_LIMIT = 60_000.0

# The batch sizes that each backend records, for planning without starting it. On a CPU, larger steps gain little.
REPLAYED_SIZES: dict[BackendName, tuple[int, ...]] = {
    "triton": (1, 2, 4, 8, 16, 32, 48, 64, 96, 128),
    "cpu": (1, 2, 3, 4),
}
# The temporary memory of each backend. The reference needs it for bands of decoded weights and attention scores, Triton
# for the partial results of split matmuls and attention, and the C kernels for their tiles.
SCRATCH_BYTES: dict[BackendName, int] = {"torch": 64 << 20, "triton": 16 << 20, "cpu": 4 << 20}


def band_bytes(arch: int) -> int:
    """Return the bytes that the `triton` backend decodes at a time for cuBLAS. `arch` is 86 for sm_86.

    From the H100 on, a data-centre card has the room for large bands, and would finish small ones before the host has
    launched the next.
    """
    return (256 if 90 <= arch < 120 else 16) << 20


@dataclass(frozen=True, slots=True)
class Rotation:
    """RoPE's float32 factors, [tokens, n] each. They rotate the first 2n features of a head, feature i with i + n."""

    cos: Tensor
    sin: Tensor
    query_scales: Tensor | None = None  # [tokens], a factor for the whole of each token's queries


class HeadPlaces(NamedTuple):
    """Where a token's queries, keys and values are among the heads of its projection. Other heads are skipped."""

    queries: int  # how many there are
    query_step: int  # query h is head h * query_step
    first_key: int | None  # None if there are none: the layer reads another's cache, and stores nothing
    first_value: int | None  # it may be `first_key`: the values then start from the keys before their norm
    value_eps: float | None = None  # if given, values get an RMS norm without weights

    @classmethod
    def usual(cls, qkv: Tensor, cache: KVCache) -> "HeadPlaces":
        """Return the places of all queries, then all keys, then all values."""
        queries = qkv.shape[1] - 2 * cache.keys.shape[1]
        return cls(queries, 1, queries, queries + cache.keys.shape[1])


class Backend(Protocol):
    @property
    def warm_up_tokens(self) -> tuple[int, ...]:
        """The token counts to run once each at start-up, so that nothing is compiled later."""

    @property
    def replayed_sizes(self) -> tuple[int, ...]:
        """The numbers of decoding sequences for which a step is worth recording, in rising order."""

    def capture(self, step: Step) -> Step:
        """Run the step, and return a quicker way to repeat its kernels on the same memory.

        The step must not read a tensor's values on the host, and must leave its results in tensors that outlive it.
        It may write to tensors in place, but not change their shapes in place.
        """

    def allocate(self, layout: WeightLayout, memory: Memory) -> Matrix:
        """Return an unfilled matrix. If it is quantized, its width must be a multiple of COLUMN_TILE."""

    def join_experts(self, experts: Sequence[FusedWeight]) -> ExpertWeights:
        """Group the same weight of every expert. Their storage must not move afterwards."""

    def join_chunk(self, experts: Sequence[FusedWeight]) -> ExpertChunk:
        """As `join_experts`, but an expert with no segments is left out."""

    def reorder(self, target: Tensor, source: Tensor, places: Tensor, how: Reordering) -> None:
        """Reorder one tensor of several matrices, from one buffer of bytes into another.

        places: [matrices, 2] int64, where each one's tensor begins in the target and in the source, in words
        """

    def transform(self, x: Tensor, transform: InputTransform) -> Tensor:
        """Return contiguous [tokens, width] as the input of a rotated matrix: [tokens, `transform.width`]."""

    def rms_norm(
        self,
        x: Tensor,
        norm: Norm,
        dtype: torch.dtype,
        update: Tensor | None = None,
        then: InputTransform | None = None,
    ) -> Tensor:
        """Return [tokens, width] normalized, `then` transformed, as `dtype`. `update` is first added to x, in place."""

    def rotate_and_cache(
        self,
        qkv: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotation: Rotation,
        cache: KVCache,
        slots: Tensor,
        places: HeadPlaces | None = None,
    ) -> Tensor:
        """Normalize and rotate queries and keys, store keys and values, and return the queries.

        qkv:    [tokens, all heads, head_dim], contiguous. If it is wider than the cache's compute type, it saturates
                at FLOAT16_LIMIT. Without `places`, they are the usual ones
        result: [tokens, query heads, head_dim], in the compute type
        """

    def attend(
        self, queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape, sinks: Tensor | None = None
    ) -> Tensor:
        """Return causal attention, [tokens, heads, head_dim] like `queries`. The step's own keys are in the cache.

        `sinks` is a float32 logit for each head, which joins the softmax as it is, and has no value.
        """

    def latent_attention(
        self,
        queries: Tensor,
        compressed: Tensor,
        layer: LatentAttention,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        """Store the step's latents and keys, and return causal attention. All tensors have the compute type.

        queries:    [tokens, heads, plain_dim + rotated features], contiguous
        compressed: [tokens, latent_dim + rotated features], before the norm and RoPE. Its rows may be apart
        result:     [tokens, heads, value_dim]
        """

    def delta_rule(
        self, projected: Tensor, rates: Tensor, rule: DeltaRule, state: RecurrentState, batch: StateBatch
    ) -> Tensor:
        """Run the convolution, the gated delta rule, the norm and the output gate, and save the states.

        projected: [tokens, channels + value_heads * value_dim], contiguous
        rates:     [tokens, 2 * value_heads], contiguous float32
        result:    [tokens, value_heads * value_dim], in the type of `projected`
        """

    def gate(
        self,
        gate_up: Tensor,
        activation: Activation,
        then: InputTransform | None = None,
        bias: ExpertBias | None = None,
    ) -> Tensor:
        """Return activation(gate) * up for [tokens, 2 * width] + `bias`, the gate first, `then` transformed."""

    def preferences(self, scores: Tensor, router: SigmoidRouter) -> Tensor:
        """Return what a sigmoid router chooses its experts by: float32 [tokens, experts], like `scores`."""

    def route(self, scores: Tensor, active: int) -> Routes:
        """Send each token to its `active` best experts. `scores` is [tokens, experts], contiguous.

        The choice involves no rounding, so the same scores give the same routes on every device.
        """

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
        """Return [tokens, width]: the experts' results, [choices, width], summed with their `expert_weights`.

        `bias` is float32 [experts, width], and is added to each expert's results before they are weighted.
        """

    def sample(self, logits: Tensor, settings: Sequence[SamplingSettings]) -> Tensor:
        """Return a token for each row of contiguous logits, or NOT_FINITE. The host does not wait for them."""
