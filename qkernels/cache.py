"""The paged KV cache of one layer, and what attention must know to read it."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .arena import Memory, empty_in
from .codecs.grid_cache import entry_bytes

# Rotated integers (codecs/grid_cache.py). Of two widths, the first is the keys' and the second the values'.
GridCacheKind = Literal[
    "int8", "int6", "int4", "int8,int6", "int8,int4", "int6,int8", "int6,int4", "int4,int8", "int4,int6"
]
# "plain" is the compute dtype, "fp8" is e4m3 with a scale for each token and head, "fp8_e5m2" has no scale.
CacheKind = Literal["plain", "fp8", "fp8_e5m2", GridCacheKind]
# The bits of the keys and of the values, for each rotated kind.
CACHE_WIDTHS: dict[CacheKind, tuple[int, int]] = {
    kind: (int(kind[3]), int(kind[-1])) for kind in get_args(GridCacheKind)
}

PAGE_TOKENS = 16
NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's paged keys and values. Slots that were never written hold garbage, NaN included.

    keys, values:             [pages, kv_heads, PAGE_TOKENS, head_dim]; uint8 unless the kind is "plain"
    key_scales, value_scales: [pages, kv_heads, PAGE_TOKENS] float32, only if the kind is "fp8"

    A rotated kind has an entry's bytes in the place of head_dim, and two float16 scales for each entry.
    """

    kind: CacheKind
    dtype: torch.dtype  # the compute dtype
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.keys, self.values, self.key_scales, self.value_scales) if each is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


@dataclass(frozen=True, slots=True)
class CacheLayout:
    kind: CacheKind
    kv_heads: int
    head_dim: int
    dtype: torch.dtype  # the compute dtype
    value_dim: int | None = None  # if it is not `head_dim`, as in latent attention

    @property
    def page_bytes(self) -> int:
        return sum(_tensor_bytes_of_a_page(self))

    def tensor_bytes(self, pages: int) -> list[int]:
        return [pages * size for size in _tensor_bytes_of_a_page(self)]

    def empty(self, pages: int, memory: Memory) -> KVCache:
        slots, dims = (pages, self.kv_heads, PAGE_TOKENS), (self.head_dim, self.value_dim or self.head_dim)
        if widths := CACHE_WIDTHS.get(self.kind):
            keys, values = (
                empty_in(memory, (*slots, entry_bytes(*each)), torch.uint8) for each in zip(widths, dims, strict=True)
            )
            return KVCache(
                self.kind, self.dtype, keys, values, *(empty_in(memory, (*slots, 2), torch.float16) for _ in widths)
            )
        dtype = self.dtype if self.kind == "plain" else torch.uint8
        keys, values = (empty_in(memory, (*slots, dim), dtype) for dim in dims)
        scales = (empty_in(memory, slots, torch.float32) if self.kind == "fp8" else None for _ in range(2))
        return KVCache(self.kind, self.dtype, keys, values, *scales)


class AttentionShape(NamedTuple):
    """Query head h reads KV head (h + head_offset) // group_size, so the first and last groups may be short."""

    group_size: int
    head_offset: int
    scale: float
    window: int | None  # how many positions a token sees, its own included
    soft_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where the tokens of one step sit in the cache. All tensors are contiguous int32.

    The step's tokens are the last ones of their sequences, laid end to end. A backend that replays steps also gets
    padding: decoding sequences with NO_SLOT and no context, whose attention is zero.

    slots:           [tokens] page * PAGE_TOKENS + place in the page
    query_starts:    [sequences + 1] where each sequence's tokens begin
    context_lengths: [sequences] counting this step's tokens
    pages:           each sequence's pages by position; those before its window are never read
    page_starts:     [sequences] where each sequence's pages begin in `pages`
    """

    slots: Tensor
    query_starts: Tensor
    context_lengths: Tensor
    pages: Tensor
    page_starts: Tensor
    decode_count: int  # the first this many sequences are decoding, with one token each
    longest_query: int


# Cached, because planning asks about every layer of every rank many times.
@functools.lru_cache(maxsize=256)
def _tensor_bytes_of_a_page(layout: CacheLayout) -> tuple[int, ...]:
    return tuple(tensor.nbytes for tensor in layout.empty(1, torch.device("meta")).tensors)
