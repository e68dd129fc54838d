"""What comes before and after the layers: one rank's rows of the embeddings, and of the head."""

import copy
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qkernels import FusedWeight, InputTransform, Norm, hadamard

from ..planning.ranks import RankPlan
from .layer_input import layer_inputs
from .rank import Rank
from .weights import PackedLinear, PackedWeights, required


class _Lookup:
    """A table whose rows are looked up. It may be in host memory."""

    def __init__(self, matrix: FusedWeight, transform: InputTransform | None, width: int, device: torch.device) -> None:
        self._matrix, self._width, self._device = matrix, width, device
        self._transform = transform and InputTransform(transform.factors.to(device))
        if self._transform:
            # The first rotation makes its matrix. If that were in a recorded step, every replay would repeat it.
            hadamard(self._transform.factors)

    def __call__(self, rows: Tensor) -> Tensor:
        values = self._matrix.read_rows(rows.to(self._device, non_blocking=True))
        return self._transform.restore(values, self._width) if self._transform else values


class Tables:
    def __init__(self, plan: RankPlan, weights: PackedWeights, rank: Rank) -> None:
        model, spec, dtype = plan.model, plan.model.spec, plan.types.dtype
        self._spec, self._vocabulary, self._rank = spec, plan.shard.vocabulary, rank
        lookup_device = torch.device("cpu") if plan.offload.embedding_bytes else rank.device
        embedding = weights.table("embedding")
        self._embedding = _Lookup(*embedding, spec.hidden_size, lookup_device if model.head else rank.device)
        head, self._head_transform = weights.table("head") if model.head else embedding
        self._head, norm = PackedLinear(head, None, dtype), required(weights.norm("final_norm"))
        # The head is linear, so the norm's weights can take the logits' factor.
        self._final_norm = norm if spec.logit_scale == 1 else replace(norm, weight=norm.weight * spec.logit_scale)
        if spec.layer_input_width:
            width = spec.embedded_width - spec.hidden_size
            self._layer_table = _Lookup(*weights.table("layer_table"), width, lookup_device)
            self._layer_projection = PackedLinear(weights.table("layer_projection")[0], None, dtype)
            self._layer_norm = required(weights.vector("layer_input_norm"))

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return [tokens, embedded_width] on the rank's device, with zeros for tokens outside its vocabulary shard."""
        vocabulary, spec, device = self._vocabulary, self._spec, self._rank.device
        if not vocabulary:
            return torch.zeros(len(token_ids), spec.embedded_width, device=device)
        own_rows, is_own = token_ids, None
        if len(vocabulary) < spec.vocab_size:
            rows = token_ids - vocabulary.start
            own_rows = rows.clamp(0, len(vocabulary) - 1)
            is_own = (rows == own_rows).to(device, non_blocking=True)
        embedded = self._embedding(own_rows).to(device, non_blocking=True)
        if spec.family.norms_embedding:
            embedded = F.rms_norm(embedded, (spec.hidden_size,), eps=spec.norm_eps)
        if spec.embedding_scale != 1:
            embedded = embedded * spec.embedding_scale
        if spec.layer_input_width:
            embedded = torch.cat([embedded, self._layer_table(own_rows).to(device, non_blocking=True)], dim=1)
        return embedded.contiguous() if is_own is None else embedded * is_own[:, None]

    def split(self, embedded: Tensor) -> tuple[Tensor, Tensor | None]:
        """From the ranks' sum of `embed`, return the first hidden states and the input of each layer, if any."""
        spec = self._spec
        if not spec.layer_input_width:
            return embedded, None
        hidden, looked_up = embedded[:, : spec.hidden_size].contiguous(), embedded[:, spec.hidden_size :]
        projected = self._layer_projection(hidden.to(self._rank.activation_dtype))
        return hidden, layer_inputs(spec, projected, looked_up, self._layer_norm, self._rank.backend)

    def ending_with(self, final_norm: Norm) -> Self:
        """Return the same tables with another norm before the head."""
        other = copy.copy(self)
        other._final_norm = final_norm
        return other

    def final_states(self, hidden: Tensor) -> Tensor:
        return self._rank.backend.rms_norm(hidden, self._final_norm, torch.float32)

    def head(self, hidden: Tensor) -> Tensor:
        """Return the logits of this rank's vocabulary shard, before any soft cap."""
        rank, then = self._rank, self._head_transform
        return self._head(rank.backend.rms_norm(hidden, self._final_norm, rank.activation_dtype, None, then))

    def capped(self, logits: Tensor) -> Tensor:
        cap = self._spec.logit_cap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits
