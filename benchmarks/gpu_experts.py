"""The rows of `benchmarks.gpu` for experts in RAM. Each checks its result against the same experts on the card."""

import statistics
from functools import partial

import torch
from torch import Tensor

from qinfer.model.experts import Experts, Routing

from .expert_layers import ExpertLayer, Mixture
from .gpu_bench import Bench, Timing

# The C kernels round a 4-bit matrix's input to 8 bits.
_TOLERANCE = 0.05


def time_handover(mixture: Mixture, tokens: int, bench: Bench) -> Timing:
    """Time a layer in a CUDA graph. Its peer is the host function alone, so the rest is the trip there and back."""
    layer = ExpertLayer(mixture, "grid4", bench.dtype, bench.backend, bench.device, tokens)
    # Together they use enough experts that the processor's caches cannot hold them.
    steps = [layer.random_step(tokens) for _ in bench.copies(tokens * mixture.active * layer.expert_bytes)]
    _check(layer.experts, layer.resident(), *steps[0])
    seconds = bench.graph_seconds([partial(layer.experts, *step) for step in steps]) / len(steps)

    nbytes = tokens * (1 + mixture.active) * mixture.hidden_size * bench.dtype.itemsize
    return bench.compared(
        seconds, nbytes, {"the CPU alone": lambda: statistics.median(layer.cpu_seconds(steps * bench.repeats))}
    )


def time_sending(mixture: Mixture, tokens: int, bench: Bench) -> Timing:
    layer = ExpertLayer(mixture, "grid4", bench.dtype, bench.backend, bench.device, tokens)
    step, resident, nbytes = layer.random_step(tokens), layer.resident(), mixture.experts * layer.expert_bytes
    _check(layer.sent, resident, *step)
    seconds = bench.eager_seconds(partial(layer.sent, *step))

    def copy_alone() -> float:
        source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=bench.device.type == "cuda")
        return bench.eager_seconds(partial(source.to, bench.device, non_blocking=True, copy=True))

    peers = {"the copy alone": copy_alone, "the CPU": lambda: layer.cpu_seconds([step])[0]}
    return bench.compared(
        seconds, nbytes, peers | {"resident experts": partial(bench.eager_seconds, partial(resident, *step))}
    )


def _check(experts: Experts, resident: Experts, x: Tensor, routing: Routing) -> None:
    result, expected = (each(x, routing).float() for each in (experts, resident))
    if not (error := float((result - expected).norm() / expected.norm())) < _TOLERANCE:
        raise ArithmeticError(f"the result differs by {error:.2g} from that of experts on the card")
