"""The memory that a rank takes besides its tensors."""

from ..config.options import GIB
from .hardware import Gpu

_MIB = 1 << 20
# Estimates: Python and PyTorch in host memory; a CUDA context, before the H100 and from it on; NCCL's buffers.
HOST_PROCESS_BYTES = GIB // 6
_CONTEXT_BYTES, _LARGE_CONTEXT_BYTES = 384 * _MIB, 512 * _MIB
_NCCL_BYTES = 256 * _MIB
# An estimate too. CUDA loads each kernel at its first use, and cuBLAS picks others as the shapes change.
_LAZY_KERNEL_BYTES = 128 * _MIB
# The weights and the cache are one allocation each, which leaves the padding within them, the rest of their last
# 2 MiB, and the half-empty segments of the few smaller tensors.
_ROUNDING_BYTES = 64 * _MIB


def start_up_bytes(gpu: Gpu | None, uses_nccl: bool) -> int:
    """Return the overhead that a rank has allocated by the time it has loaded its weights and measures free memory."""
    if gpu is None:
        return HOST_PROCESS_BYTES
    return (_LARGE_CONTEXT_BYTES if gpu.arch >= 90 else _CONTEXT_BYTES) + _NCCL_BYTES * uses_nccl


def later_bytes(gpu: Gpu | None) -> int:
    """Return the overhead allocated after free memory is measured, which the KV cache must leave room for."""
    return allocator_bytes(gpu) + _LAZY_KERNEL_BYTES if gpu else 0


def allocator_bytes(gpu: Gpu) -> int:
    """Return the overhead within PyTorch's allocator. Graph capture uses a second stream, with its own workspace."""
    return _ROUNDING_BYTES + 2 * workspace_bytes(gpu)


def workspace_bytes(gpu: Gpu) -> int:
    """Return the size of the cuBLAS workspace that PyTorch allocates per stream."""
    return 32 * _MIB if gpu.arch >= 90 else 8 * _MIB + (128 << 10)
