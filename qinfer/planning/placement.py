"""Chooses each rank's device, the kernel backend and the dtype."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from qkernels import BackendName

from ..config.options import Options
from ..loaders import QinferError
from .hardware import Gpu, Machine
from .link_cache import MeasuredLinks, read_links
from .nccl import WAYS, spelled_settings

_log = logging.getLogger("qinfer")

OLDEST_TRITON_CARD = (7, 5)
_OLDEST_BFLOAT16_CARD = (8, 0)


@dataclass(frozen=True, slots=True)
class RankDevice:
    """The node, device and CPU threads of one rank."""

    node: int
    device: torch.device
    gpu: Gpu | None
    threads: int

    @property
    def memory(self) -> object:
        """A key that is equal for ranks that share memory. Two nodes may be one machine, and see the same GPU."""
        return (self.gpu and self.gpu.uuid) or (self.node, self.device)


@dataclass(frozen=True, slots=True)
class Placement:
    rank_devices: tuple[RankDevice, ...]  # one per rank
    pp_size: int
    backend: BackendName
    dtype: torch.dtype
    replays: bool = True  # capture decode steps as graphs, where the backend can
    why_torch: str | None = None  # why the torch backend is used as a fallback, and how to fix that
    links: MeasuredLinks | None = None  # what `qinfer doctor` measured between exactly these cards

    @property
    def tp_size(self) -> int:
        """The number of ranks in a pipeline stage."""
        return len(self.rank_devices) // self.pp_size

    @property
    def on_gpu(self) -> bool:
        return self.rank_devices[0].gpu is not None

    @property
    def gpus(self) -> list[Gpu]:
        """Each rank's GPU. It is empty on a CPU."""
        return [rank_device.gpu for rank_device in self.rank_devices if rank_device.gpu]

    @property
    def interpreted(self) -> bool:
        return self.backend == "triton" and not self.on_gpu

    @property
    def uses_nccl(self) -> bool:
        """True if every rank has its own GPU. NCCL refuses two ranks on one."""
        return self.on_gpu and len(self.sharers) == len(self.rank_devices)

    @property
    def nccl_settings(self) -> Mapping[str, str]:
        """The variables of the best measured way. A pipeline's sends were not measured, so it gets none."""
        return WAYS[self.links.way] if self.links and self.pp_size == 1 else {}

    @property
    def sharers(self) -> list[list[int]]:
        """For each device, its ranks."""
        ranks: dict[object, list[int]] = {}
        for rank, rank_device in enumerate(self.rank_devices):
            ranks.setdefault(rank_device.memory, []).append(rank)
        return list(ranks.values())

    def may_round_apart(self, rank: int) -> bool:
        """True if the ranks of this rank's pipeline stage may round the same computation differently.

        Another GPU gets other kernels, and another machine may have other libraries or another processor.
        """
        first = rank - rank % self.tp_size
        stage = self.rank_devices[first : first + self.tp_size]
        # GPUs of one name may differ in their number of SMs, and then their memory size differs too.
        kinds = {
            (
                rank_device.node,
                rank_device.gpu and (rank_device.gpu.name, rank_device.gpu.capability, rank_device.gpu.total_bytes),
            )
            for rank_device in stage
        }
        return len(kinds) > 1

    def announce(self) -> None:
        """Warn about Triton's interpreter, the fallback backend, ranks that share a GPU, and settings for NCCL."""
        if self.interpreted:
            _log.warning("With no GPU, the Triton kernels run in Triton's interpreter: right, but very slow.")
        elif self.why_torch:
            _log.warning(f"Using the slower torch backend: {self.why_torch}.")
        if self.on_gpu and not self.uses_nccl:
            cards = len(self.sharers)
            _log.warning(
                f"{len(self.rank_devices)} ranks share {cards} GPU(s), over gloo. One rank for each is faster."
            )
        if self.links and self.nccl_settings:
            _log.warning(
                f"Using {spelled_settings(self.nccl_settings)}, which `qinfer doctor` found best for these cards. "
                f"If they fail or hang, delete {self.links.path}."
            )


def usable_gpus(options: Options, machine: Machine) -> tuple[Gpu, ...]:
    if options.device == "cuda" and not machine.gpus:
        if fault := machine.gpu_fault:
            raise QinferError(f"No GPU can be used: {fault.cause}. {fault.cure}, or use --device cpu.")
        raise QinferError("PyTorch sees no GPU. Check the driver and that torch is a CUDA build, or use --device cpu.")
    return () if options.device == "cpu" else machine.gpus


def announce_gpu_faults(options: Options, machines: Sequence[Machine]) -> None:
    """Warn about GPUs that cannot be used, unless the CPU was asked for."""
    for machine in machines:
        if (fault := machine.gpu_fault) and options.device != "cpu":
            if machine.gpus:
                warn_once(f"Using only the first {len(machine.gpus)} GPU(s): {fault.cause}. {fault.cure}.")
            else:
                warn_once(f"Using the CPU: {fault.cause}. {fault.cure}. With --device cpu, this is not shown.")


@functools.cache
def warn_once(notice: str) -> None:
    """Log a warning once. A command plans several times: around the download, for a reference, for calibration."""
    _log.warning(notice)


def place(options: Options, machines: Sequence[Machine], checkpoint_dtype: torch.dtype) -> Placement:
    rank_devices = tuple(
        rank_device for node, machine in enumerate(machines) for rank_device in _rank_devices(options, node, machine)
    )
    gpus = [rank_device.gpu for rank_device in rank_devices if rank_device.gpu]
    if 0 < len(gpus) < len(rank_devices):
        for node, machine in enumerate(machines):
            if (fault := machine.gpu_fault) and not machine.gpus:
                raise QinferError(f"Node {node} can use no GPU: {fault.cause}. {fault.cure}, or use --device cpu.")
        raise QinferError("Some of the machines have GPUs and some have none. Leave those out, or use --device cpu.")
    if options.backend == "triton" and not all(machine.has_triton for machine in machines):
        raise QinferError("Triton is not installed. Run `pip install triton`, or use --backend torch.")

    oldest = min(gpus, key=lambda gpu: gpu.capability, default=None)
    lack = _why_no_quick_backend(machines, oldest)
    if lack and options.backend == "cpu":
        raise QinferError(f"The cpu backend is missing: {lack}, or use --backend torch.")
    backend = options.backend or ("torch" if lack else "triton" if gpus else "cpu")

    dtype = options.dtype or checkpoint_dtype
    if oldest is None and backend == "triton":
        dtype = options.dtype or torch.float32
        if dtype == torch.bfloat16:
            raise QinferError("Triton's interpreter gets bfloat16 wrong. Use --dtype float32 or float16.")
    elif oldest is not None and oldest.capability < _OLDEST_BFLOAT16_CARD and dtype == torch.bfloat16:
        if options.dtype:
            raise QinferError(f"The {oldest.name} has no bfloat16. Use --dtype float16.")
        dtype = torch.float16
    why_torch = None if options.backend else lack
    # Ranks that torchrun started cannot start again if a way fails, so they keep NCCL's default.
    links = None if any(machine.ranks for machine in machines) else read_links(gpus)
    return Placement(rank_devices, options.pp_size, backend, dtype, not options.enforce_eager, why_torch, links)


def _why_no_quick_backend(machines: Sequence[Machine], oldest: Gpu | None) -> str | None:
    if oldest is None:
        return next(filter(None, (machine.why_no_cpu_backend for machine in machines)), None)
    if oldest.capability < OLDEST_TRITON_CARD:
        return f"the {oldest.name} is older than a T4. If there are newer cards, choose them with CUDA_VISIBLE_DEVICES"
    if not all(machine.has_triton for machine in machines):
        return "Triton is not installed. Run `pip install triton`"
    if not all(machine.has_compiler for machine in machines):
        return "Triton needs a C compiler and Python's headers. Install gcc and python3-dev"
    return None


def _rank_devices(options: Options, node: int, machine: Machine) -> list[RankDevice]:
    gpus, ranks = usable_gpus(options, machine), machine.ranks or options.ranks
    threads = max(machine.cores // ranks, 1)
    if not gpus:
        return [RankDevice(node, torch.device("cpu"), None, threads)] * ranks
    return [
        RankDevice(node, torch.device("cuda", rank % len(gpus)), gpus[rank % len(gpus)], threads)
        for rank in range(ranks)
    ]
