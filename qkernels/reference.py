"""The `torch` backend: the readable reference that every other backend must agree with."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import Matrix
from .cache import PAGE_TOKENS, AttentionShape, CacheKind, KVCache, PagedBatch
from .fp8 import decode_e4m3, decode_e5m2, encode_e4m3, encode_e5m2
from .weights import DenseWeight, Weight, WeightLayout

# Weights decoded at a time, which bounds the scratch memory of a matmul.
_DECODED_WEIGHTS = 1 << 20


@dataclass(frozen=True, slots=True)
class RowMajorMatrix:
    weight: Weight

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def write_rows(self, first_row: int, band: Weight) -> None:
        self.weight.write_rows(first_row, band)

    def read_rows(self, rows: Tensor) -> Tensor:
        return self.weight.cut_rows(rows).decode()

    def multiply(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, DenseWeight):
            return F.linear(x, self.weight.values)
        rows, columns = self.weight.shape
        result = x.new_empty(len(x), rows)
        x = x.float()
        band_rows = max(_DECODED_WEIGHTS // max(columns, 1), 1)
        for start in range(0, rows, band_rows):
            band = slice(start, start + band_rows)
            result[:, band] = F.linear(x, self.weight.cut_rows(band).decode())
        return result


class TorchBackend:
    @property
    def warm_up_tokens(self) -> tuple[int, ...]:
        return (1,)

    def allocate(self, layout: WeightLayout, device: torch.device) -> Matrix:
        return RowMajorMatrix(layout.empty(device))

    def write_cache(self, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        pages, places = slots // PAGE_TOKENS, slots % PAGE_TOKENS
        for new, stored, scales in ((keys, cache.keys, cache.key_scales), (values, cache.values, cache.value_scales)):
            if scales is not None:
                stored[pages, :, places], scales[pages, :, places] = encode_e4m3(new)
            else:
                stored[pages, :, places] = encode_e5m2(new) if cache.kind == "fp8_e5m2" else new

    def attend(self, queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape) -> Tensor:
        result = torch.empty_like(queries)
        starts = batch.query_starts.tolist()
        for sequence, length in enumerate(batch.context_lengths.tolist()):
            pages = batch.page_table[sequence, : math.ceil(length / PAGE_TOKENS)]
            keys = _read_cache(cache.kind, cache.keys, cache.key_scales, pages)[:, :length]
            values = _read_cache(cache.kind, cache.values, cache.value_scales, pages)[:, :length]
            tokens = slice(starts[sequence], starts[sequence + 1])
            result[tokens] = _attend_one(queries[tokens].float(), keys, values, shape)
        return result

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight.float(), eps).to(weight.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = cos.shape[1]
        first, second, rest = x.float().split_with_sizes([half, half, x.shape[2] - 2 * half], dim=2)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2).to(x.dtype)

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.tensor_split(2, dim=1)
        return F.silu(gate) * up


def _read_cache(kind: CacheKind, stored: Tensor, scales: Tensor | None, pages: Tensor) -> Tensor:
    """Return float32 [kv_heads, tokens, head_dim]."""
    entries = stored.index_select(0, pages)
    if scales is not None:
        entries = decode_e4m3(entries, scales.index_select(0, pages))
    elif kind == "fp8_e5m2":
        entries = decode_e5m2(entries)
    return entries.transpose(0, 1).flatten(1, 2).float()


def _attend_one(queries: Tensor, keys: Tensor, values: Tensor, shape: AttentionShape) -> Tensor:
    """Attend from the last tokens of one sequence, [tokens, heads, head_dim], to all of its keys."""
    tokens, heads, _ = queries.shape
    kv_heads, length, _ = keys.shape
    positions = torch.arange(length, device=keys.device)
    own_positions = positions[length - tokens :, None]
    visible = positions <= own_positions
    if shape.window is not None:
        visible &= positions > own_positions - shape.window

    # Heads of zeros fill up the short groups, so that no KV head has to be copied.
    missing_heads = kv_heads * shape.group_size - shape.head_offset - heads
    queries = F.pad(queries, (0, 0, shape.head_offset, missing_heads)).transpose(0, 1)
    result = F.scaled_dot_product_attention(
        queries[None], keys[None], values[None], attn_mask=visible, scale=shape.scale, enable_gqa=True
    )
    return result[0, shape.head_offset : shape.head_offset + heads].transpose(0, 1)
