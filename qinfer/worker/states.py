"""The slots of recurrent states. A state cannot be cut back, so the prefix cache keeps snapshots of it.

A step reads a sequence's state from one slot and may write it to another. A snapshot therefore costs no copy: the slot
joins the prefix cache under the key of the page that has just been filled, and the sequence goes on in a new one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qkernels import NO_SLOT, PAGE_TOKENS

from .pages import PagePool

# A chat's next turn may differ in the last few tokens of this one's prompt, such as an opening <think>.
_UNSETTLED_TOKENS = 8
# A snapshot where two prompts part ends a step early, which is worth it only to save this many tokens.
LEAST_SAVED_TOKENS = 64
# Drafts get this many slots even at the cost of other chats' snapshots. A draft with weights has them in the plan.
_SURE_DRAFT_SLOTS = 3


@dataclass(slots=True)
class SequenceState:
    slot: int  # where its next step writes
    source: int  # where that step reads: its own slot, another that it holds, or NO_SLOT at its start
    stops: list[int]  # the lengths at which its prompt gets a snapshot, in rising order
    latest_key: bytes = b""  # of the snapshot of its answer, which the next one replaces
    drafted: list[int] = field(default_factory=list)  # the slots of the states after each token of its draft


class StatePool:
    """A sequence gets up to three snapshots: where it leaves an earlier prompt, of its prompt, and of its answer."""

    def __init__(self, slots: int) -> None:
        self.slots = PagePool(slots)
        # Snapshots and drafts' states that the last step read. No sequence of the same step may be given their slots.
        self._read: list[int] = []

    @property
    def has_room(self) -> bool:
        """True if one more sequence can hold a snapshot and have a slot of its own."""
        return self.slots.free >= 2

    def spare_slots(self, sequences: int) -> int:
        """Return how many slots drafts may take, and still leave each of the sequences its two latest snapshots.

        Snapshots may also keep half of the pool: a chat that loses its own must compute its whole history again.
        """
        free, protected = self.slots.free, min(self.slots.cached, self.slots.size // 2)
        return max(min(free - 2 * sequences, max(free - protected, _SURE_DRAFT_SLOTS)), 0)

    def begin_step(self) -> None:
        self.slots.release(self._read)
        self._read.clear()

    def admit(self, keys: Sequence[bytes], pages: int, shared_pages: int, length: int) -> SequenceState:
        """Start a sequence from the snapshot after `pages` pages. An earlier prompt had the same `shared_pages`."""
        source, cached = self.slots.share(keys[pages - 1]) if pages else NO_SLOT, pages * PAGE_TOKENS
        stops = {(length - _UNSETTLED_TOKENS) // PAGE_TOKENS * PAGE_TOKENS}
        if shared_pages * PAGE_TOKENS >= cached + LEAST_SAVED_TOKENS:
            stops.add(shared_pages * PAGE_TOKENS)
        return SequenceState(self.slots.take(), source, sorted(stop for stop in stops if stop > cached))

    def advance(self, state: SequenceState) -> tuple[int, list[int]]:
        """Return the source and the targets of the next chunk."""
        source, target = state.source, state.slot
        if source not in (target, NO_SLOT):
            self._read.append(source)
        state.source = target
        return source, [target]

    def take_snapshot_if_due(self, state: SequenceState, keys: Sequence[bytes], stop: int, decodes: bool) -> None:
        """Call this after `advance`, for a chunk that ends at `stop`."""
        if state.stops[:1] == [stop]:
            state.stops.pop(0)
            if self.slots.free:
                self._snapshot(state, keys[stop // PAGE_TOKENS - 1])
        # One more slot must be free, or this would take the place of the prompt's snapshot.
        elif decodes and not stop % PAGE_TOKENS and self.slots.free >= 2:
            self.slots.forget(state.latest_key)
            key = keys[stop // PAGE_TOKENS - 1]
            state.latest_key = key if self._snapshot(state, key) else b""

    def add_draft(self, state: SequenceState, tokens: int) -> list[int]:
        state.drafted = [self.slots.take() for _ in range(tokens)]
        return state.drafted

    def accept(self, state: SequenceState, keys: Sequence[bytes], start: int, accepted: int) -> None:
        """Go on from the state after the last accepted token of a draft that began at `start`."""
        drafted, state.drafted = state.drafted, []
        to_page_end = PAGE_TOKENS - start % PAGE_TOKENS
        if accepted >= to_page_end:
            self.slots.forget(state.latest_key)
            key = keys[start // PAGE_TOKENS]
            state.latest_key = b"" if key in self.slots else key
            self.slots.publish(drafted[to_page_end - 1], key)
        if accepted:
            self.slots.release({state.source} - {state.slot})
            state.source = drafted.pop(accepted - 1)
        self.slots.release(drafted)

    def release(self, state: SequenceState) -> None:
        self.slots.release({state.slot, state.source, *state.drafted} - {NO_SLOT})

    def _snapshot(self, state: SequenceState, key: bytes) -> bool:
        if is_new := key not in self.slots:
            self.slots.publish(state.slot, key)
            state.slot = self.slots.take()
        return is_new
