"""One step's input, and its form on the wire: two int32 tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qkernels import PAGE_TOKENS, PagedBatch

from ..budget import pages_for

HEADER_LENGTH = 11
# Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]
    rope_regime: int
    logit_rows: int  # logits are wanted for this many of the last tokens

    @classmethod
    def for_warm_up(cls, tokens: int) -> Self:
        """It overwrites page 0, which every cache has and nothing uses yet."""
        return cls([0] * tokens, 0, [0] * pages_for(tokens), rope_regime=0, logit_rows=tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    rope_regimes: Tensor
    logit_rows: Tensor
    paged: PagedBatch

    @classmethod
    def unpack(cls, header: Tensor, body: Tensor, device: torch.device) -> Self:
        _, decode_count, longest_query, *sizes = header.tolist()
        padded = body.to(device).split_with_sizes([size + -size % _ALIGNMENT for size in sizes])
        sections = [section[:size] for section, size in zip(padded, sizes, strict=True)]
        token_ids, positions, regimes, logit_rows, slots, starts, lengths, table = sections
        paged = PagedBatch(slots, starts, lengths, table.view(len(lengths), -1), decode_count, longest_query)
        return cls(token_ids, positions, regimes, logit_rows, paged)


def pack_batch(chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
    """Return a header, which begins with the length of the body, and the body. One-token chunks should come first."""
    counts = [len(chunk.token_ids) for chunk in chunks]
    starts = list(itertools.accumulate(counts, initial=0))
    spans = [(chunk, range(chunk.start, chunk.start + count)) for chunk, count in zip(chunks, counts, strict=True)]
    width = max(len(chunk.pages) for chunk in chunks)
    sections = [
        [token for chunk in chunks for token in chunk.token_ids],
        [position for _, span in spans for position in span],
        [chunk.rope_regime for chunk, span in spans for _ in span],
        [row for chunk, end in zip(chunks, starts[1:], strict=True) for row in range(end - chunk.logit_rows, end)],
        [chunk.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for chunk, span in spans for at in span],
        starts,
        [span.stop for _, span in spans],
        [page for chunk in chunks for page in (*chunk.pages, *[0] * (width - len(chunk.pages)))],
    ]
    body: list[int] = []
    for section in sections:
        body += section + [0] * (-len(section) % _ALIGNMENT)
    decode_count = len(list(itertools.takewhile(lambda count: count == 1, counts)))
    header = [len(body), decode_count, max(counts), *map(len, sections)]
    return torch.tensor(header, dtype=torch.int32), torch.tensor(body, dtype=torch.int32)
