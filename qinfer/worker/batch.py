"""One step's input, and its form on the wire: two int32 tensors."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qkernels import NO_SLOT, PAGE_TOKENS, PagedBatch

from ..paging import Window, pages_for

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


class Header(NamedTuple):
    body_length: int
    tokens: int
    sequences: int
    decode_count: int
    longest_query: int
    logit_count: int


HEADER_LENGTH = len(Header._fields)


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    rope_lengths: Tensor
    logit_rows: Tensor  # only the first `logit_count` mean anything
    paged: Mapping[Window, PagedBatch]

    @classmethod
    def unpack(cls, header: Header, body: Tensor, windows: Sequence[Window]) -> Self:
        """Views of the body. Where each begins depends only on the numbers of tokens and of sequences."""
        tokens, sequences = header.tokens, header.sequences
        sizes = [*[tokens] * 4, sequences + 1, sequences, *[tokens, sequences] * len(windows)]
        *padded, pages = body.tensor_split(list(itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)))
        sections = [section[:size] for section, size in zip(padded, sizes, strict=True)]
        token_ids, positions, rope_lengths, logit_rows, starts, lengths, *pools = sections
        paged = {
            window: PagedBatch(slots, starts, lengths, pages, page_starts, header.decode_count, header.longest_query)
            for window, slots, page_starts in zip(windows, pools[0::2], pools[1::2], strict=True)
        }
        return cls(token_ids, positions, rope_lengths, logit_rows, paged)


def pack_batch(chunks: Sequence[Chunk], windows: Sequence[Window], padding: int = 0) -> tuple[Header, Tensor]:
    """One-token chunks should come first. `padding` adds that many more, which neither write nor read the cache."""
    counts, zeros = [len(chunk.token_ids) for chunk in chunks] + [1] * padding, [0] * padding
    starts = list(itertools.accumulate(counts, initial=0))
    spans = [range(chunk.start, chunk.start + len(chunk.token_ids)) for chunk in chunks]
    logit_rows = [
        row for each, end in zip(chunks, starts[1:], strict=False) for row in range(end - each.logit_rows, end)
    ]
    sections = [
        [token for chunk in chunks for token in chunk.token_ids] + zeros,
        [position for span in spans for position in span] + zeros,
        [max(chunk.rope_length, at + 1) for chunk, span in zip(chunks, spans, strict=True) for at in span] + zeros,
        logit_rows + [0] * (starts[-1] - len(logit_rows)),
        starts,
        [span.stop for span in spans] + zeros,
    ]
    pages: list[int] = []
    for window in windows:
        slots, page_starts = list[int](), []
        for chunk, span in zip(chunks, spans, strict=True):
            page_starts.append(first := len(pages))
            pages += itertools.islice(itertools.cycle(chunk.pages[window]), pages_for(span.stop))
            slots += (pages[first + at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span)
        sections += [slots + [NO_SLOT] * padding, page_starts + zeros]
    body: list[int] = []
    for section in (*sections, pages):
        body += section + [0] * (-len(section) % _ALIGNMENT)
    decode_count = len(list(itertools.takewhile(lambda count: count == 1, counts)))
    header = Header(len(body), starts[-1], len(counts), decode_count, max(counts), len(logit_rows))
    return header, torch.frombuffer(array("i", body), dtype=torch.int32)
