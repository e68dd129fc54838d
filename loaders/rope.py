"""A config's rotary-embedding settings, reduced to the frequencies that they give."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .settings import Settings

_ROPE_TYPES = ("default", "linear", "llama3", "longrope")


@dataclass(frozen=True, slots=True)
class Rope:
    """LongRoPE has two regimes: a sequence of more than `long_after` tokens uses the second at every position."""

    frequencies: tuple[tuple[float, ...], ...]  # [regimes, rotated features / 2], in radians a position
    amplitude: float = 1.0
    long_after: int | None = None

    def regime(self, sequence_length: int) -> int:
        return int(self.long_after is not None and sequence_length > self.long_after)


def read_rope(config: Settings, head_dim: int, partial: bool) -> Rope:
    """`partial` says whether the family can leave some of a head's features unrotated."""
    # transformers 4 keeps some of these settings at the top level, and 5 all of them in the section.
    rope = config.overlaid(config.section("rope_scaling") or config.section("rope_parameters"))
    type_key = "rope_type" if "rope_type" in rope else "type"
    rope_type = rope.text(type_key, "default")
    rope_type = {"su": "longrope"}.get(rope_type, rope_type)
    if rope_type not in _ROPE_TYPES:
        rope.refuse(type_key, f"a rope type that qinfer implements: {', '.join(_ROPE_TYPES)}")

    features = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if features % 2 or not 0 < features <= head_dim or (features < head_dim and not partial):
        key = "partial_rotary_factor" if features != head_dim else "head_dim"
        rope.refuse(
            key, "a value that rotates an even number of each head's features" + ", all of them" * (not partial)
        )
    # In float32, as in training: at far positions the rounding shows.
    periods = rope.number("rope_theta", 10_000.0) ** (torch.arange(0, features, 2, dtype=torch.float32) / features)

    if rope_type == "longrope":
        return _longrope(rope, config, periods)
    frequencies = 1 / periods
    if rope_type == "linear":
        frequencies /= rope.number("factor")
    elif rope_type == "llama3":
        frequencies = _llama3(rope, frequencies)
    return Rope((tuple(frequencies.tolist()),))


def _llama3(rope: Settings, frequencies: Tensor) -> Tensor:
    """Slow the waves that are long beside the original context, keep the short ones, and blend those between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    original_context = rope.count("original_max_position_embeddings", rope.count("max_position_embeddings"))
    turns = original_context * frequencies / (2 * math.pi)
    kept_share = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope.number("factor"), frequencies, kept_share)


def _longrope(rope: Settings, config: Settings, periods: Tensor) -> Rope:
    key, context = "original_max_position_embeddings", config.count("max_position_embeddings")
    original_context = config.count(key, rope.count(key, context))
    stretch = rope.number("factor", context / original_context)
    amplitude = math.sqrt(1 + math.log(stretch, max(original_context, 2))) if stretch > 1 else 1.0
    factors = torch.tensor([rope.numbers(name, len(periods)) for name in ("short_factor", "long_factor")])
    frequencies = tuple(map(tuple, (1 / (factors * periods)).tolist()))
    return Rope(frequencies, rope.number("attention_factor", amplitude), original_context)
