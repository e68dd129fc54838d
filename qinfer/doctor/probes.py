"""What the doctor runs in workers, where a crash or a hang harms nothing."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from qkernels.checks import Check, check_kernels
from qkernels.samples import least_seconds

from ..loaders import QinferError
from ..planning.placement import Placement
from ..worker.group import Group, file_store
from ..worker.lifecycle import start_backend

OnProgress = Callable[[int], None]
_COPIED_BYTES = 64 << 20
# The hidden states of one token, and of a prefill.
_SUMMED_SHAPES = ((1, 4096), (512, 4096))


@dataclass(frozen=True, slots=True)
class Links:
    host_bytes_per_s: float
    peers: list[int]  # cards whose memory it claims to reach directly


def probe_links(device: torch.device, on_progress: OnProgress) -> Links:
    _begin(device, on_progress)
    source = torch.empty(_COPIED_BYTES, dtype=torch.uint8, pin_memory=True)
    copy = torch.empty_like(source, device=device)

    def upload() -> None:
        copy.copy_(source)

    others = (index for index in range(torch.cuda.device_count()) if index != device.index)
    peers = [index for index in others if torch.cuda.can_device_access_peer(device, index)]
    return Links(_COPIED_BYTES / least_seconds(upload, device), peers)


def probe_kernels(placement: Placement, rank: int, on_progress: OnProgress) -> list[Check]:
    _begin(device := placement.seats[rank].device, on_progress)
    checks = []
    for check in check_kernels(start_backend(placement.backend), device, placement.dtype):
        checks.append(check)
        on_progress(1)
    return checks


def probe_all_reduce(
    placement: Placement, rank: int, store: Path, settings: Mapping[str, str], on_progress: OnProgress
) -> float:
    """Return the seconds that one token's sum takes. A broken link may give wrong sums rather than hang."""
    os.environ.update(settings)
    _begin(device := placement.seats[rank].device, on_progress)
    group, ranks = Group(rank, placement, file_store(store)), len(placement.seats)
    for shape in _SUMMED_SHAPES:
        pattern = (torch.arange(shape[0] * shape[1], device=device) % 251).float().view(shape)
        if not torch.equal(group.sum(pattern * (rank + 1)), pattern * (ranks * (ranks + 1) // 2)):
            raise QinferError("the sums are wrong")
    zeros = torch.zeros(_SUMMED_SHAPES[0], device=device)

    def sum_often() -> None:
        for _ in range(20):
            group.sum(zeros)

    return least_seconds(sum_often, device) / 20


def tune_card(placement: Placement, rank: int, on_progress: OnProgress) -> Path:
    from qkernels.triton.tuning import tune

    _begin(device := placement.seats[rank].device, on_progress)
    return tune(device, placement.dtype, on_progress)


def _begin(device: torch.device, on_progress: OnProgress) -> None:
    on_progress(0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
