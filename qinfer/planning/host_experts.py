"""Which layers keep their experts in RAM, which is the same choice on every rank, and the buffers that they need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from qkernels import CHUNK_BUFFERS, COLUMN_TILE, REPLAYED_SIZES, aligned, has_kernel_for, joined_scratch_bytes

from ..config.options import Options
from ..loaders import Experts, LayerSize, ModelSpec, QinferError, ShardSlices
from .hardware import Machine
from .placement import Placement, warn_once

# The vectors that are read between an expert's two matmuls, and so are kept in RAM as well as on the card.
INNER_VECTORS = ("gate_up.bias", "down.input_factors")
# A chunk takes milliseconds to cross the bus, which is far longer than its launches take.
CHUNK_BYTES = 64 << 20
# With this many tokens for the mean expert, eight cores take about as long as PCIe 3.0 x16 does to bring the expert.
_TOKENS_AN_EXPERT = 16
# A graph cannot record the sending, so the CPU takes every step that is replayed.
_REPLAYED_TOKENS = max(REPLAYED_SIZES["triton"])


@dataclass(frozen=True, slots=True)
class ExpertBuffers:
    """What a rank holds for its experts in RAM, besides their matrices."""

    most_tokens: int = 0  # that the CPU takes in a step. For more, the experts are sent to the card
    handover_bytes: int = 0  # pinned, for the CPU's inputs, results and scratch
    vector_bytes: int = 0  # of INNER_VECTORS
    chunk_bytes: int = 0
    order_bytes: int = 0  # of the card's copies of act-order's column orders

    @property
    def host_bytes(self) -> int:
        return self.handover_bytes + self.vector_bytes

    @property
    def device_bytes(self) -> int:
        return CHUNK_BUFFERS * self.chunk_bytes + self.order_bytes


def expert_layers(spec: ModelSpec) -> list[int]:
    return [index for index, layer in enumerate(spec.layers) if layer.experts]


def host_expert_layers(spec: ModelSpec, options: Options) -> list[int]:
    """Return the layers that the options ask for. The search has already turned "auto" into a number."""
    layers, asked = expert_layers(spec), options.cpu_experts
    return layers if asked == "all" else spread(layers, min(asked, len(layers)) if isinstance(asked, int) else 0)


def spread(indices: Sequence[int], count: int) -> list[int]:
    """Pick `count` evenly spaced layers, so that each stage gets its share, and copies can overlap those between."""
    return [indices[(turn + 1) * len(indices) // count - 1] for turn in range(count)]


def why_no_host_experts(
    spec: ModelSpec, options: Options, machines: Sequence[Machine], placement: Placement
) -> str | None:
    if not expert_layers(spec):
        return f"{options.model} has no experts"
    if placement.backend == "cpu":
        return "the whole model already runs on the CPU"
    if placement.on_gpu and torch.version.hip:
        return "it needs NVIDIA's driver"
    return next(filter(None, (machine.why_no_cpu_backend for machine in machines)), None)


def announce_idle_auto(spec: ModelSpec, options: Options, machines: Sequence[Machine], placement: Placement) -> None:
    """Warn if "auto" has experts on cards, and this machine could not move them."""
    has_choice = options.cpu_experts == "auto" and placement.on_gpu and expert_layers(spec)
    if has_choice and (reason := why_no_host_experts(spec, options, machines, placement)):
        warn_once(f"--cpu-experts auto keeps no experts in RAM: {reason}.")


def refuse_host_experts(reason: str) -> QinferError:
    return QinferError(f"--cpu-experts cannot be used: {reason}. Leave it out.")


def expert_buffers(spec: ModelSpec, sizes: Mapping[int, LayerSize], dtype: torch.dtype) -> ExpertBuffers:
    """Size the buffers for these layers' experts. Raise if the C kernels cannot compute them."""
    layers = [(sizes[index], experts) for index in sizes if (experts := spec.layers[index].experts)]
    if not layers:
        return ExpertBuffers()
    most_tokens = max(_REPLAYED_TOKENS, *(_TOKENS_AN_EXPERT * each.count // each.active for _, each in layers))
    handover_bytes = chunk_bytes = order_bytes = 0
    for size, experts in {id(size): (size, experts) for size, experts in layers}.values():
        copies = sum(other is size for other, _ in layers)
        for slices, count in size.expert_slices:
            _check_kernels(slices)
            handover_bytes = max(handover_bytes, _handover_bytes(slices, experts, most_tokens, dtype))
            for segments in slices.matrices.values():
                nbytes = sum(aligned(each) for segment in segments for each in segment.reserved_bytes)
                chunk_bytes = max(chunk_bytes, nbytes, min(nbytes * experts.count, CHUNK_BYTES))
                order_bytes += copies * count * sum(each.nbytes - each.layout.nbytes for each in segments)
    vectors = (each for size, _ in layers for each in size.slices.vectors.items())
    vector_bytes = sum(vector.nbytes for key, vector in vectors if key.partition(".")[2] in INNER_VECTORS)
    return ExpertBuffers(most_tokens, handover_bytes, vector_bytes, chunk_bytes, order_bytes)


def _check_kernels(expert: ShardSlices) -> None:
    for segment in (each for segments in expert.matrices.values() for each in segments):
        for layout in (each for each in segment.narrowest_layouts if not has_kernel_for(each)):
            shape = f"{layout.rows} rows and {layout.columns} columns"
            raise refuse_host_experts(f"the C kernels cannot read an expert's {layout.kind} matrix of {shape}")


def _handover_bytes(expert: ShardSlices, experts: Experts, tokens: int, dtype: torch.dtype) -> int:
    """Return room for all that one layer's kernels read and write, none of which is reused within the layer."""
    shapes = [
        (sum(each.layout.rows for each in segments), max(each.layout.columns for each in segments))
        for segments in expert.matrices.values()
    ]
    (gate_up_rows, input_width), choices = shapes[0], tokens * experts.active
    routes = (choices + (tokens + 1) * experts.count) * torch.int32.itemsize
    # A rotated matrix's input is padded on both sides to whole tiles.
    gated = choices * (gate_up_rows // 2 + 2 * COLUMN_TILE)
    sizes = [routes + tokens * input_width * dtype.itemsize, gated * dtype.itemsize]
    for rows, columns in shapes:
        # The scratch is two tensors, and the second begins at an aligned place.
        sizes += [choices * rows * dtype.itemsize, joined_scratch_bytes(tokens, rows, columns), aligned(1)]
    return sum(map(aligned, sizes))
