"""The `torch` backend's attention over the paged cache."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import FLOAT16_LIMIT, HeadPlaces, Norm, Rotation
from .cache import CACHE_WIDTHS, PAGE_TOKENS, AttentionShape, KVCache, PagedBatch
from .codecs.fp8 import decode_e4m3, decode_e5m2, encode_e4m3, encode_e5m2
from .codecs.grid_cache import decode_entries, encode_entries, rotation_block, spread, unspread

# Attention scores computed at a time.
_SCORES = 1 << 22
# Decoding sequences are batched as long as their keys, padded to the longest, have at most this many values.
_BATCHED_KEYS = 1 << 20


def rotate_and_cache(
    qkv: Tensor, norms: tuple[Norm, Norm] | None, rotation: Rotation, cache: KVCache, slots: Tensor, places: HeadPlaces
) -> Tensor:
    limit = math.inf if qkv.dtype == cache.dtype else FLOAT16_LIMIT

    def finished(heads: Tensor) -> Tensor:
        heads = heads.clamp(-limit, limit)
        return spread(heads) if cache.kind in CACHE_WIDTHS else heads.to(cache.dtype)

    if places.first_key is not None and places.first_value is not None:
        keys, values = (qkv.narrow(1, at, cache.keys.shape[1]).float() for at in (places.first_key, places.first_value))
        if places.value_eps is not None:
            values = F.rms_norm(values, values.shape[2:], eps=places.value_eps)
        store(cache, slots, finished(rotated(norms[1].apply(keys) if norms else keys, rotation)), finished(values))
    queries = qkv[:, : places.queries * places.query_step : places.query_step].float()
    queries = rotated(norms[0].apply(queries) if norms else queries, rotation)
    if rotation.query_scales is not None:
        queries *= rotation.query_scales[:, None, None]
    return finished(queries).to(cache.dtype)


def store(cache: KVCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    pages, places = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    for new, (stored, scales, bits) in zip((keys, values), _sides(cache), strict=True):
        if scales is not None:
            encoded = encode_entries(new, bits) if bits else encode_e4m3(new)
            stored[pages, :, places], scales[pages, :, places] = encoded
        else:
            stored[pages, :, places] = encode_e5m2(new) if cache.kind == "fp8_e5m2" else new


def attend(queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape, sinks: Tensor | None) -> Tensor:
    result, head_dim = torch.empty_like(queries), queries.shape[2]
    if is_spread := cache.kind in CACHE_WIDTHS:
        shape = shape._replace(scale=shape.scale * rotation_block(head_dim))
    # Rounding can lift a value past float16's largest.
    limit = FLOAT16_LIMIT if queries.dtype == torch.float16 else math.inf
    for tokens, keys, values, ages in cached_runs(cache, batch, shape.window, head_dim, head_dim):
        attended = attend_to(queries[tokens].float().unflatten(0, (len(ages), -1)), keys, values, ages, shape, sinks)
        result[tokens] = unspread(attended).clamp_(-limit, limit) if is_spread else attended
    return result


def cached_runs(
    cache: KVCache, batch: PagedBatch, window: int | None, key_dim: int, value_dim: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield the tokens of sequences that attend together, with their keys, their values and the age of each slot."""
    starts, lengths, device = batch.query_starts.tolist(), batch.context_lengths.tolist(), batch.pages.device
    for run in _runs(lengths, batch.decode_count, _BATCHED_KEYS // max(cache.keys.shape[1] * value_dim, 1)):
        reach = starts[run.start + 1] - starts[run.start] - 1 + (window or max(lengths))
        first, stop = max(min(lengths[run]) - reach, 0) // PAGE_TOKENS, math.ceil(max(lengths[run]) / PAGE_TOKENS)
        # How far each slot lies before its sequence's last token. Those out of reach hold garbage.
        slots = torch.arange(first * PAGE_TOKENS, stop * PAGE_TOKENS, device=device)
        ages = batch.context_lengths[run, None] - 1 - slots
        is_garbage = (ages < 0) | (ages >= reach)
        is_unused = is_garbage.unflatten(1, (-1, PAGE_TOKENS)).all(2)
        places = batch.page_starts[run, None] + torch.arange(first, stop, device=device)
        pages = batch.pages[places.masked_fill_(is_unused, 0)].masked_fill_(is_unused, 0)
        keys, values = _read_cache(cache, pages, (key_dim, value_dim))
        yield (
            slice(starts[run.start], starts[run.stop]),
            keys,
            values.masked_fill_(is_garbage[:, None, :, None], 0),
            ages,
        )


def _sides(cache: KVCache) -> list[tuple[Tensor, Tensor | None, int]]:
    """Return the keys and then the values, each with its scales and, if it is rotated, its bits."""
    key_bits, value_bits = CACHE_WIDTHS.get(cache.kind, (0, 0))
    return [(cache.keys, cache.key_scales, key_bits), (cache.values, cache.value_scales, value_bits)]


def rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def _runs(lengths: list[int], decode_count: int, most_slots: int) -> Iterator[slice]:
    """Yield the sequences that attend in one batch. Only decoding sequences are batched."""
    start = longest = 0
    for sequence, length in enumerate(lengths):
        longest = max(longest, length)
        if sequence > start and (sequence >= decode_count or (sequence + 1 - start) * longest > most_slots):
            yield slice(start, sequence)
            start, longest = sequence, length
    yield slice(start, len(lengths))


def _read_cache(cache: KVCache, pages: Tensor, dims: tuple[int, int]) -> Iterator[Tensor]:
    """Yield float32 copies of the keys and of the values, [sequences, kv_heads, slots, head_dim]."""
    for (stored, scales, bits), head_dim in zip(_sides(cache), dims, strict=True):
        entries = stored.index_select(0, pages.flatten())
        if scales is not None:
            own = scales.index_select(0, pages.flatten())
            entries = decode_entries(entries, own, bits, head_dim) if bits else decode_e4m3(entries, own)
        elif cache.kind == "fp8_e5m2":
            entries = decode_e5m2(entries)
        yield torch.unflatten(entries, 0, pages.shape).transpose(1, 2).flatten(2, 3).float()


def attend_to(
    queries: Tensor, keys: Tensor, values: Tensor, ages: Tensor, shape: AttentionShape, sinks: Tensor | None = None
) -> Tensor:
    """Attend from the last tokens of each sequence, [sequences, tokens, heads, head_dim], to the keys up to theirs."""
    sequences, tokens, heads, _ = queries.shape
    _, kv_heads, slots, _ = keys.shape
    # Heads of zeros fill up the short groups, so that no KV head has to be copied.
    padding = (shape.head_offset, kv_heads * shape.group_size - shape.head_offset - heads)
    queries = torch.unflatten(F.pad(queries, (0, 0, *padding)), 2, (kv_heads, -1)) * shape.scale
    result = queries.new_empty(*queries.shape[:-1], values.shape[-1])
    query_ages = torch.arange(tokens - 1, -1, -1, device=keys.device)
    band_tokens = max(_SCORES // (sequences * kv_heads * shape.group_size * slots), 1)
    for start in range(0, tokens, band_tokens):
        band = slice(start, start + band_tokens)
        seen = slots - max(tokens - band.stop, 0)
        distances = ages[:, None, None, None, :seen] - query_ages[band, None]
        hidden = (distances < 0) | (distances >= (shape.window or slots))
        scores = torch.einsum("sthgf,shcf->shgtc", queries[:, band], keys[:, :, :seen])
        if shape.soft_cap is not None:
            scores = (scores / shape.soft_cap).tanh() * shape.soft_cap
        weights = scores.masked_fill_(hidden, -math.inf).softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - F.pad(sinks, padding).view(kv_heads, -1, 1, 1)).sigmoid()
        result[:, band] = torch.einsum("shgtc,shcf->sthgf", weights, values[:, :, :seen])
    return result.flatten(2, 3).flatten(0, 1)[:, shape.head_offset : shape.head_offset + heads]
