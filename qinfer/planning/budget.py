"""The memory budget of one sharding: whether the model fits, and how much KV cache fits beside it."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from qkernels import PAGE_TOKENS

from ..config.options import GIB, Options
from ..loaders import STATE, ModelSpec, OutOfMemoryError, Pool
from .activations import attention_copy_bytes, step_bytes
from .draft_models import has_draft_weights
from .drafts import longest_draft, verified_rows
from .hardware import Machine
from .paging import pages_for
from .placement import Placement
from .ranks import RankPlan
from .runtime import HOST_PROCESS_BYTES, later_bytes, start_up_bytes

# The KV cache's limit on a CPU, over all ranks. It is exceeded only to hold one sequence of the whole context.
CPU_CACHE_CAP_BYTES = 4 * GIB
# Without --max-model-len, a model fits only if it has room for this much context.
LEAST_CONTEXT = 512
# Each token of a draft needs a recurrent state. A draft model or a head is sure of these, which serve three tokens.
_DRAFT_STATES = 4

Pages = Mapping[Pool, int]


@dataclass(frozen=True, slots=True)
class RankBytes:
    weight_bytes: int
    kv_bytes: int
    activation_bytes: int
    overhead_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.activation_bytes + self.overhead_bytes


@dataclass(frozen=True, slots=True)
class CacheSize:
    pages: Pages
    context: int


@dataclass(frozen=True)
class Budget:
    spec: ModelSpec
    options: Options
    machines: Sequence[Machine]
    placement: Placement
    plans: Sequence[RankPlan]

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step, and so the size of a prefill chunk."""
        # Each step of a long prompt pays once for sending the experts in RAM to the card.
        on_gpu = 4096 if any(plan.offload.expert_bytes for plan in self.plans) else 2048
        return self.options.max_num_batched_tokens or (on_gpu if self.placement.on_gpu else 512)

    @cached_property
    def longest_context(self) -> int:
        """The longest single sequence that fits, or 0 if even the weights do not."""
        if self.host_shortage:
            return 0
        return _largest(self.spec.max_context, lambda n: self._holds(self.pages_of(n), n, self._planned_room))

    @property
    def least_context(self) -> int:
        return self.options.max_model_len or min(LEAST_CONTEXT, self.spec.max_context)

    @property
    def fits(self) -> bool:
        return self.longest_context >= self.least_context

    @property
    def context(self) -> int:
        """The context length to run with or, if the model does not fit, the least that would be accepted."""
        return self.options.max_model_len or max(self.longest_context, self.least_context)

    def pages_of(self, length: int) -> Pages:
        for_drafts = _DRAFT_STATES if length and has_draft_weights(self.options) else 0
        return {pool: pages_for(length, pool) + for_drafts * (pool == STATE) for pool in self.spec.pools}

    def rank_bytes(self, rank: int, context: int) -> RankBytes:
        plan = self.plans[rank]
        activation_bytes = self._step_bytes[rank] + context * self._copy_bytes[rank]
        gpu, uses_nccl = self.placement.rank_devices[rank].gpu, self._has_nccl_buffers
        # On a CPU, host memory is the device's.
        overhead_bytes = start_up_bytes(gpu, uses_nccl) + later_bytes(gpu) + (0 if gpu else plan.offload.host_bytes)
        return RankBytes(plan.weight_bytes, plan.cache_bytes(self.pages_of(context)), activation_bytes, overhead_bytes)

    def needed_bytes(self, ranks: Sequence[int], context: int) -> int:
        return sum(self.rank_bytes(rank, context).total_bytes for rank in ranks)

    def allowed_bytes(self, rank: int) -> int:
        """Return the usable bytes of this rank's device, for all the ranks on it together."""
        rank_device = self.placement.rank_devices[rank]
        free_bytes = (
            rank_device.gpu.available_bytes if rank_device.gpu else self.machines[rank_device.node].free_host_bytes or 0
        )
        return int(free_bytes * self.options.gpu_memory_utilization)

    def host_bytes(self, node: int) -> int:
        """Return the host memory that a GPU machine's workers take, with what they offload."""
        ranks = zip(self.plans, self.placement.rank_devices, strict=True)
        own = (plan for plan, rank_device in ranks if rank_device.node == node)
        return sum(HOST_PROCESS_BYTES + plan.offload.host_bytes for plan in own)

    @cached_property
    def host_shortage(self) -> tuple[int, int] | None:
        """The bytes needed and free, if a GPU machine's host memory cannot hold the workers and what they offload."""
        for node, machine in enumerate(self.machines if self.placement.on_gpu else ()):
            needed = self.host_bytes(node)
            if machine.free_host_bytes is not None and needed > machine.free_host_bytes:
                return needed, machine.free_host_bytes
        return None

    def size_cache(self, free_bytes: Sequence[int], lengths: Sequence[int] | None) -> CacheSize:
        """Size the KV cache once the weights are loaded.

        `free_bytes` is what each rank measured on its device, which may be less than planned. `lengths` are those of
        all the sequences to come, if they are known.
        """
        reserved = [
            step + later_bytes(rank_device.gpu)
            for step, rank_device in zip(self._step_bytes, self.placement.rank_devices, strict=True)
        ]
        room = [
            (ranks, min(planned, min(free_bytes[rank] for rank in ranks) - sum(reserved[rank] for rank in ranks)))
            for ranks, planned in self._planned_room
        ]
        asked = self.options.max_model_len or min(max(lengths or [self.context]), self.context)
        longest = _largest(asked, lambda length: self._holds(self.pages_of(length), length, room))
        if longest < asked and (self.options.max_model_len or longest < PAGE_TOKENS):
            raise OutOfMemoryError(
                f"Out of memory: with the weights loaded, the cache has room for {longest} tokens, not for {asked}. "
                "That is less than planned. Close other programs, or lower --max-model-len."
            )

        # Once the longest sequence fits, add the same number of pages to every pool, as short sequences need.
        least = self.pages_of(longest)
        most = {window: self.options.max_num_seqs * pages for window, pages in least.items()}
        if lengths:
            most = {w: min(pages, sum(pages_for(min(n, longest), w) for n in lengths)) for w, pages in most.items()}

        if STATE in most:
            sequences = len(lengths) if lengths else self.options.max_num_seqs
            most[STATE] += verified_rows(sequences, self.step_tokens, longest_draft(self.options))

        # Recurrent states get as many bytes as the pages do.
        page_bytes = {pool: sum(plan.page_bytes[pool] for plan in self.plans) for pool in least}
        state_bytes = page_bytes.pop(STATE, 0)
        costs = dict.fromkeys(least, 1) | {STATE: max(state_bytes // (sum(page_bytes.values()) or state_bytes or 1), 1)}

        def grown(extra: int) -> Pages:
            return {pool: max(min(pages + extra // costs[pool], most[pool]), pages) for pool, pages in least.items()}

        def allowed(pages: Pages) -> bool:
            capped = not self.placement.on_gpu and sum(p.cache_bytes(pages) for p in self.plans) > CPU_CACHE_CAP_BYTES
            return not capped and self._holds(pages, longest, room)

        extra = _largest(max(most[pool] * costs[pool] for pool in most), lambda extra: allowed(grown(extra)))
        return CacheSize(grown(extra), longest if longest < asked else self.context)

    def _holds(self, pages: Pages, length: int, room: Sequence[tuple[Sequence[int], int]]) -> bool:
        return all(
            sum(self.plans[rank].cache_bytes(pages) + length * self._copy_bytes[rank] for rank in ranks) <= spare
            for ranks, spare in room
        )

    @cached_property
    def _planned_room(self) -> list[tuple[list[int], int]]:
        """For each device, its ranks and the bytes that they have left for context."""
        return [(ranks, self.allowed_bytes(ranks[0]) - self.needed_bytes(ranks, 0)) for ranks in self.placement.sharers]

    @cached_property
    def _step_bytes(self) -> list[int]:
        tokens, sequences = self.step_tokens, self.options.max_num_seqs
        ranks = range(len(self.plans))
        return [step_bytes(self.spec, self.plans, self.placement, rank, tokens, sequences) for rank in ranks]

    @cached_property
    def _copy_bytes(self) -> list[int]:
        return [attention_copy_bytes(plan, self.placement) for plan in self.plans]

    @cached_property
    def _has_nccl_buffers(self) -> bool:
        return len(self.plans) > 1 and self.placement.uses_nccl


def _largest(most: int, holds: Callable[[int], bool]) -> int:
    """Return the largest number up to `most` for which `holds` is true, or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
