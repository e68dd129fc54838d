"""One step's batch, and its packed form for sending between ranks: two int32 tensors."""

import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qkernels import MOST_SAVING_TOKENS, NO_SLOT, PAGE_TOKENS, PagedBatch, StateBatch

from ..loaders import STATE, Pool
from ..planning.paging import Window

# Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4

# A sequence's pages by position, as int32, so that packing a step only copies bytes.
PageTable: TypeAlias = "array[int]"


def page_table(pages: Iterable[int]) -> PageTable:
    return array("i", pages)


# Not frozen, which would make it several times slower to create, for every sequence of every step.
@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Mapping[Window, PageTable]  # page tables, which reach at least to its last token
    rope_length: int  # RoPE takes the sequence to be at least this long
    logit_rows: int  # logits are wanted for this many of the last tokens
    # With recurrent states: the slot that it starts from, and those that get the states after its last tokens.
    state_source: int = NO_SLOT
    state_targets: Sequence[int] = ()


class Header(NamedTuple):
    body_length: int
    tokens: int
    sequences: int
    decode_count: int
    longest_query: int
    logit_count: int
    has_runs: int = 0  # 1 if recurrent states take several of its one-token rows as one sequence
    fed_tokens: int = 0  # this many first token ids are not in the body: rank 0 has them on its device
    is_for_head: int = 0  # 1 if the prediction head is to run it


HEADER_LENGTH = len(Header._fields)


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    rope_lengths: Tensor
    logit_rows: Tensor  # only the first `logit_count` mean anything
    paged: Mapping[Window, PagedBatch]
    states: StateBatch | None

    @classmethod
    def unpack(cls, header: Header, body: Tensor, pools: Sequence[Pool]) -> Self:
        """Return a batch of views into `body`. Their offsets depend only on the numbers of tokens and sequences."""
        tokens, sequences = header.tokens, header.sequences
        sections, start = [], 0
        for size in (*[tokens] * 4, sequences + 1, sequences, *[tokens, sequences] * len(pools)):
            sections.append(body[start : start + size])
            start += _aligned(size)
        pages = body[start + header.has_runs * _aligned(tokens + 1) :]
        token_ids, positions, rope_lengths, logit_rows, starts, lengths, *of_pools = sections
        paged, states, shape = {}, None, (header.decode_count, header.longest_query)
        for pool, slots, of_sequences in zip(pools, of_pools[0::2], of_pools[1::2], strict=True):
            if pool == STATE and header.has_runs:
                states = StateBatch(body[start : start + tokens + 1], of_sequences, slots, 0, MOST_SAVING_TOKENS)
            elif pool == STATE:
                states = StateBatch(starts, of_sequences, slots, *shape)
            else:
                paged[pool] = PagedBatch(slots, starts, lengths, pages, of_sequences, *shape)
        return cls(token_ids, positions, rope_lengths, logit_rows, paged, states)


def pack_batch(
    chunks: Sequence[Chunk], pools: Sequence[Pool], padding: int = 0, as_rows: bool = False
) -> tuple[Header, Tensor]:
    """Pack chunks, one-token ones first. `padding` adds dummy one-token chunks, which touch no cache.

    With `as_rows`, attention takes each token as a decoding sequence of its own, with its chunk's page table. A step
    with drafts then has the shapes of a decoding step, and its chunks may come in any order.
    """
    lengths = [len(chunk.token_ids) for chunk in chunks]
    counts, first_positions = np.array(lengths), np.array([chunk.start for chunk in chunks])
    ends = counts.cumsum()
    # For each token: its chunk, its position, and how many tokens of its chunk follow it.
    owners = np.arange(len(chunks)).repeat(counts)
    following = (ends - 1)[owners] - np.arange(len(owners))
    positions = (first_positions + counts - 1)[owners] - following
    logit_rows = np.flatnonzero(following < np.array([chunk.logit_rows for chunk in chunks])[owners])
    rope_lengths = np.maximum(np.array([chunk.rope_length for chunk in chunks])[owners], positions + 1)
    token_ids = np.fromiter(itertools.chain.from_iterable([chunk.token_ids for chunk in chunks]), np.int32)

    tokens, longest = len(owners) + padding, 1 if as_rows else max(lengths)
    sequences = tokens if as_rows else len(chunks) + padding
    starts = np.concatenate([ends - counts, np.arange(len(owners), tokens + 1)])
    sections = [
        *(_section(values, tokens) for values in (token_ids, positions, rope_lengths, logit_rows)),
        _section(np.arange(tokens + 1) if as_rows else starts, sequences + 1),
        _section(positions + 1 if as_rows else first_positions + counts, sequences),
    ]
    tables = [chunk.pages[pool] for pool in pools if pool != STATE for chunk in chunks]
    pages, table_lengths = np.frombuffer(b"".join(tables), np.int32), np.array(list(map(len, tables)))
    starts_by_window = iter((table_lengths.cumsum() - table_lengths).reshape(-1, len(chunks)))
    for pool in pools:
        if pool == STATE:
            targets = np.full(len(owners), NO_SLOT)
            saves = following < np.array([len(chunk.state_targets) for chunk in chunks])[owners]
            targets[saves] = [slot for chunk in chunks for slot in chunk.state_targets]
            sources = np.array([chunk.state_source for chunk in chunks])
            sections += [_section(targets, tokens, NO_SLOT), _section(sources, sequences, NO_SLOT)]
        else:
            page_starts = next(starts_by_window)
            slots = pages[page_starts[owners] + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
            page_starts = page_starts[owners] if as_rows else page_starts
            sections += [_section(slots, tokens, NO_SLOT), _section(page_starts, sequences)]
    if has_runs := as_rows and STATE in pools and len(owners) > len(chunks):
        # Empty sequences fill it up, so that the shape depends on the tokens alone.
        sections.append(_section(starts, tokens + 1, tokens))
    body = np.concatenate([*sections, pages])

    decode_count = sequences if longest == 1 else int((counts > 1).argmax())
    header = Header(len(body), tokens, sequences, decode_count, longest, len(logit_rows), int(has_runs))
    return header, torch.from_numpy(body)


def _section(values: NDArray[np.integer], size: int, filler: int = 0) -> NDArray[np.int32]:
    section = np.full(_aligned(size), filler, np.int32)
    section[: len(values)] = values
    return section


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
