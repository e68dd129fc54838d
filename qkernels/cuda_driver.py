"""The calls of NVIDIA's driver that PyTorch lacks: host functions, and pinning memory where it lies."""

import ctypes
import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

_LIBRARY = "libcuda.so.1"


def launch_host_function(function: int, argument: int, device: torch.device) -> None:
    """Have the driver call a C function once the current stream gets here. Later work of the stream waits for it.

    A CUDA graph records the call, so the argument must live as long as the graph does.
    """
    if status := _driver().cuLaunchHostFunc(torch.cuda.current_stream(device).cuda_stream, function, argument):
        raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}")


class PinnedMemory:
    """Pins the storage of tensors for as long as it lives, so that a card can copy it while the host goes on.

    PyTorch's own pinning makes a copy, rounds its size up to a power of two, and gives up huge pages. This pins all the
    tensors or none, since a system that limits pinned memory, as WSL does, should have some left for other uses.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        pinned: list[torch.UntypedStorage] = []
        self._release = weakref.finalize(self, _unpin, pinned, device)
        self._release.atexit = False  # the driver may be gone by then
        # This also makes the device's context current, which the driver's calls need.
        torch.cuda.synchronize(device)
        for storage in filter(len, storages.values()):
            if _driver().cuMemHostRegister_v2(storage.data_ptr(), storage.nbytes(), 0):
                self._release()
                break
            pinned.append(storage)

    @property
    def is_pinned(self) -> bool:
        return self._release.alive


def _unpin(storages: list[torch.UntypedStorage], device: torch.device) -> None:
    torch.cuda.synchronize(device)
    for storage in storages:
        _driver().cuMemHostUnregister(storage.data_ptr())


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL(_LIBRARY)
    driver.cuLaunchHostFunc.argtypes = (ctypes.c_void_p,) * 3
    driver.cuMemHostRegister_v2.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)
    driver.cuMemHostUnregister.argtypes = (ctypes.c_void_p,)
    return driver
