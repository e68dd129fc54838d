"""Which layers keep their experts in RAM, where the CPU computes them. It is the same choice on every rank."""

from collections.abc import Sequence

from ..config.options import Options
from ..loaders import ModelSpec, QinferError
from .hardware import Machine
from .placement import Placement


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
    return next(filter(None, (machine.why_no_cpu_backend for machine in machines)), None)


def refuse_host_experts(reason: str) -> QinferError:
    return QinferError(f"--cpu-experts cannot be used: {reason}. Leave it out.")
