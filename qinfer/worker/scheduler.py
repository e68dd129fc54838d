"""The scheduler: chooses the next step's tokens and allocates their KV cache pages. It touches no tensor."""

import hashlib
import itertools
from array import array
from collections import deque
from collections.abc import Collection, Container
from dataclasses import dataclass, field

from qkernels import PAGE_TOKENS

from ..loaders import STATE, Rope
from ..model.batch import Chunk, PageTable, page_table
from ..planning.activations import LOGIT_ROWS
from ..planning.paging import Window, first_page, furthest_stop, pages_for
from .messages import Limits, Occupancy
from .pages import PagePool
from .states import LEAST_SAVED_TOKENS, SequenceState, StatePool


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: list[int]
    wants_all_logits: bool = False
    cached: int = 0  # tokens whose keys and values are in its pages
    reported: int = 0  # the first position whose logits are still wanted
    reused: int | None = None  # prompt tokens that were found in the prefix cache
    rope_length: int = 0  # its length when it was first prefilled, or when it passed a switch of frequencies
    tables: dict[Window, PageTable] = field(default_factory=dict)
    # Each page table's first live entry. Earlier pages have left the sliding window, and were freed.
    first_pages: dict[Window, int] = field(default_factory=dict)
    settled_length: int = 0  # while it decodes up to this length, its pages and their keys need no change
    keys: list[bytes] = field(default_factory=list)  # its full pages' hashes, each of all the tokens up to its end
    awaited: bytes = b""  # the key of a page that it needs, and that another sequence is about to compute
    state: SequenceState | None = None  # while it runs, in a model with recurrent states

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


Step = list[tuple[Sequence, Chunk]]


class Scheduler:
    """Schedules sequences first come, first served, with chunked prefill.

    When the KV cache is full, the newest sequence is preempted: its pages are freed, and it is prefilled again later.
    Any one sequence must fit in the cache, so the oldest always makes progress.
    """

    def __init__(self, limits: Limits, ropes: Collection[Rope]) -> None:
        self._limits = limits
        self._switches = {rope.long_after for rope in ropes if rope.long_after and rope.long_frequencies}
        self._stretches = {rope.long_after for rope in ropes if rope.long_after and rope.growth is not None}
        self._pools = {window: PagePool(pages) for window, pages in limits.pages.items() if window != STATE}
        self._states = StatePool(limits.pages[STATE]) if STATE in limits.pages else None
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._preemptions = 0
        # The sequence that last found too few pages, and how many must be free in each pool before it tries again.
        self._blocked: Sequence | None = None
        self._pages_needed: dict[Window, int] = {}

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def occupancy(self) -> Occupancy:
        pages, free = (sum(counts) for counts in zip(*((p.size, p.free) for p in self._pools.values()), strict=True))
        return Occupancy(len(self._running), len(self._waiting), pages - free, pages, self._preemptions)

    def add(self, sequence: Sequence) -> None:
        sequence.rope_length = len(sequence.tokens)
        sequence.reported = 0 if sequence.wants_all_logits else len(sequence.tokens) - 1
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence.tables else self._waiting).remove(sequence)
        self._release(sequence)
        if sequence is self._blocked:
            self._blocked = None

    def disown_pages(self, sequence: Sequence) -> None:
        """Remove a sequence's pages from the prefix cache. An overflow also spoils the earlier tokens of its chunk."""
        pools = [*self._pools.values(), *([self._states.slots] if self._states else [])]
        for pool, key in itertools.product(pools, sequence.keys):
            pool.forget(key)

    def next_step(self) -> Step:
        """Return the chunks to run, shortest first, and count them as cached.

        Decodes come first. The oldest prefill gets half of the tokens left, and the rest go to the shortest ones.
        """
        if self._states:
            self._states.begin_step()
        self._grow_running()
        self._admit_waiting()
        step: Step = []
        prompts = []
        for sequence in self._running:
            tokens, start = sequence.tokens, sequence.cached
            if len(tokens) != start + 1:
                prompts.append(sequence)
            elif len(step) < self._limits.step_tokens:
                # What `_take_chunk` does for one token, written out because a step may have hundreds of these.
                chunk = Chunk(tokens[start:], start, sequence.tables, sequence.rope_length, 1)
                sequence.cached = sequence.reported = start + 1
                if not sequence.cached % PAGE_TOKENS:
                    self._publish(sequence, start // PAGE_TOKENS)
                if sequence.state:
                    self._advance_state(sequence, chunk, decodes=True)
                step.append((sequence, chunk))
        return step + self._prompt_chunks(prompts, self._limits.step_tokens - len(step))

    def step_ahead(self, sequences: list[Sequence]) -> Step | None:
        """Return a decoding step for the tokens that these sequences are about to get, or None if a usual one is due.

        Its chunks lack their tokens. Call `confirm` for each sequence once it has its token.
        """
        if len(sequences) != len(self._running) or self._may_admit():
            return None
        if self._states:
            self._states.begin_step()
        for sequence in sequences:
            length = len(sequence.tokens) + 1
            if length > sequence.settled_length and not (
                self._before_switch(sequence, 1) and self._reserve(sequence, length)
            ):
                return None
        step = [(each, Chunk((0,), each.cached, each.tables, each.rope_length, 1)) for each in sequences]
        for sequence, chunk in step:
            if self._states and sequence.state:
                chunk.state_source, chunk.state_targets = self._states.advance(sequence.state)
        return step

    def confirm(self, sequence: Sequence) -> None:
        """Count the last token as cached by `step_ahead`. Only now can its page enter the prefix cache."""
        sequence.cached = sequence.reported = len(sequence.tokens)
        if not sequence.cached % PAGE_TOKENS:
            self._publish(sequence, sequence.cached // PAGE_TOKENS - 1)
            if self._states and sequence.state:
                self._states.take_snapshot_if_due(sequence.state, sequence.keys, sequence.cached, decodes=True)

    @property
    def spare_draft_tokens(self) -> int:
        """The most that the drafts of a decoding step may have together."""
        spare = self._limits.verified_rows - len(self._running)
        return min(spare, self._states.spare_slots(len(self._running))) if self._states else spare

    def reserve_draft(self, sequence: Sequence, chunk: Chunk, most: int) -> int:
        """Make room for a draft after a decoding chunk, and return for how many tokens. It preempts nothing.

        Call `accept` once the sequence has the step's tokens.
        """
        stop = sequence.cached + self._before_switch(sequence, min(most, self.spare_draft_tokens))
        for window, table in sequence.tables.items():
            stop = min(stop, (len(table) + self._pools[window].free) * PAGE_TOKENS)
            stop = min(stop, furthest_stop(chunk.start, window)) if window else stop
        for window, table in sequence.tables.items():
            table.extend(self._pools[window].take() for _ in range(pages_for(stop) - len(table)))
        count = max(stop - sequence.cached, 0)
        if self._states and sequence.state:
            chunk.state_targets = [*chunk.state_targets, *self._states.add_draft(sequence.state, count)]
        return count

    def accept(self, sequence: Sequence) -> None:
        """Count the tokens that the sequence took from its draft as cached, and free the room of the others."""
        start, stop = sequence.cached, len(sequence.tokens) - 1
        sequence.cached = sequence.reported = stop
        for place in range(start // PAGE_TOKENS, stop // PAGE_TOKENS):
            self._publish(sequence, place)
        for window, table in sequence.tables.items():
            self._pools[window].release(table[pages_for(stop + 1) :])
            del table[pages_for(stop + 1) :]
        if self._states and sequence.state:
            self._states.accept(sequence.state, sequence.keys, start, stop - start)

    def _before_switch(self, sequence: Sequence, most: int) -> int:
        """Return how many of `most` further tokens can run with the sequence's present RoPE frequencies."""
        return min([most, *(each - len(sequence.tokens) for each in self._switches if each >= sequence.rope_length)])

    def _prompt_chunks(self, prompts: list[Sequence], tokens_left: int) -> Step:
        set_aside = min(prompts[0].pending, (tokens_left + 1) // 2) if prompts else 0
        chunks, spare_rows = [], LOGIT_ROWS
        for sequence in sorted(prompts, key=lambda sequence: sequence.pending):
            set_aside *= sequence is not prompts[0]
            most = min(tokens_left - set_aside, sequence.pending, sequence.reported - sequence.cached + 1 + spare_rows)
            if most:
                chunk = self._take_chunk(sequence, most)
                chunks.append((sequence, chunk))
                tokens_left -= len(chunk.token_ids)
                spare_rows -= max(chunk.logit_rows - 1, 0)
        return sorted(chunks, key=lambda entry: len(entry[1].token_ids))

    def _grow_running(self) -> None:
        for sequence in [each for each in self._running if len(each.tokens) > each.settled_length]:
            # One with no tables has been preempted for an older one.
            while sequence.tables and not self._reserve(sequence, len(sequence.tokens)):
                youngest = self._running.pop()
                self._release(youngest)
                self._waiting.appendleft(youngest)
                self._preemptions += 1

    def _admit_waiting(self) -> None:
        """Admit waiting sequences. One whose prefix another is about to compute waits for it, and lets others pass."""
        if not self._may_admit():
            return
        coming = {key for each in self._running for key in each.keys[each.cached // PAGE_TOKENS :]}
        passed = []
        while self._may_admit():
            sequence = self._waiting[0]
            if sequence.awaited not in coming:
                sequence.awaited = self._awaited_key(sequence, coming)
            if sequence.awaited in coming:
                passed.append(self._waiting.popleft())
            elif self._reserve(sequence, len(sequence.tokens)):
                self._running.append(self._waiting.popleft())
                coming.update(sequence.keys[sequence.cached // PAGE_TOKENS :])
                sequence.reused = sequence.cached if sequence.reused is None else sequence.reused
                self._blocked = None  # it may share these pages, and so need fewer
            else:
                self._block(sequence)
                break
        self._waiting.extendleft(reversed(passed))

    def _may_admit(self) -> bool:
        has_room = len(self._running) < self._limits.sequences and (not self._states or self._states.has_room)
        return has_room and bool(self._waiting) and not self._is_blocked(self._waiting[0])

    def _awaited_key(self, sequence: Sequence, coming: Container[bytes]) -> bytes:
        """Return the key of the first page that it lacks, or of the page at which a snapshot is about to be taken."""
        usable = self._usable_keys(sequence)
        pages, shared = self._cached_pages(usable)
        if (shared - pages) * PAGE_TOKENS >= LEAST_SAVED_TOKENS and usable[shared - 1] in coming:
            return usable[shared - 1]
        return next(iter(usable[shared:]), b"")

    def _block(self, sequence: Sequence) -> None:
        """Take back the cached prefix of a sequence that did not fit, and note how many free pages it needs."""
        missing = self._missing_pages(sequence, len(sequence.tokens))
        short = {window: count - self._pools[window].free for window, count in missing.items()}
        self._release(sequence)
        self._blocked = sequence
        self._pages_needed = {window: self._pools[window].free + count for window, count in short.items()}

    def _is_blocked(self, sequence: Sequence) -> bool:
        """True if another try would fail too. A try walks the whole cached prefix, which takes milliseconds."""
        return (
            sequence is self._blocked
            and any(self._pools[window].free < count for window, count in self._pages_needed.items())
            and not all(sequence.awaited in pool for pool in self._pools.values())
        )

    def _take_chunk(self, sequence: Sequence, most: int) -> Chunk:
        start = sequence.cached
        stop = min([start + most, *(furthest_stop(start, window) for window in self._pools if window)])
        if sequence.state:
            stop = min([stop, *sequence.state.stops])
        logit_rows = max(stop - sequence.reported, 0)
        sequence.cached, sequence.reported = stop, sequence.reported + logit_rows
        for place in range(start // PAGE_TOKENS, stop // PAGE_TOKENS):
            self._publish(sequence, place)
        chunk = Chunk(sequence.tokens[start:stop], start, sequence.tables, sequence.rope_length, logit_rows)
        self._advance_state(sequence, chunk, decodes=False)
        return chunk

    def _advance_state(self, sequence: Sequence, chunk: Chunk, decodes: bool) -> None:
        if self._states and sequence.state:
            chunk.state_source, chunk.state_targets = self._states.advance(sequence.state)
            self._states.take_snapshot_if_due(sequence.state, sequence.keys, sequence.cached, decodes)

    def _publish(self, sequence: Sequence, place: int) -> None:
        self._hash_pages(sequence)
        for window, table in sequence.tables.items():
            self._pools[window].publish(table[place], sequence.keys[place])

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        """Allocate pages for `length` tokens, or with a sliding window for one step's.

        Return False if too few are free.
        """
        self._update_keys(sequence)
        if not sequence.tables:
            self._reuse_prefix(sequence)
        # Its last page gets a key once it is full, and a new page follows one token later.
        settled_length = length + (-length % PAGE_TOKENS or 1) - 1
        for window, table in sequence.tables.items():
            if window is not None:
                first = first_page(sequence.cached, window)
                self._pools[window].release(table[sequence.first_pages[window] : first])
                sequence.first_pages[window] = first
                settled_length = min(settled_length, (first + 1) * PAGE_TOKENS + window - 1)
        missing = self._missing_pages(sequence, length)
        if any(count > self._pools[window].free for window, count in missing.items()):
            return False
        for window, count in missing.items():
            for _ in range(count):
                sequence.tables[window].append(self._pools[window].take())
        if length == sequence.cached + 1:
            sequence.settled_length = min([settled_length, *(each for each in self._switches if each >= length)])
        return True

    def _missing_pages(self, sequence: Sequence, length: int) -> dict[Window, int]:
        return {
            window: min(pages_for(length), sequence.first_pages[window] + pages_for(length, window)) - len(table)
            for window, table in sequence.tables.items()
        }

    def _reuse_prefix(self, sequence: Sequence) -> None:
        count, shared = self._cached_pages(self._usable_keys(sequence))
        if self._states:
            count *= self._states.has_room
            sequence.state = self._states.admit(sequence.keys, count, shared, len(sequence.tokens))
        sequence.cached = count * PAGE_TOKENS
        for window, pool in self._pools.items():
            first = sequence.first_pages[window] = first_page(sequence.cached, window)
            sequence.tables[window] = page_table([0] * first + list(map(pool.share, sequence.keys[first:count])))

    def _usable_keys(self, sequence: Sequence) -> list[bytes]:
        """Return the keys of the pages that may come from the prefix cache.

        Positions whose logits are wanted must run.
        """
        self._update_keys(sequence)
        return sequence.keys[: sequence.reported // PAGE_TOKENS]

    def _cached_pages(self, keys: list[bytes]) -> tuple[int, int]:
        """Return the longest prefix cache hit in pages, and the longest if no snapshot of the state were needed.

        Every pool must have the pages that its window still sees.
        """
        longest, shared, last_missing = 0, 0, dict.fromkeys(self._pools, -1)
        for place, key in enumerate(keys):
            last_missing |= {window: place for window, pool in self._pools.items() if key not in pool}
            if all(at < first_page((place + 1) * PAGE_TOKENS, window) for window, at in last_missing.items()):
                shared = place + 1
                longest = shared if not self._states or key in self._states.slots else longest
            elif last_missing.get(None, -1) >= 0:
                break
        return longest, shared

    def _update_keys(self, sequence: Sequence) -> None:
        tokens, keys = sequence.tokens, sequence.keys
        if self._switches and any(sequence.rope_length <= switch < len(tokens) for switch in self._switches):
            # The cached keys were rotated by frequencies that no longer hold.
            self._release(sequence)
            sequence.rope_length = len(tokens)
            keys.clear()
        self._hash_pages(sequence)

    def _hash_pages(self, sequence: Sequence) -> None:
        tokens, keys = sequence.tokens, sequence.keys
        for start in range(len(keys) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
            before = keys[-1] if keys else self._rope_regime(sequence.rope_length)
            # A cryptographic hash, so that no user can craft a collision with another's prefix.
            keys.append(hashlib.sha256(before + array("q", tokens[start : start + PAGE_TOKENS]).tobytes()).digest())

    def _rope_regime(self, length: int) -> bytes:
        """Return the hash that a sequence's page keys start from. It is equal where the RoPE frequencies are equal."""
        regime = [length > switch for switch in self._switches], [max(length, start) for start in self._stretches]
        return hashlib.sha256(repr(regime).encode()).digest()

    def _release(self, sequence: Sequence) -> None:
        # Release in reverse, so that the end of a sequence, which the fewest others share, is evicted first.
        for window, table in sequence.tables.items():
            self._pools[window].release(reversed(table[sequence.first_pages[window] :]))
        if self._states and sequence.state:
            self._states.release(sequence.state)
        sequence.tables, sequence.cached, sequence.settled_length, sequence.state = {}, 0, 0, None
