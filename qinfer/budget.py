"""Whether the weights fit, and how much cache fits beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qkernels import PAGE_TOKENS

from .hardware import Machine
from .loaders import ModelSpec, QinferError
from .options import Options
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
                raise self.out_of_memory(
                    f"the model and its {len(ranks)} worker(s) need {needed / GIB:.1f} GiB on {device}, "
                    f"where {allowed / GIB:.1f} GiB may be used",
                    cache_matters=False,
                )

    def size_cache(self, free_bytes: Sequence[int], context: int, lengths: Sequence[int] | None) -> tuple[int, int]:
        """Return the cache's pages, and the context, which shrinks to fit unless the user chose it.

        `free_bytes` is what each rank found free on its device once all had loaded. `lengths` are those of all the
        sequences that there will be, if they are known.
        """
        longest = context if lengths is None else max(lengths)
        wanted = self.options.max_num_seqs * pages_for(longest)
        if lengths is not None:
            wanted = min(wanted, sum(map(pages_for, lengths)))
        if not self.placement.on_gpu:
            capped = CPU_CACHE_CAP_BYTES // sum(plan.page_bytes for plan in self.plans)
            asked_for = pages_for(longest) if lengths or self.options.max_model_len else 1
            wanted = min(wanted, max(capped, asked_for))

        pages = min(wanted, self._pages_that_fit(free_bytes))
        if pages >= pages_for(longest):
            return pages, context
        if self.options.max_model_len or pages == 0:
            raise self.out_of_memory(f"the cache has room for {pages * PAGE_TOKENS} tokens, not for {longest}")
        return pages, pages * PAGE_TOKENS

    def out_of_memory(self, detail: str, cache_matters: bool = True) -> QinferError:
        return QinferError(f"Out of memory: {detail}. {self.advice(cache_matters)}")

    def advice(self, cache_matters: bool = True) -> str:
        options, on_gpu = self.options, self.placement.on_gpu
        remedies = {
            "a smaller --max-model-len": cache_matters,
            "--kv-cache fp8": cache_matters and options.kv_cache == "plain",
            "--quant fp8": options.quantization == "dense",
            "--quant nf4": options.quantization != "nf4",
            "--quantize-head": not options.quantize_head,
            "--dtype float16": self.placement.dtype == torch.float32,
            f"--tp {len(self.machine.gpus)}": on_gpu and options.ranks != len(self.machine.gpus),
            "a lower --tp": not on_gpu and options.ranks > 1,
            "another --gpu-memory-utilization": on_gpu,
        }
        listed = "".join(f"{remedy}, " for remedy, applies in remedies.items() if applies)
        return f"Try {listed}closing other programs, or a smaller model."

    def _pages_that_fit(self, free_bytes: Sequence[int]) -> int:
        limits = []
        for device, ranks in self.placement.ranks_by_device().items():
            plans = [self.plans[rank] for rank in ranks]
            spare = min(free_bytes[rank] for rank in ranks)
            if self.placement.on_gpu:
                spare = min(
                    spare, self._allowed_bytes(device) - sum(p.weight_bytes + self._process_bytes for p in plans)
                )
            spare -= sum(map(self._activation_bytes, ranks))
            if page_bytes := sum(plan.page_bytes for plan in plans):
                limits.append(max(spare, 0) // page_bytes)
        return min(limits)

    def _activation_bytes(self, rank: int) -> int:
        """An estimate from above: a few float32 copies of a step's widest tensors, and rank 0's logits."""
        widest = max(cut.layout.rows for name, cut in self.plans[rank].cuts.matrices.items() if "." in name)
        step_bytes = self.step_tokens * (4 * self.spec.hidden_size + 3 * widest) * 4
        logit_rows = min(self.options.max_num_seqs + LOGIT_ROWS, self.step_tokens)
        vocabulary = len(self.plans[rank].shard.vocabulary) + (self.spec.vocab_size if rank == 0 else 0)
        return step_bytes + 2 * logit_rows * vocabulary * self.placement.dtype.itemsize + _WORKSPACE_BYTES

    @property
    def _process_bytes(self) -> int:
        return _GPU_PROCESS_BYTES if self.placement.on_gpu else _CPU_PROCESS_BYTES

    def _allowed_bytes(self, gpu: torch.device) -> int:
        return int(self.machine.gpus[gpu.index].total_bytes * self.options.gpu_memory_utilization)


def check_worker_count(ranks: int, free_host_bytes: int) -> None:
    """Every worker takes host memory, on a GPU machine too. This comes before the plan, which grows with the ranks."""
    if ranks * _CPU_PROCESS_BYTES > free_host_bytes:
        raise QinferError(
            f"Out of memory: this machine's {free_host_bytes / GIB:.1f} GiB of free memory cannot hold {ranks} "
            "worker(s). Try a lower --tp, or closing other programs."
        )


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)
