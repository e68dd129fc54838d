"""One step's input, and its form on the wire: two int32 tensors."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qkernels import PAGE_TOKENS, PagedBatch

from ..paging import Window, pages_for

HEADER_LENGTH = 7
# Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Mapping[Window, Sequence[int]]  # by position; a short list is repeated
    rope_length: int  # RoPE takes the sequence to be at least this long
    logit_rows: int  # logits are wanted for this many of the last tokens

    @classmethod
    def for_warm_up(cls, tokens: int, windows: Sequence[Window]) -> Self:
        """It overwrites page 0, which every cache has and nothing uses yet."""
        return cls([0] * tokens, 0, dict.fromkeys(windows, (0,)), rope_length=0, logit_rows=tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    rope_lengths: Tensor
    logit_rows: Tensor
    paged: Mapping[Window, PagedBatch]

    @classmethod
    def unpack(cls, header: Tensor, body: Tensor, windows: Sequence[Window], device: torch.device) -> Self:
        _, tokens, logit_count, sequences, width, decode_count, longest_query = header.tolist()
        sizes = [*[tokens] * 3, logit_count, sequences + 1, sequences, *[tokens, sequences * width] * len(windows)]
        padded = body.to(device).split_with_sizes([size + -size % _ALIGNMENT for size in sizes])
        sections = [section[:size] for section, size in zip(padded, sizes, strict=True)]
        token_ids, positions, rope_lengths, logit_rows, starts, lengths, *pools = sections
        paged = {
            window: PagedBatch(slots, starts, lengths, table.view(sequences, width), decode_count, longest_query)
            for window, slots, table in zip(windows, pools[0::2], pools[1::2], strict=True)
        }
        return cls(token_ids, positions, rope_lengths, logit_rows, paged)


def pack_batch(chunks: Sequence[Chunk], windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """Return a header, which begins with the length of the body, and the body. One-token chunks should come first."""
    counts = [len(chunk.token_ids) for chunk in chunks]
    starts = list(itertools.accumulate(counts, initial=0))
    spans = [range(chunk.start, chunk.start + count) for chunk, count in zip(chunks, counts, strict=True)]
    width = pages_for(max(span.stop for span in spans))
    sections = [
        [token for chunk in chunks for token in chunk.token_ids],
        [position for span in spans for position in span],
        [max(chunk.rope_length, at + 1) for chunk, span in zip(chunks, spans, strict=True) for at in span],
        [row for chunk, end in zip(chunks, starts[1:], strict=True) for row in range(end - chunk.logit_rows, end)],
        starts,
        [span.stop for span in spans],
    ]
    for window in windows:
        tables = [list(itertools.islice(itertools.cycle(chunk.pages[window]), width)) for chunk in chunks]
        placed = ((table, at) for table, span in zip(tables, spans, strict=True) for at in span)
        sections.append([table[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for table, at in placed])
        sections.append(list(itertools.chain(*tables)))
    body: list[int] = []
    for section in sections:
        body += section + [0] * (-len(section) % _ALIGNMENT)
    decode_count = len(list(itertools.takewhile(lambda count: count == 1, counts)))
    header = [len(body), starts[-1], len(sections[3]), len(chunks), width, decode_count, max(counts)]
    return torch.tensor(header, dtype=torch.int32), torch.tensor(body, dtype=torch.int32)
