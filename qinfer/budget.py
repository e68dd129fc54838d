"""Whether the weights fit, and how much cache fits beside them."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from qkernels import PAGE_TOKENS

from .hardware import Machine
from .loaders import ModelSpec
from .messages import OutOfMemoryError
from .options import Options
from .paging import Window, pages_for
from .placement import Placement
from .plan import RankPlan

GIB = 1 << 30
# Over all ranks. It is exceeded only to hold one sequence of a length that was asked for.
CPU_CACHE_CAP_BYTES = 4 * GIB
# Estimates. A worker's own size: its CUDA context on a GPU, Python and PyTorch on a CPU.
_GPU_PROCESS_BYTES = GIB // 2
_CPU_PROCESS_BYTES = GIB // 6
_WORKSPACE_BYTES = GIB // 4
# A step computes logits for at most this many positions of a sequence that wants them all.
LOGIT_ROWS = 128

Pages = Mapping[Window, int]


@dataclass(frozen=True, slots=True)
class CacheSize:
    pages: Pages
    context: int
    memory_bound: bool  # no longer context would fit


@dataclass(frozen=True, slots=True)
class Budget:
    spec: ModelSpec
    options: Options
    machine: Machine
    placement: Placement
    plans: Sequence[RankPlan]

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step, and so the size of a prefill chunk."""
        return self.options.max_num_batched_tokens or (2048 if self.placement.on_gpu else 512)

    def check_weights(self, free_host_bytes: int) -> None:
        for device, ranks in self.placement.ranks_by_device().items():
            needed = sum(self.plans[rank].weight_bytes + self._process_bytes for rank in ranks)
            allowed = self._allowed_bytes(device) if self.placement.on_gpu else free_host_bytes
            if needed > allowed:
                raise OutOfMemoryError(
                    f"Out of memory: the model and its {len(ranks)} worker(s) need {needed / GIB:.1f} GiB on {device}, "
                    f"where {allowed / GIB:.1f} GiB may be used. {self.advice()}"
                )

    def size_cache(self, free_bytes: Sequence[int], context: int, lengths: Sequence[int] | None) -> CacheSize:
        """The context shrinks to fit, unless the user chose it.

        `free_bytes` is what each rank found free on its device once all had loaded. `lengths` are those of all the
        sequences that there will be, if they are known.
        """
        spare = self._spare_bytes(free_bytes)

        def pages_of(length: int) -> Pages:
            return {window: pages_for(length, window) for window in self.spec.windows}

        def fits(pages: Pages, length: int) -> bool:
            return all(sum(self._cache_bytes(r, pages, length) for r in ranks) <= room for ranks, room in spare)

        def under_cap(pages: Pages) -> bool:
            total = sum(plan.cache_bytes(pages) for plan in self.plans)
            return self.placement.on_gpu or total <= CPU_CACHE_CAP_BYTES

        asked = context if lengths is None else max(lengths)
        fitting = _largest(asked, lambda length: fits(pages_of(length), length))
        if fitting < asked and (self.options.max_model_len or fitting < PAGE_TOKENS):
            advice = self.advice(for_cache=True, shorter=fitting >= PAGE_TOKENS)
            raise OutOfMemoryError(f"Out of memory: the cache has room for {fitting} tokens, not for {asked}. {advice}")
        longest = fitting
        if not (lengths or self.options.max_model_len):
            longest = _largest(fitting, lambda length: under_cap(pages_of(length)))

        # Once the longest sequence has room, every pool grows alike, as short sequences need.
        least, sequences = pages_of(longest), self.options.max_num_seqs
        most = {window: sequences * pages for window, pages in least.items()}
        if lengths:
            most = {w: min(pages, sum(pages_for(min(n, longest), w) for n in lengths)) for w, pages in most.items()}

        def grown(extra: int) -> Pages:
            return {window: min(least[window] + extra, most[window]) for window in least}

        extra = _largest(max(most.values()), lambda extra: fits(grown(extra), longest) and under_cap(grown(extra)))
        return CacheSize(grown(extra), longest if longest < asked else context, longest == fitting < asked)

    def advice(self, for_cache: bool = False, shorter: bool = False) -> str:
        """What would leave more room for the weights, or for the cache."""
        options, on_gpu, unquantized = self.options, self.placement.on_gpu, self.spec.format is None
        remedies = {
            "a smaller --max-model-len": shorter,
            "--kv-cache fp8": for_cache and options.kv_cache == "plain",
            "--quant fp8": unquantized and options.quantization not in ("fp8", "nf4"),
            "--quant nf4": unquantized and options.quantization != "nf4",
            "--quantize-head": not options.quantize_head,
            "--dtype float16": self.placement.dtype == torch.float32,
            f"--tp {len(self.machine.gpus)}": on_gpu and options.ranks != len(self.machine.gpus),
            "a lower --tp": not on_gpu and options.ranks > 1,
            "a higher --gpu-memory-utilization": on_gpu and options.gpu_memory_utilization < 0.95,
        }
        listed = "".join(f"{remedy}, " for remedy, applies in remedies.items() if applies)
        return f"Try {listed}closing other programs and models, or a smaller model."

    def step_advice(self) -> str:
        """What would leave more room for a step. Smaller weights would not: the cache takes what they free."""
        share = " or --gpu-memory-utilization" if self.placement.on_gpu else ", or closing other programs"
        return f"Try a lower --max-num-batched-tokens, --max-num-seqs{share}."

    def _spare_bytes(self, free_bytes: Sequence[int]) -> list[tuple[list[int], int]]:
        """For each device, its ranks and what they can spend on the cache."""
        spares = []
        for device, ranks in self.placement.ranks_by_device().items():
            spare = min(free_bytes[rank] for rank in ranks)
            if self.placement.on_gpu:
                held = sum(self.plans[rank].weight_bytes + self._process_bytes for rank in ranks)
                spare = min(spare, self._allowed_bytes(device) - held)
            spares.append((ranks, spare - sum(map(self._activation_bytes, ranks))))
        return spares

    def _cache_bytes(self, rank: int, pages: Pages, length: int) -> int:
        """The reference backend also makes float32 copies of one layer's keys and values for one sequence."""
        plan = self.plans[rank]
        copied = length * max(cache.kv_heads for cache in plan.caches) * self.spec.head_dim * 4 * 3
        return plan.cache_bytes(pages) + (copied if self.placement.backend == "torch" else 0)

    def _activation_bytes(self, rank: int) -> int:
        """An estimate from above: a few float32 copies of a step's widest tensors, and rank 0's logits."""
        plan = self.plans[rank]
        widest = max(sum(b.layout.rows for b in blocks) for name, blocks in plan.cuts.matrices.items() if "." in name)
        step_bytes = self.step_tokens * (4 * self.spec.hidden_size + 3 * widest) * 4
        logit_rows = min(self.options.max_num_seqs + LOGIT_ROWS, self.step_tokens)
        vocabulary = len(plan.shard.vocabulary) + (self.spec.vocab_size if rank == 0 else 0)
        return step_bytes + 2 * logit_rows * vocabulary * 4 + _WORKSPACE_BYTES

    @property
    def _process_bytes(self) -> int:
        return _GPU_PROCESS_BYTES if self.placement.on_gpu else _CPU_PROCESS_BYTES

    def _allowed_bytes(self, gpu: torch.device) -> int:
        return int(self.machine.gpus[gpu.index].total_bytes * self.options.gpu_memory_utilization)


def check_worker_count(ranks: int, free_host_bytes: int) -> None:
    """Every worker takes host memory, on a GPU machine too. This comes before the plan, which grows with the ranks."""
    if ranks * _CPU_PROCESS_BYTES > free_host_bytes:
        raise OutOfMemoryError(
            f"Out of memory: this machine's {free_host_bytes / GIB:.1f} GiB of free memory cannot hold {ranks} "
            "worker(s). Try a lower --tp, or closing other programs."
        )


def _largest(most: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to `most` for which `holds` does, or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
