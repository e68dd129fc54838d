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
    layers: tuple[LayerShard | None, ...]  # None for those of other pipeline stages

    @property
    def own_layers(self) -> dict[int, LayerShard]:
        return {index: layer for index, layer in enumerate(self.layers) if layer is not None}

    @property
    def has_tables(self) -> bool:
        """The first stage holds the embedding and the head, which may be one table."""
        return self.layers[0] is not None
