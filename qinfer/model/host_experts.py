"""Routed experts that stay in RAM. The CPU computes them for a few tokens, and for many they are sent to the card."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qkernels import ExpertSender, Handover, Routes

from .experts import PackedExperts, Routing


@dataclass(frozen=True, slots=True)
class ExpertHost:
    """What all of a rank's layers with experts in RAM share."""

    prefixes: Container[str]  # of the names of those layers' weights
    most_tokens: int  # that the CPU takes
    handover: Handover
    sender: ExpertSender
    vectors: Mapping[str, Tensor]  # copies of those that the CPU reads between the two matmuls

    @property
    def host_bytes(self) -> int:
        return self.handover.nbytes + sum(each.nbytes for each in self.vectors.values())


class HostExperts:
    """The card transforms the input and weighs the results either way, so only the experts' own MLPs change places."""

    def __init__(self, on_card: PackedExperts, on_cpu: PackedExperts, host: ExpertHost) -> None:
        self._on_card, self._host = on_card, host

        def run_on_cpu(chosen: Tensor, choices: Tensor, counts: Tensor, x: Tensor) -> Tensor:
            return replace(on_cpu, dtype=x.dtype).results(x, Routes(chosen, choices, counts))

        self._run_on_cpu = run_on_cpu

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        card, routes = self._on_card, routing.routes
        if len(x) > self._host.most_tokens:
            return card(x, routing)
        # Activations that outgrow float16 are float32 on the card. The C kernels are far quicker with bfloat16.
        given = card.transformed(x).to(x.dtype if x.dtype == card.dtype else torch.bfloat16)
        results = self._host.handover.run(self._run_on_cpu, routes.chosen, routes.choices, routes.counts, given)
        return card.combined(results.to(x.dtype), routing)
