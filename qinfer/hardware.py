"""What this machine has. Nothing here creates a CUDA context, so the caller's process takes no GPU memory."""

import importlib.util
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    total_bytes: int
    capability: tuple[int, int]


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: tuple[Gpu, ...]
    cores: int
    has_triton: bool


def this_machine() -> Machine:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    gpus = tuple(Gpu(card.name, card.total_memory, (card.major, card.minor)) for card in cards)
    return Machine(gpus, _usable_cores(), importlib.util.find_spec("triton") is not None)


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    # A container's limit; "max", or no file, means that there is none.
    with suppress(OSError, ValueError, KeyError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free


def _usable_cores() -> int:
    # PyTorch has already considered OMP_NUM_THREADS and hyper-threads.
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
