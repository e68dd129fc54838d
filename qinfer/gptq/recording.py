"""Linear layers that record their inputs, so that calibration can run the forward pass in `qinfer.model`."""

from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loaders import CalibrationStore, LinearSpec
from ..probe.blocks import FloatWeights

# Weights and biases, by the name of their linear layer.
Matrices = dict[str, tuple[Tensor, Tensor | None]]


class _InputRecordedError(Exception):
    """Ends a forward pass early."""


class RecordingLinear:
    """A float32 linear layer that can capture its input and stop the forward pass there."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._inputs: list[Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._inputs is not None:
            self._inputs.append(x)
            raise _InputRecordedError
        return F.linear(x, self.weight, self.bias)

    def input_during(self, forward: Callable[[], object]) -> Tensor:
        """Run the forward pass up to this layer, and return the layer's input."""
        self._inputs = inputs = list[Tensor]()
        with suppress(_InputRecordedError):
            forward()
        self._inputs = None
        [x] = inputs
        return x


class RecordingWeights(FloatWeights):
    """The weights of one layer, or of one of its experts, read from the checkpoint as blocks ask for them."""

    def __init__(
        self,
        store: CalibrationStore,
        layer: int,
        expert: int | None,
        device: torch.device,
        shared: Matrices,
    ) -> None:
        """Instances with the same `shared` dict share each matrix, until one of them replaces it."""
        super().__init__(store.source, layer, expert, device)
        self._store, self._shared = store, shared
        self.linears: dict[str, RecordingLinear] = {}

    def linear(self, spec: LinearSpec) -> RecordingLinear:
        if spec.name not in self._shared:
            self._shared[spec.name] = self._store.linear(self._layer, spec.part_names, self._expert, self._device)
        self.linears[spec.name] = RecordingLinear(*self._shared[spec.name])
        return self.linears[spec.name]

    def fused_linear(self, spec: LinearSpec) -> tuple[RecordingLinear, None]:
        return self.linear(spec), None
