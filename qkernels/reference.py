"""The `torch` backend: the readable reference that every other backend must agree with."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import Activation, Matrix
from .cache import PAGE_TOKENS, AttentionShape, CacheKind, KVCache, PagedBatch
from .fp8 import decode_e4m3, decode_e5m2, encode_e4m3, encode_e5m2
from .weights import DenseWeight, Rows, Weight, WeightLayout

# Weights decoded at a time, which bounds the scratch memory of a matmul.
_DECODED_WEIGHTS = 1 << 20
# Likewise for the scores of attention.
_SCORES = 1 << 22


@dataclass(frozen=True, slots=True)
class RowMajorMatrix:
    weight: Weight

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @property
    def tensors(self) -> list[Tensor]:
        return self.weight.tensors

    def write_rows(self, rows: Rows, band: Weight) -> None:
        self.weight.write_rows(rows, band)

    def read_rows(self, rows: Tensor) -> Tensor:
        return self.weight.cut_rows(rows).decode()

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        dtype = torch.float32 if wide else x.dtype
        if isinstance(self.weight, DenseWeight):
            if dtype == x.dtype:
                return F.linear(x, self.weight.values)
            if x.is_cuda and self.weight.values.numel():
                return torch.mm(x, self.weight.values.T, out_dtype=dtype)
        rows, columns = self.weight.shape
        result = x.new_empty(len(x), rows, dtype=dtype)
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
            tokens = slice(starts[sequence], starts[sequence + 1])
            history = length - (tokens.stop - tokens.start)
            oldest = 0 if shape.window is None else max(history + 1 - shape.window, 0)
            first_page, skipped = divmod(oldest, PAGE_TOKENS)
            pages = batch.page_table[sequence, first_page : math.ceil(length / PAGE_TOKENS)]
            seen = slice(skipped, skipped + length - oldest)
            keys = _read_cache(cache.kind, cache.keys, cache.key_scales, pages)[:, seen]
            values = _read_cache(cache.kind, cache.values, cache.value_scales, pages)[:, seen]
            result[tokens] = _attend_one(queries[tokens].float(), keys, values, shape)
        return result

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = cos.shape[1]
        first, second, rest = x.float().split_with_sizes([half, half, x.shape[2] - 2 * half], dim=2)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2).to(x.dtype)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.tensor_split(2, dim=1)
        if activation == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def _read_cache(kind: CacheKind, stored: Tensor, scales: Tensor | None, pages: Tensor) -> Tensor:
    """Return float32 [kv_heads, tokens, head_dim]."""
    entries = stored.index_select(0, pages)
    if scales is not None:
        entries = decode_e4m3(entries, scales.index_select(0, pages))
    elif kind == "fp8_e5m2":
        entries = decode_e5m2(entries)
    return entries.transpose(0, 1).flatten(1, 2).float()


def _attend_one(queries: Tensor, keys: Tensor, values: Tensor, shape: AttentionShape) -> Tensor:
    """Attend from the last tokens of one sequence, [tokens, heads, head_dim], to the keys up to theirs."""
    tokens, heads, _ = queries.shape
    kv_heads, length, _ = keys.shape
    # Heads of zeros fill up the short groups, so that no KV head has to be copied.
    padding = (shape.head_offset, kv_heads * shape.group_size - shape.head_offset - heads)
    queries = torch.unflatten(F.pad(queries, (0, 0, *padding)), 1, (kv_heads, -1)) * shape.scale
    result = torch.empty_like(queries)
    band_tokens = max(_SCORES // (kv_heads * shape.group_size * length), 1)
    for start in range(0, tokens, band_tokens):
        band = slice(start, start + band_tokens)
        seen = length - tokens + min(band.stop, tokens)
        positions = torch.arange(seen, device=keys.device)
        distances = positions[length - tokens + start :, None] - positions
        hidden = (distances < 0) | (distances >= (shape.window or seen))
        scores = torch.einsum("thgf,hcf->hgtc", queries[band], keys[:, :seen])
        if shape.soft_cap is not None:
            scores = (scores / shape.soft_cap).tanh() * shape.soft_cap
        weights = scores.masked_fill_(hidden, -math.inf).softmax(-1)
        result[band] = torch.einsum("hgtc,hcf->thgf", weights, values[:, :seen])
    return result.flatten(1, 2)[:, shape.head_offset : shape.head_offset + heads]
