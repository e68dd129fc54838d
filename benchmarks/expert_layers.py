"""One layer's experts, of a real shape and with random weights, on a device or in RAM."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qinfer.model.experts import ExpertLinear, PackedExperts, Routing
from qinfer.model.host_experts import ExpertHost, HostExperts
from qinfer.planning.host_experts import CHUNK_BYTES
from qkernels import (
    Arena,
    Backend,
    CpuBackend,
    ExpertSender,
    ExpertWeights,
    FusedWeight,
    Handover,
    Weight,
    WeightKind,
    WeightLayout,
    WeightSegment,
    aligned,
)
from qkernels.cpu.handover import as_message
from qkernels.samples import random_weight, usual_layout

_CPU = torch.device("cpu")


class Mixture(NamedTuple):
    experts: int
    active: int
    hidden_size: int
    width: int

    def layouts(self, kind: WeightKind, dtype: torch.dtype) -> list[WeightLayout]:
        shapes = (2 * self.width, self.hidden_size), (self.hidden_size, self.width)
        return [usual_layout(kind, *shape, dtype) for shape in shapes]


MIXTURES = {
    "qwen3-30b-a3b": Mixture(128, 8, 2048, 768),
    "qwen3.6-35b-a3b": Mixture(256, 8, 2048, 512),
    "gemma-4-26b-a4b": Mixture(128, 8, 2816, 704),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880),
    "qwen3-next-80b-a3b": Mixture(512, 10, 2048, 512),
}


def copies_of(
    layout: WeightLayout, weight: Weight, count: int, backend: Backend, device: torch.device
) -> list[FusedWeight]:
    """Return one weight as many experts. Each has its rows in an order of its own, so that a mix-up shows."""
    arena = Arena(layout.tensor_bytes * count, device)
    matrices = [backend.allocate(layout, arena) for _ in range(count)]
    for expert, matrix in enumerate(matrices):
        matrix.write_rows(slice(0, layout.rows), weight.slice_rows(torch.arange(layout.rows).roll(expert)))
    return [FusedWeight((WeightSegment(each, None, (0, 0)),)) for each in matrices]


class ExpertLayer:
    """The layer in RAM, as a rank holds it. The CPU takes steps of up to `most_tokens`."""

    def __init__(
        self,
        mixture: Mixture,
        kind: WeightKind,
        dtype: torch.dtype,
        backend: Backend,
        device: torch.device,
        most_tokens: int,
    ) -> None:
        self._mixture, self._dtype, self._backend, self._device = mixture, dtype, backend, device
        self._weights = {layout: random_weight(layout, _CPU) for layout in mixture.layouts(kind, dtype)}
        in_ram = [copies_of(*each, mixture.experts, CpuBackend(), _CPU) for each in self._weights.items()]
        self._turns = torch.randperm(mixture.experts)
        self.expert_bytes = sum(layout.nbytes for layout in self._weights)

        scratch_bytes = (8 << 20) + 16 * most_tokens * mixture.active * (mixture.hidden_size + mixture.width)
        self.handover = Handover(scratch_bytes, torch.get_num_threads(), device)
        chunk_bytes = min(CHUNK_BYTES, 2 * mixture.experts * aligned(self.expert_bytes))
        sender = ExpertSender([*in_ram[0], *in_ram[1]], chunk_bytes, backend, device)
        self.sent = self._packed(backend, *map(sender.join, in_ram))
        on_cpu = self._packed(self.handover.backend, *map(self.handover.backend.join_experts, in_ram))
        self.experts = HostExperts(self.sent, on_cpu, ExpertHost((), most_tokens, self.handover, sender, {}))

    def resident(self) -> PackedExperts:
        """Return the same experts, loaded onto the device."""
        on_device = (
            copies_of(*each, self._mixture.experts, self._backend, self._device) for each in self._weights.items()
        )
        return self._packed(self._backend, *map(self._backend.join_experts, on_device))

    def random_step(self, tokens: int) -> tuple[Tensor, Routing]:
        """The first token's experts are those that have waited longest, so that no cache still has them."""
        x = torch.randn(tokens, self._mixture.hidden_size, dtype=self._dtype, device=self._device)
        scores, self._turns = torch.rand(tokens, self._mixture.experts), self._turns.roll(self._mixture.active)
        scores[0, self._turns[: self._mixture.active]] += 1
        scores = scores.to(self._device)
        return x, Routing(self._backend.route(scores, self._mixture.active), scores, True, False, None)

    def cpu_seconds(self, steps: Sequence[tuple[Tensor, Routing]], pause_s: float = 0) -> list[float]:
        """Time the host function alone, for steps of one size. Before each it pauses, as for a card's attention."""
        self.experts(*steps[0]).cpu()
        [job] = self.handover.jobs.values()
        inputs = ((routing.routes.chosen, routing.routes.choices, routing.routes.counts, x) for x, routing in steps)
        seconds = []
        for message in [as_message(*each).cpu() for each in inputs]:
            job.inbox.copy_(message)
            resume_at = time.perf_counter() + pause_s
            while (began := time.perf_counter()) < resume_at:
                pass
            self.handover.compute(job)
            seconds.append(time.perf_counter() - began)
        return seconds

    def _packed(self, backend: Backend, *matrices: ExpertWeights) -> PackedExperts:
        gate_up, down = (ExpertLinear(each, None, None) for each in matrices)
        return PackedExperts(gate_up, down, "silu", self._dtype, backend)
