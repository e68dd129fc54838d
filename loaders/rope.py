"""Computes RoPE frequencies from a config's rope settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .settings import Settings

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True, slots=True)
class Rope:
    """RoPE frequencies and scaling. A sequence of more than `long_after` tokens gets other frequencies.

    In LongRoPE they are `long_frequencies`, for every position of the sequence. In dynamic scaling the base grows with
    the length, by `growth` for each further `long_after` tokens, and keys that are cached stay as they are.
    """

    frequencies: tuple[float, ...]  # [rotated features / 2], in radians a position
    amplitude: float = 1.0
    stretch: float = 1.0  # multiplies the config's max_position_embeddings
    long_after: int | None = None
    long_frequencies: tuple[float, ...] | None = None
    growth: float | None = None
    # As in Llama 4 and Ministral 3: (beta, period) multiplies queries by 1 + beta * ln(1 + position // period).
    query_scaling: tuple[float, int] | None = None


# For a layer without RoPE: one pair of features, which never turns.
NO_ROPE = Rope((0.0,))


def read_rope(rope: Settings, config: Settings, head_dim: int, partial: bool) -> Rope:
    """Read one layer's RoPE. `partial` says whether the family can leave some of a head's features unrotated."""
    for key in ("full_attention", "sliding_attention"):
        if key in rope:
            rope.refuse(key, "absent: this family has one rope for all its layers")
    # A factor with no type is a scaling that would be lost.
    rope_type = rope.one_of(rope.first_of("rope_type", "type"), _SCALINGS, None if "factor" in rope else "default")
    if rope_type == "yarn" and "short_factor" in rope:  # as early Phi-3 configs call LongRoPE
        rope_type = "longrope"

    features = head_dim if rope_type == "proportional" else int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if features % 2 or not 0 < features <= head_dim or (features < head_dim and not partial):
        key = "partial_rotary_factor" if features != head_dim else "head_dim"
        rope.refuse(
            key, "a value that rotates an even number of each head's features" + ", all of them" * (not partial)
        )
    # In float32, as in training: at far positions the rounding shows.
    exponents = torch.arange(0, features, 2, dtype=torch.float32, device="cpu") / features
    # As in transformers, the top level wins for this key alone.
    context = config.count("max_position_embeddings")
    rope = rope.overlaid({_ORIGINAL_CONTEXT: config.count(_ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, context))})
    return _SCALINGS[rope_type](rope, _base(rope) ** exponents, context)


def _default(rope: Settings, periods: Tensor, context: int) -> Rope:
    return Rope(_floats(1 / periods))


def _linear(rope: Settings, periods: Tensor, context: int) -> Rope:
    return Rope(_floats(1 / periods / rope.number("factor")), stretch=rope.number("factor"))


def _dynamic(rope: Settings, periods: Tensor, context: int) -> Rope:
    factor = rope.number("factor")
    return Rope(_floats(1 / periods), stretch=factor, long_after=context, growth=factor)


def _proportional(rope: Settings, periods: Tensor, context: int) -> Rope:
    frequencies = 1 / periods / rope.number("factor", 1.0)
    frequencies[int(rope.number("partial_rotary_factor", 1.0) * len(periods)) :] = 0
    return Rope(_floats(frequencies))


def _llama3(rope: Settings, periods: Tensor, context: int) -> Rope:
    """Llama 3 scaling: divide low frequencies by the factor, keep high ones, and blend those between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    frequencies = 1 / periods
    turns = rope.count(_ORIGINAL_CONTEXT) * frequencies / (2 * math.pi)
    kept_share = ((turns - low) / (high - low)).clamp(0, 1)
    return Rope(_floats(torch.lerp(frequencies / rope.number("factor"), frequencies, kept_share)))


def _yarn(rope: Settings, periods: Tensor, context: int) -> Rope:
    """YaRN: like Llama 3 scaling, but the blend is linear in the frequency's index, and attention is scaled up."""
    original_context = rope.count(_ORIGINAL_CONTEXT)
    factor = rope.number("factor", context / original_context)

    def index_of_wave(key: str, turns: float) -> float:
        turns = rope.number(key) if rope.get(key) else turns
        return len(periods) * math.log(original_context / (2 * math.pi * turns), _base(rope))

    first, last = index_of_wave("beta_fast", 32), index_of_wave("beta_slow", 1)
    if rope.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(periods) - 1)
    slowed_share = ((periods.new_tensor(range(len(periods))) - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies = torch.lerp(1 / periods, 1 / (factor * periods), slowed_share)

    amplitude = sharpening(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = sharpening(factor, rope.number("mscale")) / sharpening(factor, rope.number("mscale_all_dim"))
    return Rope(_floats(frequencies), rope.number("attention_factor", amplitude), factor * original_context / context)


def sharpening(factor: float, weight: float) -> float:
    """Return YaRN's factor for queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _longrope(rope: Settings, periods: Tensor, context: int) -> Rope:
    original_context = rope.count(_ORIGINAL_CONTEXT)
    factor = rope.number("factor", context / original_context)
    amplitude = math.sqrt(1 + math.log(factor, max(original_context, 2))) if factor > 1 else 1.0
    short, long = (
        _floats(1 / (periods.new_tensor(rope.numbers(key, len(periods))) * periods))
        for key in ("short_factor", "long_factor")
    )
    if short == long:  # as for a GGUF file's divisors
        return Rope(short, rope.number("attention_factor", amplitude))
    return Rope(short, rope.number("attention_factor", amplitude), long_after=original_context, long_frequencies=long)


def _base(rope: Settings) -> float:
    if (base := rope.number("rope_theta", 10_000.0)) <= 1:
        rope.refuse("rope_theta", "a number above 1")
    return base


def _floats(values: Tensor) -> tuple[float, ...]:
    return tuple(values.tolist())


_SCALINGS: dict[str, Callable[[Settings, Tensor, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "su": _longrope,
    "proportional": _proportional,
}
