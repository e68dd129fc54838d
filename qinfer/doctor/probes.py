"""The probes of `qinfer doctor`. They run in worker processes, where a crash or a hang harms nothing."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkernels import Backend
from qkernels.checks import Check, check_kernels
from qkernels.samples import least_seconds

from ..executor.jobs import run_jobs
from ..loaders import QinferError
from ..planning.link_cache import PROMPT_TOKENS, SMALL_SUM_BYTES, SumSpeed
from ..planning.placement import Placement
from ..worker.communicator import Communicator, file_store
from ..worker.lifecycle import start_backend
from ..worker.link_check import check_links
from ..worker.messages import WorkerJob

OnProgress = Callable[[int], None]
# NCCL connects within this time.
LINK_PATIENCE_S = 60.0
_COPIED_BYTES = 64 << 20
_COLUMNS, _BATCH_ROWS = 4096, 128
# The sums in one run: of a decoding step, and of a prompt.
_SMALL_SUMS, _LARGE_SUMS = 20, 4


@dataclass(frozen=True, slots=True)
class Links:
    host_bytes_per_s: float
    peers: list[int]  # cards whose memory it claims to reach directly


def run(works: Sequence[Callable[[OnProgress], object]], placement: Placement, patience_s: float) -> list[Any]:
    jobs = [WorkerJob(work, placement.rank_devices[0].threads) for work in works]
    return run_jobs(jobs, lambda amount: None, "Close other programs.", patience_s)


def probe_links(device: torch.device, on_progress: OnProgress) -> Links:
    _begin(device, on_progress)
    source = torch.empty(_COPIED_BYTES, dtype=torch.uint8, pin_memory=True)
    copy = torch.empty_like(source, device=device)

    def upload() -> None:
        copy.copy_(source)

    others = (index for index in range(torch.cuda.device_count()) if index != device.index)
    peers = [index for index in others if torch.cuda.can_device_access_peer(device, index)]
    return Links(_COPIED_BYTES / least_seconds(upload, device), peers)


def probe_kernels(placement: Placement, on_progress: OnProgress) -> list[Check]:
    _begin(device := placement.rank_devices[0].device, on_progress)
    checks = []
    for check in check_kernels(start_backend(placement.backend), device, placement.dtype):
        checks.append(check)
        on_progress(1)
    return checks


def probe_all_reduce(
    placement: Placement, rank: int, store: Path, settings: Mapping[str, str], on_progress: OnProgress
) -> SumSpeed:
    """Time a small and a large all-reduce. Check the sums first: a broken link may corrupt them."""
    os.environ.update(settings)
    _begin(device := placement.rank_devices[rank].device, on_progress)
    backend = start_backend(placement.backend)
    on_progress(1)
    communicator = Communicator(rank, placement, file_store(store), backend)
    check_links(communicator, rank, placement, lambda transfer: on_progress(1))
    sums = _Sums(communicator, rank, placement, backend)
    for rows in (_BATCH_ROWS, 1):
        on_progress(1)
        sums.check_replayed(rows)
    prompt_rows = PROMPT_TOKENS if device.type == "cuda" else _BATCH_ROWS
    on_progress(1)
    sums.check_beside_the_host(prompt_rows)
    on_progress(1)
    small_seconds = sums.seconds(SMALL_SUM_BYTES, _SMALL_SUMS, is_replayed=True)
    on_progress(1)
    large_bytes = prompt_rows * SMALL_SUM_BYTES
    return SumSpeed(small_seconds, large_bytes / sums.seconds(large_bytes, _LARGE_SUMS, is_replayed=False))


class _Sums:
    """One rank's all-reduces, made as a model's steps make them."""

    def __init__(self, communicator: Communicator, rank: int, placement: Placement, backend: Backend) -> None:
        self._communicator, self._backend, self._dtype = communicator, backend, placement.dtype
        self._device, self._replays = placement.rank_devices[rank].device, placement.replays
        self._own_factor, self._total_factor = rank + 1, sum(range(len(placement.rank_devices) + 1))

    def check_replayed(self, rows: int) -> None:
        """An all-reduce may work eagerly and fail in a CUDA graph."""
        pattern = self._pattern(rows)
        total = torch.empty_like(pattern)

        def sum_often() -> None:
            for _ in range(_SMALL_SUMS):
                total.copy_(self._communicator.all_reduce(pattern * self._own_factor))

        step = self._captured(sum_often)
        for _ in range(2):
            pattern += 1
            step()
            self._expect(total, pattern)

    def check_beside_the_host(self, rows: int) -> None:
        """Do what a prompt's step does while its sums are still under way.

        Where a thread of NCCL's starts the copies, each of these calls may block that thread and then wait for it.
        """
        pattern = self._pattern(rows)
        for call in (_load_a_kernel, _allocate_anew, Tensor.cpu):
            totals = [self._communicator.all_reduce(pattern * self._own_factor) for _ in range(_LARGE_SUMS)]
            call(totals[-1])
            self._expect(totals[-1], pattern)

    def seconds(self, nbytes: int, count: int, is_replayed: bool) -> float:
        # Zeros stay zeros, so nothing but the sums needs to run.
        zeros = torch.zeros(1, nbytes // self._dtype.itemsize, dtype=self._dtype, device=self._device)

        def sum_often() -> None:
            for _ in range(count):
                self._communicator.all_reduce(zeros)

        return least_seconds(self._captured(sum_often) if is_replayed else sum_often, self._device) / count

    def _captured(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._backend.capture(step) if self._replays and self._communicator.is_capturable else step

    def _pattern(self, rows: int) -> Tensor:
        return (torch.arange(rows * _COLUMNS, dtype=torch.int32, device=self._device) % 251).float().view(rows, -1)

    def _expect(self, total: Tensor, pattern: Tensor) -> None:
        if not torch.equal(total, pattern * self._total_factor):
            raise QinferError("the sums are wrong")


def _load_a_kernel(total: Tensor) -> Tensor:
    """CUDA loads a kernel at its first use, and nothing has sorted yet."""
    return total[0].sort().values


def _allocate_anew(total: Tensor) -> Tensor:
    """With its cache empty, PyTorch must ask the driver for memory."""
    torch.cuda.empty_cache()
    return total.new_empty(_COPIED_BYTES, dtype=torch.uint8)


def tune_card(placement: Placement, on_progress: OnProgress) -> Path:
    from qkernels.triton.tuning import tune

    _begin(device := placement.rank_devices[0].device, on_progress)
    return tune(device, placement.dtype, on_progress)


def _begin(device: torch.device, on_progress: OnProgress) -> None:
    on_progress(0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()
        on_progress(0)
