"""Where the ranks run, with which kernels and in which type: every "auto" is decided here."""

import logging
from dataclasses import dataclass

import torch

from qkernels import BackendName

from .hardware import Gpu, Machine
from .loaders import QinferError
from .options import Options

_log = logging.getLogger("qinfer")

_OLDEST_TRITON_CARD = (7, 5)
_OLDEST_BFLOAT16_CARD = (8, 0)


@dataclass(frozen=True, slots=True)
class Placement:
    devices: tuple[torch.device, ...]  # one a rank
    backend: BackendName
    dtype: torch.dtype
    threads: int  # for each rank

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].type == "cuda"

    @property
    def interpreted(self) -> bool:
        return self.backend == "triton" and not self.on_gpu

    @property
    def uses_nccl(self) -> bool:
        """NCCL refuses two ranks on one card."""
        return self.on_gpu and len(set(self.devices)) == len(self.devices)

    def ranks_by_device(self) -> dict[torch.device, list[int]]:
        return {device: [rank for rank, own in enumerate(self.devices) if own == device] for device in self.devices}

    def announce(self) -> None:
        """Say what the user may not expect."""
        if self.interpreted:
            _log.warning("With no GPU, the Triton kernels run in Triton's interpreter: right, but very slow.")
        elif self.on_gpu and self.backend == "torch":
            _log.warning(
                "Using the slow torch backend. The triton one needs a T4 or a newer card, Triton, a C compiler and "
                "Python's headers (gcc and python3-dev)."
            )
        if self.on_gpu and not self.uses_nccl:
            cards = len(set(self.devices))
            _log.warning(f"{len(self.devices)} ranks share {cards} GPU(s), over gloo. --tp {cards} is faster.")


def usable_gpus(options: Options, machine: Machine) -> tuple[Gpu, ...]:
    if options.device == "cuda" and not machine.gpus:
        raise QinferError("PyTorch sees no GPU. Check the driver and that torch is a CUDA build, or use --device cpu.")
    return () if options.device == "cpu" else machine.gpus


def place(options: Options, machine: Machine, checkpoint_dtype: torch.dtype) -> Placement:
    gpus = usable_gpus(options, machine)[: options.ranks]
    if options.backend == "triton" and not machine.has_triton:
        raise QinferError("Triton is not installed. Run `pip install triton`, or use --backend torch.")

    oldest = min(gpus, key=lambda gpu: gpu.capability, default=None)
    triton_fits = oldest is not None and oldest.capability >= _OLDEST_TRITON_CARD
    triton_fits &= machine.has_triton and machine.has_compiler
    backend = options.backend or ("triton" if triton_fits else "torch")

    dtype = options.dtype or checkpoint_dtype
    if oldest is None and backend == "triton":
        dtype = options.dtype or torch.float32
        if dtype == torch.bfloat16:
            raise QinferError("Triton's interpreter gets bfloat16 wrong. Use --dtype float32 or float16.")
    elif oldest is not None and oldest.capability < _OLDEST_BFLOAT16_CARD and dtype == torch.bfloat16:
        if options.dtype:
            raise QinferError(f"The {oldest.name} has no bfloat16. Use --dtype float16.")
        dtype = torch.float16

    ranks = range(options.ranks)
    devices = tuple(torch.device("cuda", rank % len(gpus)) if gpus else torch.device("cpu") for rank in ranks)
    return Placement(devices, backend, dtype, threads=max(machine.cores // options.ranks, 1))
