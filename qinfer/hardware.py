"""What this machine has. CUDA is never started here, so the caller can fork, or choose other cards, later on."""

import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from .loaders import QinferError

_CGROUP = Path("/sys/fs/cgroup")
_LIST_GPUS = """\
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
print(json.dumps([[card.name, card.total_memory, card.major, card.minor] for card in cards]))"""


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
    has_compiler: bool = True  # for C, with Python's headers: Triton builds its launcher with it


def this_machine(with_gpus: bool = True) -> Machine:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return Machine(
        gpus=_gpus() if with_gpus and torch.cuda.device_count() else (),
        cores=_usable_cores(),
        has_triton=importlib.util.find_spec("triton") is not None,
        has_compiler=bool(compiler) and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists(),
    )


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    # A container's limit; "max", or no file, means that there is none.
    with suppress(OSError, ValueError, KeyError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free


def _gpus() -> tuple[Gpu, ...]:
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:])
        raise QinferError(f"PyTorch cannot open the GPUs ({cause}). Check the driver, or use --device cpu.")
    listed = json.loads(done.stdout.splitlines()[-1])
    return tuple(Gpu(name, total_bytes, (major, minor)) for name, total_bytes, major, minor in listed)


def _usable_cores() -> int:
    # PyTorch has already considered OMP_NUM_THREADS and hyper-threads.
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
