"""Times contenders that are loaded at once and take turns, since a shared machine's speed drifts."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from .contenders import Contender, Loaded, Transformers
from .llama_cpp_peer import LlamaCpp

_DECODED_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Workload:
    prefill_tokens: int
    contexts: tuple[int, ...]
    rounds: int


def print_pairs(pairs: Sequence[tuple[Contender, Contender]], models: Mapping[Contender, Path], work: Workload) -> None:
    """Print each contender's median speeds, and each pair's ratios.

    Which attention is llama.cpp's quicker depends on the machine and the length, so each figure is that of the better.
    """
    context = max(work.prefill_tokens, *work.contexts) + 2 * _DECODED_TOKENS
    with ExitStack() as stack:
        loaded = {}
        for contender, model in models.items():
            for each in _settings_of(contender):
                each.import_libraries()
                loaded[each] = stack.enter_context(each.load(model, context))
                loaded[each].generate([1, 2], 2)
        measured = _speeds(loaded, work)
    speeds = {each: list(map(max, zip(*(measured[own] for own in _settings_of(each)), strict=True))) for each in models}
    sizes = {each: sum(own.weight_bytes) for each, own in loaded.items()}

    decodes = [f"Decode at {context}" for context in work.contexts]
    _print_header("Tokens/s", "MB", "Prefill", *decodes)
    for each, own in measured.items():
        _print_row(each.label, f"{sizes[each] / 1e6:.0f}", *(f"{speed:.1f}" if speed else "" for speed in own))
    _print_header("Ratio", "Over", "Prefill", *decodes, f"In bytes read at {work.contexts[0]}")
    for one, other in pairs:
        ratios = [own / peer if peer else 0 for own, peer in zip(speeds[one], speeds[other], strict=True)]
        ratios.append(ratios[1] * sizes[one] / sizes[other])
        _print_row(one.label, other.label, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios))


def _settings_of(contender: Contender) -> list[Contender]:
    return [contender, replace(contender, flash_attention=False)] if isinstance(contender, LlamaCpp) else [contender]


def _speeds(loaded: Mapping[Contender, Loaded], work: Workload) -> dict[Contender, list[float]]:
    """Return tokens a second: in prefill, and in decode at each context. transformers is slow, and decodes a little."""
    speeds, firsts = defaultdict[tuple[Contender, int], list[float]](list), itertools.count(1)
    for column, context in enumerate([work.prefill_tokens, *work.contexts]):
        for _, (contender, own) in itertools.product(range(work.rounds), loaded.items()):
            if (is_slow := isinstance(contender, Transformers)) and column != 1:
                continue
            # A new first token defeats the prefix cache.
            prompt, began = [0 if column else next(firsts), *range(context - 1)], time.perf_counter()
            times = own.generate(prompt[:8], 3) if is_slow else own.generate(prompt, 1 + _DECODED_TOKENS * bool(column))
            speeds[contender, column].append(
                (len(times) - 1) / (times[-1] - times[0]) if column else context / (times[0] - began)
            )
    columns = range(1 + len(work.contexts))
    return {each: [statistics.median(speeds[each, column] or [0]) for column in columns] for each in loaded}


def _print_header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n" + "|---" * len(names) + "|")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
