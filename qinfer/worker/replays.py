"""Decoding steps that are recorded once for each batch size, and then replayed: CUDA graphs, on a GPU."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qkernels import Backend, Step

from ..paging import Window
from .batch import Batch, Header

# Page tables for millions of tokens. With more, launching the kernels one by one costs little beside their work.
_BODY_LENGTH = 1 << 19


class Replays:
    """A recorded step always reads the same batch and the same hidden states, so each step's own are copied there."""

    def __init__(
        self, sizes: Sequence[int], windows: Sequence[Window], width: int, backend: Backend, device: torch.device
    ) -> None:
        self.sizes, self._windows, self._backend = sizes, windows, backend
        self._body = torch.empty(_BODY_LENGTH if sizes else 0, dtype=torch.int32, device=device)
        self._hidden = torch.empty(max(sizes, default=0), width, device=device)
        self._batches: dict[int, tuple[Batch, Tensor]] = {}
        self._steps: dict[int, Step] = {}

    def padding(self, sequences: int) -> int:
        """What brings this many decoding sequences to a size that is replayed."""
        place = bisect.bisect_left(self.sizes, sequences)
        return self.sizes[place] - sequences if place < len(self.sizes) else 0

    def takes(self, header: Header) -> bool:
        return header.longest_query == 1 and header.tokens in self.sizes and header.body_length <= len(self._body)

    def stage(self, header: Header, body: Tensor) -> tuple[Batch, Tensor]:
        """Return the batch in its fixed place, and the room for its hidden states."""
        self._body[: len(body)].copy_(body, non_blocking=True)
        if header.tokens not in self._batches:
            batch = Batch.unpack(header, self._body, self._windows)
            self._batches[header.tokens] = batch, self._hidden[: header.tokens]
        return self._batches[header.tokens]

    def run(self, size: int, step: Callable[[Batch, Tensor], None]) -> None:
        """On the batch of this size that was staged last."""
        if size in self._steps:
            self._steps[size]()
        else:
            self._steps[size] = self._backend.record(lambda: step(*self._batches[size]))
