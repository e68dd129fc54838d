"""Captures a decode step once per batch size, and then replays it: as a CUDA graph on a GPU."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qkernels import Backend, Step

from ..loaders import Pool
from ..model.batch import Batch, Header
from .masks import upload

# Room for the page tables of millions of tokens. Beyond that, eager launches cost little beside the kernels' work.
_BODY_LENGTH = 1 << 19


class GraphRunner:
    """Captures and replays decode steps.

    A graph always uses the same addresses, so the batch, the hidden states and the result go through fixed buffers.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        pools: Sequence[Pool],
        backend: Backend,
        run_step: Callable[[Batch, Tensor | None, int], Tensor],
        hidden: Tensor,
        result: Tensor,
    ) -> None:
        """`run_step` takes a batch, its hidden states if it needs them, and the number of logit rows.

        The two buffers have a row for each sequence of the largest size.
        """
        self.sizes, self._pools, self._backend, self._run_step = sizes, pools, backend, run_step
        self._body = torch.empty(_BODY_LENGTH if sizes else 0, dtype=torch.int32, device=hidden.device)
        self._hidden, self._result = hidden, result
        # By the header's `tokens` and `has_runs`.
        self._batches: dict[tuple[int, int], Batch] = {}
        self._steps: dict[tuple[int, int], Step] = {}

    def padding(self, sequences: int) -> int:
        """Return how many dummy sequences pad a decode batch to the next captured size, or 0 if there is none."""
        place = bisect.bisect_left(self.sizes, sequences)
        return self.sizes[place] - sequences if place < len(self.sizes) else 0

    def can_replay(self, header: Header) -> bool:
        return header.longest_query == 1 and header.tokens in self.sizes and header.body_length <= len(self._body)

    def stage(self, header: Header, body: Tensor) -> Batch:
        """Copy the batch into the graphs' input buffer, and return views of it."""
        self._body[: len(body)].copy_(upload(body, self._body.device))
        if (key := (header.tokens, header.has_runs)) not in self._batches:
            self._batches[key] = Batch.unpack(header, self._body, self._pools)
        return self._batches[key]

    def run(self, header: Header, hidden: Tensor | None) -> Tensor:
        """Run the batch that was staged last. The result has a row for each token, and lasts until the next run."""
        size, key = header.tokens, (header.tokens, header.has_runs)
        hidden, result = None if hidden is None else self._hidden[:size].copy_(hidden), self._result[:size]

        def step() -> None:
            result.copy_(self._run_step(self._batches[key], hidden, size))

        if key in self._steps:
            self._steps[key]()
        else:
            self._steps[key] = self._backend.capture(step)
        return result
