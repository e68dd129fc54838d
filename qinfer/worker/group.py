"""The collectives that join the ranks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..placement import Placement
from .batch import HEADER_LENGTH

# Followers wait in a broadcast for as long as the model is idle. It is the parent that notices a dead rank.
_NO_TIMEOUT = timedelta(days=3650)


class Group:
    """Batches travel over gloo. Activations do too, through host memory, unless each rank has a GPU of its own."""

    def __init__(self, rank: int, placement: Placement, store_path: Path) -> None:
        self._rank = rank
        self._size = len(placement.devices)
        self._nccl = None
        if self._size > 1:
            # A TCP store would listen on every interface.
            store = dist.FileStore(str(store_path), self._size)  # type: ignore[attr-defined, unused-ignore]
            store.set_timeout(_NO_TIMEOUT)
            with _new_threads_do_not_preempt():
                dist.init_process_group("gloo", store=store, rank=rank, world_size=self._size, timeout=_NO_TIMEOUT)
            if placement.uses_nccl:
                self._nccl = dist.new_group(backend="nccl")
                # NCCL connects at its first collective. A broken link should show now, and not after loading.
                self.sum(torch.zeros(1, device=placement.devices[rank])).item()

    def sum(self, partial: Tensor) -> Tensor:
        """Return the sum over all ranks, which may be float32 and may reuse the memory of `partial`."""
        if self._size == 1:
            return partial
        total = partial if self._nccl else partial.to("cpu", torch.float32)
        dist.all_reduce(total, group=self._nccl)
        return total.to(partial.device)

    def join_columns(self, own: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Return every rank's columns side by side on rank 0, and None elsewhere."""
        if self._size == 1:
            return own
        padded = F.pad(own if self._nccl else own.cpu(), (0, max(widths) - own.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths] if self._rank == 0 else None
        dist.gather(padded, parts, dst=0, group=self._nccl)
        return None if parts is None else torch.cat([p[:, :width] for p, width in zip(parts, widths, strict=True)], 1)

    def send_batch(self, header: Tensor, body: Tensor) -> None:
        if self._size > 1:
            dist.broadcast(header, src=0)
            dist.broadcast(body, src=0)

    def receive_batch(self) -> tuple[Tensor, Tensor]:
        header = torch.empty(HEADER_LENGTH, dtype=torch.int32)
        dist.broadcast(header, src=0)
        body = torch.empty(int(header[0]), dtype=torch.int32)
        dist.broadcast(body, src=0)
        return header, body


@contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """When every core is busy, a gloo thread that wakes and displaces the sender makes a collective 3 times slower."""
    with ExitStack() as restore:
        # Only Linux has this policy, and a sandbox may forbid it.
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
