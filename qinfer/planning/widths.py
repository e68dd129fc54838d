"""Spends a budget of bits where it helps most, and estimates the loss of quality.

The KL divergence is close to a weighted sum of the matrices' relative squared errors. The weights here come from each
matrix's role and depth, not from its values, so that the plan needs no weights. They are rounded from Fisher
information that was measured on SmolLM2-135M and granite-4.0-350m.
"""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qkernels import GRID_KINDS, GRID_SCALE_BITS, GRID_WIDTHS, WeightKind

from ..loaders import Part, StoredModel, WeightTypes

# The share of the decoder's loss that each role causes when all have the same width, and the tables' on that scale.
_SHARES = {"query": 0.05, "key": 0.06, "value": 0.08, "out": 0.10, "gate": 0.15, "up": 0.24, "down": 0.32}
# These were not measured. They have the shares of the like parts above; a shared expert counts as a few routed ones.
_SHARES |= {"delta_query": 0.05, "delta_key": 0.06, "delta_value": 0.08, "delta_gate": 0.08, "delta_out": 0.10}
_SHARES |= {"delta_heads": 0.27, "out_gate": 0.03, "query_down": 0.05, "query_up": 0.05, "latent": 0.14}
_SHARES |= {f"shared_{part}": _SHARES[part] / 2 for part in ("gate", "up", "down")}
_OTHER_SHARE, _HEAD_SHARE, _EMBEDDING_SHARE = 0.1, 0.4, 0.05
# How many times more the first and the last feed-forward blocks count than the others.
_FIRST_BLOCK, _LAST_BLOCK = 2.0, 5.0
# The relative squared error of each grid. Formats with no rotation have that of the grid with the same loss.
_ERRORS: dict[WeightKind, float] = {
    "dense": 0.0,
    "grid2": 0.111,
    "grid3": 0.0270,
    "grid4": 0.00693,
    "grid5": 0.00172,
    "grid6": 0.000439,
    "grid7": 0.000110,
    "grid8": 0.0000275,
    "nf4": 0.022,
    "fp8": 0.0013,
}
# The loss for each unit of error in a decoder of this many weights. Larger models lose less, by this power.
_LOSS, _MEASURED_WEIGHTS, _SIZE_POWER = 10, 106e6, -0.14
# Published figures show no further gain beyond this many weights.
_LARGE_MODEL = 7e9


@dataclass(frozen=True, slots=True)
class _Matrix:
    """One part of one layer, with all its experts, or with no layer one of the tables."""

    layer: int | None
    name: str
    weights: int
    share: float


def mixed_types(model: StoredModel, bits: float, tables: WeightKind | None, dtype: torch.dtype) -> WeightTypes:
    """Return grids that take at most `bits` for each weight on average, with their scales.

    The embedding and the head are part of that budget, unless `tables` gives their kind.
    """
    matrices, layers = tuple(_matrices(model, with_tables=tables is None)), range(len(model.spec.layers))
    widths = _best_widths(matrices, bits - GRID_SCALE_BITS, len(layers))
    kinds = {(each.layer, each.name): GRID_KINDS[width] for each, width in zip(matrices, widths, strict=True)}
    mixed = tuple(tuple((part, kinds[index, part]) for part in _part_weights(model, index)) for index in layers)
    head, embedding = (kinds.get((None, name), tables or "dense") for name in ("head", "embedding"))
    return WeightTypes(GRID_KINDS[math.floor(bits - GRID_SCALE_BITS)], head, embedding, dtype, mixed=mixed)


def quantizable_weights(model: StoredModel) -> int:
    """Return the number of weights that a budget of bits is spread over."""
    return sum(each.weights for each in _matrices(model))


def estimated_kl(model: StoredModel, types: WeightTypes) -> float | None:
    """Return a rough KL divergence from the unquantized model, in nats, or None for a format with no estimate."""
    matrices, tables = _matrices(model), {"head": types.head, "embedding": types.embedding}
    kinds = [tables[each.name] if each.layer is None else types.kind_of(each.layer, each.name) for each in matrices]
    if not _ERRORS.keys() >= set(kinds):
        return None
    size = min(sum(each.weights for each in matrices if each.layer is not None), _LARGE_MODEL) / _MEASURED_WEIGHTS
    error = sum(each.share * _ERRORS[kind] for each, kind in zip(matrices, kinds, strict=True))
    loss = _LOSS * math.pow(max(size, 1), _SIZE_POWER) * error
    # Large errors compound.
    return loss * (1 + loss / 2)


# One plan tries many splits of the same widths.
@functools.lru_cache(maxsize=4)
def _best_widths(matrices: tuple[_Matrix, ...], code_bits: float, layers: int) -> Sequence[int]:
    """Return each matrix's width. The head may be too large for what is left at its turn, so try it wider too."""
    least = [GRID_WIDTHS[0]] * len(matrices)
    budget = round(code_bits * sum(each.weights for each in matrices))
    tried = [_spend(matrices, least, budget, layers)]
    for at, matrix in enumerate(matrices):
        if matrix.name == "head" and (wider := tried[0][at] + 1) in GRID_WIDTHS:
            tried.append(_spend(matrices, [*least[:at], wider, *least[at + 1 :]], budget, layers))

    def loss(widths: Sequence[int]) -> float:
        return sum(each.share * _ERRORS[GRID_KINDS[width]] for each, width in zip(matrices, widths, strict=True))

    return min(filter(None, tried), key=loss)


def _spend(matrices: Sequence[_Matrix], start: Sequence[int], budget: int, layers: int) -> list[int]:
    """Give each next bit to the matrix where it gains most for its size. Return nothing if `start` is too large."""
    widths = list(start)
    if (left := budget - sum(each.weights * width for each, width in zip(matrices, widths, strict=True))) < 0:
        return []

    def offer(at: int) -> tuple[float, int, int]:
        matrix, now, then = matrices[at], GRID_KINDS[widths[at]], GRID_KINDS[widths[at] + 1]
        # Of equal ones, the outer layers come first.
        depth = 0 if matrix.layer is None else min(matrix.layer, layers - 1 - matrix.layer)
        return -matrix.share * (_ERRORS[now] - _ERRORS[then]) / matrix.weights, depth, at

    offers = sorted(offer(at) for at, width in enumerate(widths) if width < GRID_WIDTHS[-1])
    while offers:
        *_, at = heapq.heappop(offers)
        if matrices[at].weights <= left:
            left, widths[at] = left - matrices[at].weights, widths[at] + 1
            if widths[at] < GRID_WIDTHS[-1]:
                heapq.heappush(offers, offer(at))
    return widths


def _matrices(model: StoredModel, with_tables: bool = True) -> list[_Matrix]:
    spec, matrices, count = model.spec, [], len(model.spec.layers)
    emphases = [_LAST_BLOCK if index == count - 1 else 1.0 if index else _FIRST_BLOCK for index in range(count)]
    for index, layer in enumerate(spec.layers):
        feeds_forward = {part for linear in layer.ffn.linears for part in linear.part_names}
        for part, weights in _part_weights(model, index).items():
            share = _SHARES.get(part, _OTHER_SHARE) * (
                emphases[index] / sum(emphases) if part in feeds_forward else 1 / count
            )
            matrices.append(_Matrix(index, part, weights, share))
    tables = {"head": ([model.embedding], _HEAD_SHARE + _EMBEDDING_SHARE), "embedding": ([], _EMBEDDING_SHARE)}
    if model.head:
        tables = {"head": ([model.head], _HEAD_SHARE), "embedding": ([model.embedding], _EMBEDDING_SHARE)}
    tables["embedding"][0].extend(filter(None, [model.layer_table]))
    for name, (own, share) in tables.items():
        weights = sum(each.module.rows * each.module.columns for each in own if not each.layout.codec.is_quantized)
        if with_tables and weights:
            matrices.append(_Matrix(None, name, weights, share))
    return matrices


def _part_weights(model: StoredModel, index: int) -> Counter[Part]:
    layer, weights = model.spec.layers[index], Counter[Part]()
    for linear in (each for each in layer.linears if each.quantizable):
        copies = layer.experts.count if layer.experts and linear.per_expert else 1
        weights.update({part: copies * math.prod(layer.shapes[part]) for part in linear.part_names})
    return weights
