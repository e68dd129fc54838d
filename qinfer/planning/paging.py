"""Page arithmetic for the KV cache. Layers with the same sliding window, or none, share a pool and a page table.

With a sliding window, a sequence frees the pages that have fallen out of it.
"""

import math

from qkernels import PAGE_TOKENS

from ..loaders import STATE, Pool

Window = int | None

# A sequence's room for a prefill chunk beyond its sliding window: this many tokens, or one window if that is less.
_WINDOW_CHUNK_TOKENS = 512
# The recurrent states of one sequence: its own, and snapshots of its prompt and its answer for the next turn of a chat.
_STATES = 3


def pages_for(tokens: int, window: Pool = None) -> int:
    if window == STATE:
        return _STATES if tokens else 0
    pages = math.ceil(tokens / PAGE_TOKENS)
    return pages if window is None else min(pages, _most_pages(window))


def first_page(position: int, window: Window) -> int:
    """Return the index of the first page that the token at `position` attends to."""
    return 0 if window is None else max(position + 1 - window, 0) // PAGE_TOKENS


def furthest_stop(start: int, window: int) -> int:
    """Return where a chunk from `start` must end at the latest, to stay within a sequence's pages."""
    return (first_page(start, window) + _most_pages(window)) * PAGE_TOKENS


def _most_pages(window: int) -> int:
    # One more, since a window may begin anywhere in a page.
    return math.ceil((window - 1 + min(window, _WINDOW_CHUNK_TOKENS)) / PAGE_TOKENS) + 1
