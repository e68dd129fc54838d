"""The one decoder, as one rank runs it. The residual stream is float32 whatever the compute dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qkernels import AttentionShape, Backend, KVCache, Matrix

from ..loaders import ModelSpec, RankWeights
from ..plan import RankPlan
from .batch import Batch
from .group import Group


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Matrix
    zero_columns: tuple[int, int]
    bias: Tensor | None

    def __call__(self, x: Tensor, summed_over: Group | None = None) -> Tensor:
        """A matrix that is cut by columns gives a partial result, which is summed before the bias is added."""
        y = self.matrix.multiply(F.pad(x, self.zero_columns) if any(self.zero_columns) else x)
        if summed_over is not None:
            y = summed_over.sum(y)
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    query_heads: int
    kv_heads: int
    attention: AttentionShape
    cache: KVCache


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        plan: RankPlan,
        vocabularies: Sequence[range],
        weights: RankWeights,
        caches: Sequence[KVCache],
        backend: Backend,
        group: Group,
        device: torch.device,
    ) -> None:
        def linear(name: str) -> Linear:
            return Linear(
                weights.matrices[name], plan.cuts.matrices[name].zero_columns, weights.vectors.get(f"{name}.bias")
            )

        self._spec, self._backend, self._group = spec, backend, group
        self._vocabulary = plan.shard.vocabulary
        self._vocabulary_sizes = [len(vocabulary) for vocabulary in vocabularies]
        self._frequencies = torch.tensor(spec.rope.frequencies, dtype=torch.float32, device=device)
        self._embedding = weights.matrices["embedding"]
        self._final_norm = weights.vectors["final_norm"]
        self._head = linear("head" if "head" in weights.matrices else "embedding")
        self._layers = [
            Layer(
                attention_norm=weights.vectors[f"{index}.attention_norm"],
                qkv=linear(f"{index}.qkv"),
                out=linear(f"{index}.out"),
                mlp_norm=weights.vectors[f"{index}.mlp_norm"],
                gate_up=linear(f"{index}.gate_up"),
                down=linear(f"{index}.down"),
                query_heads=len(shard.query_heads),
                kv_heads=len(shard.kv_heads),
                attention=AttentionShape(
                    spec.group_size, shard.query_heads.start % spec.group_size, spec.head_dim**-0.5, spec.window
                ),
                cache=cache,
            )
            for index, (shard, cache) in enumerate(zip(plan.shard.layers, caches, strict=True))
        ]

    def forward(self, batch: Batch) -> Tensor | None:
        """Return [logit rows, vocabulary] on rank 0, or None if the batch wants no logits."""
        norm, eps = self._backend.rms_norm, self._spec.norm_eps
        angles = batch.positions[:, None] * self._frequencies[batch.rope_regimes]
        cos, sin = angles.cos() * self._spec.rope.amplitude, angles.sin() * self._spec.rope.amplitude

        hidden = self._group.sum(self._embed(batch.token_ids))
        for layer in self._layers:
            attended = self._attend(layer, norm(hidden, layer.attention_norm, eps), batch, cos, sin)
            hidden += layer.out(attended, summed_over=self._group)
            gated = self._backend.silu_gate(layer.gate_up(norm(hidden, layer.mlp_norm, eps)))
            hidden += layer.down(gated, summed_over=self._group)

        if not len(batch.logit_rows):
            return None
        logits = self._head(norm(hidden[batch.logit_rows], self._final_norm, eps))
        return self._group.join_columns(logits, self._vocabulary_sizes)

    def _embed(self, token_ids: Tensor) -> Tensor:
        """Return the rows that this rank holds, and zeros for the other tokens."""
        if not self._vocabulary:
            return torch.zeros(len(token_ids), self._spec.hidden_size, device=token_ids.device)
        rows = token_ids - self._vocabulary.start
        own_rows = rows.clamp(0, len(self._vocabulary) - 1)
        return self._embedding.read_rows(own_rows)[:, : self._spec.hidden_size] * (rows == own_rows)[:, None]

    def _attend(self, layer: Layer, x: Tensor, batch: Batch, cos: Tensor, sin: Tensor) -> Tensor:
        if not layer.query_heads:
            return x[:, :0]
        heads = layer.qkv(x).unflatten(1, (-1, self._spec.head_dim))
        rotated = self._backend.rotate(heads[:, : -layer.kv_heads], cos, sin)
        queries, keys = rotated[:, : layer.query_heads], rotated[:, layer.query_heads :]
        self._backend.write_cache(layer.cache, keys, heads[:, -layer.kv_heads :], batch.paged.slots)
        return self._backend.attend(queries, layer.cache, batch.paged, layer.attention).flatten(1)
