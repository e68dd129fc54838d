"""One allocation for many tensors that live equally long.

PyTorch's CUDA allocator puts tensors of 1 to 10 MiB into segments of 20 MiB, and smaller ones into segments of 2 MiB.
With thousands of experts, what is left over in those adds up to gigabytes.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

# This is cudaMalloc's alignment, and cuBLAS gains nothing from more.
_ALIGNMENT = 256


class Arena:
    """One allocation with room for tensors of the given byte sizes. It is freed with the last of them."""

    def __init__(self, sizes: Iterable[int], device: torch.device) -> None:
        self.device, self._used = device, 0
        self._storage = torch.empty(sum(map(aligned, sizes)), dtype=torch.uint8, device=device).untyped_storage()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor, nbytes = torch.empty(0, dtype=dtype, device=self.device), torch.Size(shape).numel() * dtype.itemsize
        if not nbytes:
            return tensor.new_empty(shape)
        start, self._used = self._used, self._used + aligned(nbytes)
        assert self._used <= self._storage.nbytes(), "the arena was made for other tensors"
        # A view would keep the arena alive after the tensor has been moved elsewhere.
        tensor.set_(self._storage, start // dtype.itemsize, shape)  # type: ignore[call-overload]
        return tensor

    def reused(self) -> Self:
        """Return an arena that gives out the same memory again, for tensors that are needed at other times."""
        other = copy.copy(self)
        other._used = 0
        return other

    def as_bytes(self) -> Tensor:
        return self.reused().empty([self._storage.nbytes()], torch.uint8)


# Where tensors are allocated: each on its own, or together.
Memory = torch.device | Arena


def empty_in(memory: Memory, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return memory.empty(shape, dtype) if isinstance(memory, Arena) else torch.empty(shape, dtype=dtype, device=memory)


def device_of(memory: Memory) -> torch.device:
    return memory.device if isinstance(memory, Arena) else memory


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
