"""The ways in which NCCL can move a sum between cards, and the settings that the user has made for it.

NCCL reads each of these settings once in a process. So a process has one way, for small and large sums alike.
"""

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

DEFAULT_WAY = "NCCL's default"
# The settings that make each way.
WAYS: Mapping[str, Mapping[str, str]] = {
    DEFAULT_WAY: {},
    "no peer-to-peer": {"NCCL_P2P_DISABLE": "1"},
    # By default, NCCL mostly avoids peer-to-peer transfers that would pass through the processor.
    "peer-to-peer at any distance": {"NCCL_P2P_LEVEL": "SYS"},
    # Copy engines, and not kernels, move large sums through host memory. A thread of NCCL's starts each copy.
    "copy engine at the sender": {"NCCL_SHM_USE_CUDA_MEMCPY": "1"},
    "copy engines at both ends": {"NCCL_SHM_USE_CUDA_MEMCPY": "1", "NCCL_SHM_MEMCPY_MODE": "3"},
    "sockets": {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
}
_LAST_WITH_COPY_ENGINES = (2, 30, 4)
# The variables that steer transfers within a machine begin with NCCL_ and one of these.
_STEERING = ("P2P_", "SHM_", "PROTO", "ALGO", "BUFFSIZE", "MIN_", "MAX_", "NTHREADS", "CUMEM_", "TOPO_FILE", "TUNER_")
_SYSTEM_FILE = "/etc/nccl.conf"


def rival_ways(has_peers: bool) -> list[str]:
    """Return the ways that may beat a default that works."""
    ways = ["no peer-to-peer", "peer-to-peer at any distance"] if has_peers else []
    if nccl_version() <= _LAST_WITH_COPY_ENGINES:
        ways += ["copy engine at the sender", "copy engines at both ends"]
    return ways


def spelled_settings(settings: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def user_settings() -> dict[str, str]:
    """Return the variables that steer NCCL, from its own files and the environment. The first value found counts."""
    found: dict[str, str] = {}
    for name, value in (*os.environ.items(), *_file_settings()):
        if value and name.startswith(tuple(f"NCCL_{each}" for each in _STEERING)):
            found.setdefault(name, value)
    return dict(sorted(found.items()))


def nccl_version() -> tuple[int, ...]:
    """Return the version of the NCCL that PyTorch has loaded, or () if it has none. This does not initialize CUDA."""
    # The library may have been upgraded since PyTorch was built.
    with suppress(OSError, AttributeError):
        code = ctypes.c_int()
        if ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code)) == 0:
            return code.value // 10000, code.value // 100 % 100, code.value % 100
    with suppress(AttributeError):
        return tuple(torch.cuda.nccl.version()[:3])
    return ()


def _file_settings() -> Iterator[tuple[str, str]]:
    for path in (os.environ.get("NCCL_CONF_FILE") or f"{os.environ.get('HOME', '')}/.nccl.conf", _SYSTEM_FILE):
        with suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                yield name, value
