"""How many cache pages a sequence holds. Layers with the same window, or with none, share a pool and a page table.

In a pool with a window, a sequence's pages form a ring: new tokens overwrite those that the window has left.
"""

import math

from qkernels import PAGE_TOKENS

Window = int | None

# A ring has this much room beyond its window, or a second window if that is less: the size of a prefill chunk.
_RING_CHUNK_TOKENS = 512


def pages_for(tokens: int, window: Window = None) -> int:
    pages = math.ceil(tokens / PAGE_TOKENS)
    return pages if window is None else min(pages, _ring_pages(window))


def furthest_stop(start: int, window: int) -> int:
    """A chunk from `start` must end here, or it would overwrite what its own first token sees."""
    return (max(start + 1 - window, 0) // PAGE_TOKENS + _ring_pages(window)) * PAGE_TOKENS


def _ring_pages(window: int) -> int:
    # One more, since a window may begin anywhere in a page.
    return math.ceil((window - 1 + min(window, _RING_CHUNK_TOKENS)) / PAGE_TOKENS) + 1
