"""Communication between ranks: all-reduce, the gather of logits, and the pipeline's sends."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store

from qkernels import Backend, CpuBackend

from ..model.batch import HEADER_LENGTH, Header
from ..planning.nccl import user_settings
from ..planning.placement import Placement
from .shared_memory import SharedMemoryAllReduce

# The other ranks wait in a broadcast for as long as the model is idle. The parent is what notices a dead rank.
_NO_TIMEOUT = timedelta(days=3650)
# Up to this many rows of logits, a zero-padded all-reduce in shared memory is faster than gloo's gather.
_FEW_ROWS = 2


def file_store(path: Path) -> Store:
    """Return a store for the ranks of one machine. A TCP store would listen on every interface."""
    return FileStore(str(path), -1)


class Communicator:
    """One rank's collectives. An all-reduce covers one pipeline stage; sends go to the next stage's same `tp_rank`.

    Batches travel over gloo. Activations use NCCL if each rank has its own GPU, and otherwise gloo, through host
    memory. With the cpu backend, the ranks of one machine all-reduce in shared memory.
    """

    def __init__(self, rank: int, placement: Placement, store: Store, backend: Backend) -> None:
        self._rank, self._size, self._tp_size = rank, len(placement.rank_devices), placement.tp_size
        self._device = placement.rank_devices[rank].device
        self._before, self._after = (rank - self._tp_size) % self._size, (rank + self._tp_size) % self._size
        self._uses_nccl = placement.uses_nccl
        self._wire = self._device if self._uses_nccl else torch.device("cpu")
        self._shared_memory: SharedMemoryAllReduce | None = None
        # Every step begins with a broadcast and every block ends with a sum, so this shows that the rank advances.
        self.calls = 0
        if self._size == 1:
            return
        # Workers that start again after a failed check have a setting already, and so leave the measured way too.
        if placement.nccl_settings and not user_settings():
            os.environ.update(placement.nccl_settings)
        store.set_timeout(_NO_TIMEOUT)
        with _new_threads_do_not_preempt():
            dist.init_process_group("gloo", store=store, rank=rank, world_size=self._size, timeout=_NO_TIMEOUT)
            self._stage_gloo = self._stage_group("gloo", _NO_TIMEOUT) if placement.pp_size > 1 else None
        self._stage = self._stage_group("nccl", None) if self._uses_nccl else self._stage_gloo
        self._ring = dist.new_group(backend="nccl") if self._uses_nccl and placement.pp_size > 1 else None
        stage = range(rank - rank % self._tp_size, rank - rank % self._tp_size + self._tp_size)
        if (
            isinstance(backend, CpuBackend)
            and len({placement.rank_devices[each].node for each in stage}) == 1 < self._tp_size
        ):
            self._shared_memory = SharedMemoryAllReduce.shared_by(stage, rank, store, backend)

    @property
    def is_capturable(self) -> bool:
        """True if an all-reduce can be captured in a graph."""
        return self._tp_size == 1 or self._uses_nccl or self._shared_memory is not None

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Return the sum over the stage's ranks, which may be float32 and may reuse the memory of `partial`."""
        self.calls += 1
        if self._tp_size == 1:
            return partial
        if self._shared_memory:
            return self._shared_memory.all_reduce(partial)
        total = partial if self._uses_nccl else partial.to("cpu", torch.float32)
        dist.all_reduce(total, group=self._stage)
        return total.to(partial.device)

    def gather_logits(self, own: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Gather the first stage's vocabulary shards. Return the full logits on rank 0, and None elsewhere."""
        if self._tp_size == 1:
            return own
        if self._shared_memory and len(own) <= _FEW_ROWS:
            joined = self._shared_memory.all_reduce(
                F.pad(own, (sum(widths[: self._rank]), sum(widths[self._rank + 1 :])))
            )
            return None if self._rank else joined
        padded = F.pad(own.to(self._wire), (0, max(widths) - own.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths] if self._rank == 0 else None
        dist.gather(padded, parts, dst=0, group=self._stage)
        if parts is None:
            return None
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1).to(self._device)

    def send_batch(self, header: Header, body: Tensor) -> None:
        """Broadcast a batch from rank 0 to the rest of the first stage."""
        self.calls += 1
        if self._tp_size > 1:
            dist.broadcast(torch.tensor(header, dtype=torch.int32), src=0, group=self._stage_gloo)
            dist.broadcast(body, src=0, group=self._stage_gloo)

    def pass_batch_on(self, header: Header, body: Tensor) -> None:
        dist.send(torch.tensor(header, dtype=torch.int32), self._after)
        dist.send(body, self._after)

    def receive_batch(self) -> tuple[Header, Tensor]:
        header = Header(*self._receive_integers(HEADER_LENGTH).tolist())
        return header, self._receive_integers(header.body_length)

    def send_hidden(self, hidden: Tensor) -> None:
        dist.send(hidden.to(self._wire).contiguous(), self._after, group=self._ring)

    def receive_hidden(self, tokens: int, width: int) -> Tensor:
        hidden = torch.empty(tokens, width, dtype=torch.float32, device=self._wire)
        dist.recv(hidden, self._before, group=self._ring)
        return hidden.to(self._device)

    def wait_for_all(self, number: int = 0) -> int:
        """A barrier over all ranks, which returns the sum of their `number`s."""
        total = torch.tensor([number])
        if self._size > 1:
            dist.all_reduce(total)
        return int(total)

    def _receive_integers(self, count: int) -> Tensor:
        integers = torch.empty(count, dtype=torch.int32)
        if self._rank < self._tp_size:
            dist.broadcast(integers, src=0, group=self._stage_gloo)
        else:
            dist.recv(integers, self._before)
        return integers

    def _stage_group(self, backend: str, timeout: timedelta | None) -> dist.ProcessGroup | None:
        """Create every stage's process group, and return this rank's. All ranks must call it."""
        if self._tp_size == 1:
            return None
        own: dist.ProcessGroup = dist.new_subgroups(self._tp_size, timeout=timeout, backend=backend)[0]
        return own


@contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Start new threads under SCHED_BATCH.

    When every core is busy, a gloo thread that wakes and displaces the sender makes a collective 3 times slower.
    """
    with ExitStack() as restore:
        # Only Linux has this policy, and a sandbox may forbid it.
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
