"""The `torch` backend's gated delta rule.

For each token and value head, the state S first decays, and then moves toward giving the token's value for its key:
S += outer(k, strength * (v - k S)). The output is q S. A run of tokens is solved at once, as one triangular system.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import NO_SLOT
from .delta import LENGTH_EPS, DeltaRule, RecurrentState, StateBatch

_RUN_TOKENS = 64


def delta_rule(projected: Tensor, rates: Tensor, rule: DeltaRule, state: RecurrentState, batch: StateBatch) -> Tensor:
    result = projected.new_empty(len(projected), rule.shape.value_heads * rule.shape.value_dim)
    if not result.numel():
        return result
    targets = batch.targets.tolist()
    for (start, stop), source in zip(
        itertools.pairwise(batch.query_starts.tolist()), batch.sources.tolist(), strict=True
    ):
        matrices, recent = (torch.zeros_like(each[0]) if source == NO_SLOT else each[source] for each in state.tensors)
        saves = (token + 1 for token in range(start, stop) if targets[token] != NO_SLOT)
        for first, end in itertools.pairwise(sorted({*range(start, stop, _RUN_TOKENS), *saves, stop})):
            result[first:end], matrices, recent = _run(projected[first:end], rates[first:end], rule, matrices, recent)
            if (target := targets[end - 1]) != NO_SLOT:
                state.matrices[target], state.recent_inputs[target] = matrices, recent
    return result


def _run(
    projected: Tensor, rates: Tensor, rule: DeltaRule, matrices: Tensor, recent: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output of consecutive tokens, and both parts of the state after them."""
    shape, tokens = rule.shape, len(projected)
    widths = (shape.key_dim, shape.key_dim, *[shape.group_size * shape.value_dim] * 2)
    *mixed, gates = _kinds(projected, widths, rule)
    inputs = torch.cat([recent, torch.cat(mixed, dim=1)])
    convolved = F.silu(sum(inputs[tap : tap + tokens] * rule.convolution[:, tap] for tap in range(shape.taps)))  # type: ignore[arg-type]
    queries, keys, values = (
        each.unflatten(1, (-1, width)).transpose(0, 1)
        for each, width in zip(
            convolved.split([each.shape[1] for each in mixed], dim=1), (*widths[:2], shape.value_dim), strict=True
        )
    )
    queries, keys = (
        (each * (each.square().sum(2, keepdim=True) + LENGTH_EPS).rsqrt()).repeat_interleave(shape.group_size, dim=0)
        for each in (queries, keys)
    )
    strengths, decays = _kinds(rates, (shape.group_size,) * 2, rule)
    log_decays = -rule.log_decays.exp() * F.softplus(decays + rule.decay_biases)
    output, matrices = _solve(
        queries * shape.key_dim**-0.5, keys, values, strengths.sigmoid().T, log_decays.T, matrices
    )
    return rule.norm.apply(output.transpose(0, 1)).flatten(1) * F.silu(gates), matrices, inputs[tokens:]


def _kinds(x: Tensor, widths: tuple[int, ...], rule: DeltaRule) -> list[Tensor]:
    """Split each token's features into float32 [tokens, key_heads * width], for each of these widths."""
    grouped = x.float().unflatten(1, (rule.shape.key_heads if rule.by_key_head else 1, -1))
    heads = 1 if rule.by_key_head else rule.shape.key_heads
    return [each.flatten(1) for each in grouped.split([heads * width for width in widths], dim=2)]


def _solve(
    queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, log_decays: Tensor, matrices: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the rule to [heads, tokens, ...]. Return the outputs and the new matrices."""
    # Entry (i, j) is how much of token j's write is left at token i. Sums from j on lose less than a difference would.
    between = log_decays[..., None].expand(-1, -1, log_decays.shape[1]).tril(-1).cumsum(1).exp().tril()
    from_start, strengths = log_decays.cumsum(1).exp()[..., None], strengths[..., None]
    writes = torch.linalg.solve_triangular(
        strengths * (keys @ keys.mT) * between,
        strengths * (values - from_start * (keys @ matrices)),
        upper=False,
        unitriangular=True,
    )
    output = from_start * (queries @ matrices) + ((queries @ keys.mT) * between) @ writes
    return output, from_start[:, -1:] * matrices + (keys * between[:, -1, :, None]).mT @ writes
