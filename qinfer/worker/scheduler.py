"""Which tokens run in the next step, and in which pages. It touches no tensor."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from ..messages import Limits
from ..paging import Window, furthest_stop, pages_for
from ..planning.activations import LOGIT_ROWS
from .batch import Chunk


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: list[int]
    wants_all_logits: bool = False
    cached: int = 0  # tokens whose keys and values are in `pages`
    reported: int = 0  # tokens whose logits have been asked for, if all are wanted
    pages: dict[Window, list[int]] = field(default_factory=dict)
    rope_length: int = 0  # its length when it was first prefilled, or when it passed a switch of frequencies


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives its own up and is computed again later.

    Any one sequence must fit in the cache, so the oldest always gets on.
    """

    def __init__(self, limits: Limits, rope_switches: Collection[int]) -> None:
        self._limits = limits
        self._rope_switches = rope_switches
        # Stacks: pages are reused before new ones are touched, which keeps a CPU cache's resident memory low.
        self._free_pages = {window: list(reversed(range(pages))) for window, pages in limits.pages.items()}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def free_pages(self) -> dict[Window, int]:
        return {window: len(free) for window, free in self._free_pages.items()}

    def add(self, sequence: Sequence) -> None:
        sequence.rope_length = len(sequence.tokens)
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence.pages else self._waiting).remove(sequence)
        self._release(sequence)

    def next_step(self) -> list[tuple[Sequence, Chunk]]:
        """Return the chunks to run, shortest first, and count them as cached."""
        self._grow_running()
        self._admit_waiting()
        step, tokens_left, logit_rows_left = [], self._limits.step_tokens, LOGIT_ROWS
        for sequence in self._running:
            most = min(tokens_left, logit_rows_left) if sequence.wants_all_logits else tokens_left
            if most:
                chunk = self._take_chunk(sequence, most)
                step.append((sequence, chunk))
                tokens_left -= len(chunk.token_ids)
                logit_rows_left -= chunk.logit_rows if sequence.wants_all_logits else 0
        return sorted(step, key=lambda entry: len(entry[1].token_ids))

    def _grow_running(self) -> None:
        served = 0
        while served < len(self._running):
            if self._reserve(self._running[served]):
                served += 1
            else:
                youngest = self._running.pop()
                self._release(youngest)
                self._waiting.appendleft(youngest)

    def _admit_waiting(self) -> None:
        pending = sum(len(sequence.tokens) - sequence.cached for sequence in self._running)
        while self._waiting and pending < self._limits.step_tokens and len(self._running) < self._limits.sequences:
            if not self._reserve(self._waiting[0]):
                return
            self._running.append(self._waiting.popleft())
            pending += len(self._running[-1].tokens)

    def _take_chunk(self, sequence: Sequence, most: int) -> Chunk:
        if any(sequence.rope_length <= switch < len(sequence.tokens) for switch in self._rope_switches):
            # The cached keys were rotated by frequencies that no longer hold.
            sequence.rope_length, sequence.cached = len(sequence.tokens), 0
        start = sequence.cached
        stop = min(start + most, len(sequence.tokens), *(furthest_stop(start, w) for w in sequence.pages if w))
        sequence.cached = stop
        if sequence.wants_all_logits:
            logit_rows = max(stop - sequence.reported, 0)
            sequence.reported += logit_rows
        else:
            logit_rows = int(stop == len(sequence.tokens))
        return Chunk(sequence.tokens[start:stop], start, sequence.pages, sequence.rope_length, logit_rows)

    def _reserve(self, sequence: Sequence) -> bool:
        needed = {w: pages_for(len(sequence.tokens), w) - len(sequence.pages.get(w, ())) for w in self._free_pages}
        if any(count > len(self._free_pages[window]) for window, count in needed.items()):
            return False
        for window, count in needed.items():
            sequence.pages.setdefault(window, []).extend(self._free_pages[window].pop() for _ in range(count))
        return True

    def _release(self, sequence: Sequence) -> None:
        for window, pages in sequence.pages.items():
            self._free_pages[window] += reversed(pages)
        sequence.pages, sequence.cached = {}, 0
