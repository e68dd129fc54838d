"""What every backend offers. Activations are float16, bfloat16 or float32, and sums are taken in float32."""

from typing import Literal, Protocol

import torch
from torch import Tensor

from .cache import AttentionShape, KVCache, PagedBatch
from .weights import Rows, Weight, WeightLayout

BackendName = Literal["torch", "triton"]
Activation = Literal["silu", "gelu", "gelu_tanh"]


class Matrix(Protocol):
    """A weight in the order that one backend reads best."""

    @property
    def nbytes(self) -> int: ...

    @property
    def tensors(self) -> list[Tensor]:
        """All that `nbytes` counts, each contiguous. Their storage may be moved, so no view of them is kept."""

    def write_rows(self, rows: Rows, band: Weight) -> None:
        """Pack a band of rows into place, so that loading never holds the matrix twice."""

    def read_rows(self, rows: Tensor) -> Tensor:
        """Return these rows as float32: an embedding look-up."""

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        """Return x @ W.T: [tokens, columns] to [tokens, rows], in the dtype of x, or in float32 if `wide`."""


class Backend(Protocol):
    @property
    def warm_up_tokens(self) -> tuple[int, ...]:
        """Sizes of step that, run once each, leave nothing to be compiled or set up later."""

    def allocate(self, layout: WeightLayout, device: torch.device) -> Matrix:
        """Return an unfilled matrix. If it is quantized, its width must be a multiple of COLUMN_TILE."""

    def write_cache(self, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store keys and values, [tokens, kv_heads, head_dim] each, in the cache's own format."""

    def attend(self, queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape) -> Tensor:
        """Return causal attention, [tokens, heads, head_dim] like `queries`. The step's own keys are in the cache."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        """Normalize the last axis in float32, which is the type of `weight`, and return the result as `dtype`."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE to the first 2n features of [tokens, heads, head_dim], given float32 [tokens, n] factors."""

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Return activation(gate) * up for [tokens, 2 * width], the gate first."""
