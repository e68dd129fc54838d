from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LayerShard:
    query_heads: range
    kv_heads: range
    mlp: range  # of each expert too


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's share of a model. Any range may be empty."""

    vocabulary: range
    layers: tuple[LayerShard, ...]
