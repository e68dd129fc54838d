"""Weighs a tensor split against a pipeline over the same cards, with the same weights."""

from contextlib import suppress
from dataclasses import dataclass, replace

from ..loaders import QinferError, Sizer
from .budget import Budget
from .links import link_cost
from .search import best_budget
from .speed import decode_bound, prefill_estimate

_LONG_PROMPT_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Split:
    flags: str
    tp: int
    pp: int
    fits: bool
    context: int  # the one that was asked for, or else the longest that fits; 0 if it does not fit
    decode_tokens_per_s: float
    prompt_tokens: int
    prefill_tokens_per_s: float  # for a prompt of that length


def compare_splits(sizer: Sizer, budget: Budget) -> list[Split]:
    """Return the budget's own split, and then the pure tensor split and pipeline. It is empty if there is no choice."""
    if not link_cost(budget.placement):
        return []
    budgets, ranks = [budget], len(budget.plans)
    for pp_size in (1, ranks):
        if pp_size != budget.placement.pp_size:
            options = replace(budget.options.on_ranks(ranks // pp_size), pp_size=pp_size)
            with suppress(QinferError):  # such as more stages than layers
                budgets.append(best_budget(sizer, options, budget.machines))
    prompt_tokens = min(_LONG_PROMPT_TOKENS, budget.context)
    splits = list(filter(None, (_split(each, prompt_tokens) for each in budgets)))
    return splits if len(splits) > 1 else []


def _split(budget: Budget, prompt_tokens: int) -> Split | None:
    decode, prefill = decode_bound(budget, 0, None), prefill_estimate(budget, prompt_tokens)
    if not (decode and prefill):
        return None
    tp, pp = budget.placement.tp_size, budget.placement.pp_size
    flags = f"--tp {tp}" + f" --pp {pp}" * (pp > 1)
    return Split(flags, tp, pp, budget.fits, budget.context * budget.fits, decode, prompt_tokens, prefill)
