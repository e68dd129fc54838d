"""What this machine has. CUDA is never started here, so the caller can fork, or choose other cards, later on."""

import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import timeit
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from qkernels import why_no_cpu_backend

from .loaders import QinferError

_CGROUP = Path("/sys/fs/cgroup")
# Asking for a card's free memory makes a context there, which fails if the card is full.
_LIST_GPUS = """\
import json, torch
def describe(index):
    card = torch.cuda.get_device_properties(index)
    try:
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError:
        free = 0
    bytes_per_s = 2000 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
    return card.name, card.total_memory, card.major, card.minor, bytes_per_s, free, str(card.uuid)
print(json.dumps(list(map(describe, range(torch.cuda.device_count() if torch.cuda.is_available() else 0)))))"""
# An estimate of that context, which is free again afterwards.
_LISTING_CONTEXT_BYTES = 512 << 20
# Larger than a processor's caches.
_BANDWIDTH_SAMPLE_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    total_bytes: int
    capability: tuple[int, int]
    bytes_per_s: float | None = None  # of its memory
    free_bytes: int | None = None  # None if it is only imagined
    uuid: str = ""

    @property
    def available_bytes(self) -> int:
        return self.total_bytes if self.free_bytes is None else min(self.free_bytes, self.total_bytes)


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: tuple[Gpu, ...]
    cores: int = 1
    has_triton: bool = True
    has_compiler: bool = True  # for C, with Python's headers: Triton builds its launcher with it
    free_host_bytes: int | None = None  # None if it is only imagined
    ranks: int | None = None  # that torchrun has started on it
    why_no_cpu_backend: str | None = None


def this_machine(with_gpus: bool = True) -> Machine:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return Machine(
        gpus=_gpus() if with_gpus and torch.cuda.device_count() else (),
        cores=_usable_cores(),
        has_triton=importlib.util.find_spec("triton") is not None,
        has_compiler=bool(compiler) and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists(),
        free_host_bytes=free_host_bytes(),
        why_no_cpu_backend=why_no_cpu_backend(),
    )


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    # A container's limit; "max", or no file, means that there is none.
    with suppress(OSError, ValueError, KeyError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free


def measure_host_bandwidth() -> float:
    """Bytes a second that the cores read together. It takes a fraction of a second."""
    sample = torch.ones(min(_BANDWIDTH_SAMPLE_BYTES, free_host_bytes() // 4) // 4, dtype=torch.float32)
    return sample.nbytes / min(timeit.repeat(sample.sum, number=1, repeat=5))


def _gpus() -> tuple[Gpu, ...]:
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:])
        raise QinferError(f"PyTorch cannot open the GPUs ({cause}). Check the driver, or use --device cpu.")
    return tuple(
        Gpu(name, total, (major, minor), bytes_per_s or None, free and free + _LISTING_CONTEXT_BYTES, uuid)
        for name, total, major, minor, bytes_per_s, free, uuid in json.loads(done.stdout.splitlines()[-1])
    )


def _usable_cores() -> int:
    # PyTorch has already considered OMP_NUM_THREADS and hyper-threads.
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
