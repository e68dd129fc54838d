"""The one decoder, as one rank runs it. The residual stream is float32 whatever the compute dtype."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels import AttentionShape, Backend, KVCache

from ..messages import Load
from .batch import Batch
from .group import Group
from .layers import Attention, Heads, Linear, MixtureOfExperts, Mlp, RmsNorm
from .offload import Holding
from .rotary import Rotary


@dataclass(frozen=True, slots=True)
class Layer:
    before_attention: RmsNorm
    attention: Attention
    after_attention: RmsNorm | None
    before_mlp: RmsNorm
    mlp: Mlp | MixtureOfExperts
    after_mlp: RmsNorm | None
    rotary: Rotary


class Decoder:
    def __init__(
        self, load: Load, holding: Holding, caches: Mapping[int, KVCache], backend: Backend, group: Group
    ) -> None:
        self._load, self._spec, self._backend, self._group = load, load.spec, backend, group
        self._weights, self._visits = holding.weights, holding.visits
        self._device, self._dtype = load.device, load.placement.dtype
        # If activations would overflow float16, only the matmuls' operands and attention's have that type.
        overflows = self._dtype == torch.float16 and self._spec.family.outgrows_float16
        self._activation_dtype = torch.float32 if overflows else self._dtype
        self._rotaries = {rope: Rotary(rope, self._device) for rope in self._spec.ropes}
        self._windows = self._spec.windows
        self._vocabulary_sizes = [len(vocabulary) for vocabulary in load.vocabularies]
        self._layers = {index: self._layer(index, cache) for index, cache in caches.items()}
        self._is_first_stage = load.plan.shard.has_tables
        if self._is_first_stage:
            self._final_norm = self._norm("final_norm")
            self._head = self._linear("head" if "head" in self._weights.matrices else "embedding")

    def forward(self, header: Tensor, body: Tensor) -> Tensor | None:
        """Run a packed batch. Return [logit rows, vocabulary] on rank 0, or None if the batch wants no logits."""
        batch, group = Batch.unpack(header, body, self._windows, self._device), self._group
        width, wants_logits = self._spec.hidden_size, len(batch.logit_rows) > 0
        if self._is_first_stage:
            hidden = group.sum(self._embed(batch.token_ids))
        else:
            hidden = group.receive_hidden(len(batch.token_ids), width)
        self._run_layers(hidden, batch)

        # The stages form a ring, since the first has the head. With no logits to wait for, it starts the next step.
        if not group.is_last_stage:
            group.pass_batch_on(header, body)
            group.send_hidden(hidden)
        elif wants_logits and not self._is_first_stage:
            group.send_hidden(hidden[batch.logit_rows])
        if not (wants_logits and self._is_first_stage):
            return None
        return self._logits(
            hidden[batch.logit_rows] if group.is_last_stage else group.receive_hidden(len(batch.logit_rows), width)
        )

    def _run_layers(self, hidden: Tensor, batch: Batch) -> None:
        dtype = self._activation_dtype
        factors = {rotary: rotary.factors(batch.positions, batch.rope_lengths) for rotary in self._rotaries.values()}
        for index, layer in self._layers.items():
            self._visits.await_layer(index)
            attended = layer.attention(layer.before_attention(hidden, dtype), batch.paged, *factors[layer.rotary])
            hidden += self._joined(attended, layer.after_attention)
            hidden += self._joined(layer.mlp(layer.before_mlp(hidden, dtype)), layer.after_mlp)
            self._visits.release_layer(index)

    def _logits(self, hidden: Tensor) -> Tensor | None:
        logits = self._head(self._final_norm(hidden, self._activation_dtype))
        if cap := self._spec.logit_cap:
            logits = logits.float().div_(cap).tanh_().mul_(cap)
        return self._group.join_columns(logits, self._vocabulary_sizes)

    def _embed(self, token_ids: Tensor) -> Tensor:
        """Return the rows that this rank holds, and zeros for the other tokens."""
        vocabulary, width = self._load.plan.shard.vocabulary, self._spec.hidden_size
        if not vocabulary:
            return torch.zeros(len(token_ids), width, device=token_ids.device)
        rows = token_ids - vocabulary.start
        own_rows = rows.clamp(0, len(vocabulary) - 1)
        table_rows = own_rows.cpu() if self._load.plan.offload.embedding_bytes else own_rows
        embedded = (
            self._weights.matrices["embedding"].read_rows(table_rows).to(rows.device) * (rows == own_rows)[:, None]
        )
        return embedded * width**0.5 if self._spec.family.scales_embedding else embedded

    def _joined(self, share: Tensor, norm: RmsNorm | None) -> Tensor:
        total = self._group.sum(share)
        return norm(total, torch.float32) if norm else total

    def _layer(self, index: int, cache: KVCache) -> Layer:
        spec, norms = self._spec, {name: self._norm(f"{index}.{name}") for name in self._spec.family.norms}
        layer, shard = spec.layers[index], self._load.plan.shard.own_layers[index]
        head_offset = shard.query_heads.start % spec.group_size
        heads = Heads(
            norms=(norms["query"], norms["key"]) if "query" in norms else None,
            query_heads=len(shard.query_heads),
            kv_heads=len(shard.kv_heads),
            shape=AttentionShape(spec.group_size, head_offset, spec.attention_scale, layer.window, spec.attention_cap),
            cache=cache,
            dtype=self._dtype,
            backend=self._backend,
        )
        mlp: Mlp | MixtureOfExperts
        if layer.experts:
            experts = [self._mlp(f"{index}.{expert}") for expert in range(layer.experts.count)]
            mlp = MixtureOfExperts(self._linear(f"{index}.router"), experts, layer.experts)
        else:
            mlp = self._mlp(str(index))
        return Layer(
            before_attention=norms["before_attention"],
            attention=Attention(self._linear(f"{index}.qkv"), heads, self._linear(f"{index}.out", summed=True)),
            after_attention=norms.get("after_attention"),
            before_mlp=norms["before_mlp"],
            mlp=mlp,
            after_mlp=norms.get("after_mlp"),
            rotary=self._rotaries[layer.rope],
        )

    def _mlp(self, prefix: str) -> Mlp:
        gate_up, down = self._linear(f"{prefix}.gate_up"), self._linear(f"{prefix}.down", summed=True)
        return Mlp(gate_up, down, self._spec.activation, self._backend)

    def _linear(self, name: str, summed: bool = False) -> Linear:
        """A result that is summed over the ranks gets its bias from one of them."""
        bias = None if summed and self._load.plan.place[0] else self._weights.vectors.get(f"{name}.bias")
        return Linear(self._weights.matrices[name], bias, self._dtype)

    def _norm(self, name: str) -> RmsNorm:
        return RmsNorm(self._weights.vectors[name], self._spec.norm_eps, self._backend)
