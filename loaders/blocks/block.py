"""BlockSpec, and the types with which a block declares its parameters, sharding and cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, Literal

import torch

from qkernels import CacheKind, CacheLayout, DeltaShape

from ..rope import Rope
from ..shard import LayerShard
from .names import NormName, Part, VectorName

STATE: Final = "state"
# Layers with the same pool share their page tables. A pool is known by its layers' sliding window, which is None for
# full attention, or it is the pool of recurrent states, whose pages each hold one sequence's state.
Pool = int | None | Literal["state"]


@dataclass(frozen=True, slots=True)
class Axis:
    """An axis that tensor parallelism shards, such as heads or neurons. A LayerShard maps its name to a range."""

    name: str
    length: int
    in_tiles: bool = False  # shard boundaries must be multiples of the kernels' column tile
    # If given, this axis is sharded by way of that one, as KV heads follow query heads: each item serves consecutive
    # items of the other axis, and a rank holds the items that it needs.
    follows: "Axis | None" = None
    as_in_layer: int | None = None  # if given, each rank has the range that it has in this earlier layer


@dataclass(frozen=True, slots=True)
class Dimension:
    """The rows or the columns of a matrix: `width` of them for each item of an axis, or `width` in all."""

    width: int
    axis: Axis | None = None

    @property
    def size(self) -> int:
        return self.width * (self.axis.length if self.axis else 1)

    def held_by(self, shard: LayerShard) -> range:
        items = shard[self.axis.name] if self.axis else range(1)
        return range(items.start * self.width, items.stop * self.width)


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """One fused linear layer. Its parts are concatenated by rows, however the checkpoint stores them."""

    name: str
    parts: tuple[tuple[Part, Dimension], ...]  # each with its rows
    columns: Dimension
    per_expert: bool = False
    quantizable: bool = True
    # The only part that reads this layer's output. If its columns are sorted for act-order, these rows are sorted
    # likewise, which saves gathering its input for every token.
    sorted_like: Part | None = None
    wide: bool = False  # its result is float32
    row_major: bool = False  # the block needs it as a plain tensor, and not in the backend's own order

    @property
    def part_names(self) -> tuple[Part, ...]:
        return tuple(part for part, _ in self.parts)

    @property
    def is_row_parallel(self) -> bool:
        """True if each rank has some of the columns, so that the ranks' results must be summed."""
        return self.columns.axis is not None

    @property
    def has_input_per_expert(self) -> bool:
        """True if each expert reads its own neurons, and not the input that all of them share."""
        return self.per_expert and self.is_row_parallel

    def factor_run(self, expert: int | None) -> int:
        """Return which run of the layer's input factors belongs to this expert's matrix."""
        return expert if expert and self.has_input_per_expert else 0


@dataclass(frozen=True, slots=True)
class VectorSpec:
    """A small float32 tensor. Its rows come in several runs, and a rank holds its share of each."""

    name: VectorName
    rows: tuple[Dimension, ...]
    row_shape: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(run.size for run in self.rows), *self.row_shape


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    active: int  # for each token
    size: int
    normalized: bool  # the weights of the active ones add up to 1, before `factor`
    factor: float = 1.0
    # For a router that takes sigmoids and not a softmax: its groups of experts, and how many of them a token may use.
    sigmoid_groups: tuple[int, int] | None = None
    shared_size: int = 0  # of the expert that every token passes
    has_switch: bool = False  # the shared expert has a gate
    # As in Gemma 4: the router, the experts and the shared expert each have norms of their own.
    has_own_norms: bool = False


@dataclass(frozen=True)
class BlockSpec(ABC):
    """One block of a layer: a norm, the block, an optional second norm, and the residual add."""

    hidden_size: int
    output_scale: float = field(default=1.0, kw_only=True)
    eps_after: float | None = field(default=None, kw_only=True)  # of the second norm, if it is not the model's

    @property
    def norm_before(self) -> NormName | None:
        """With None, the block gets the float32 residual stream as it is."""
        return "before_mlp"

    @property
    def norm_after(self) -> NormName:
        return "after_mlp"

    @property
    def is_partial(self) -> bool:
        """True if the ranks' results are still to be summed."""
        return True

    @property
    def sums(self) -> int:
        """How many all-reduces of the hidden state it takes."""
        return int(self.is_partial)

    @property
    @abstractmethod
    def axes(self) -> tuple[Axis, ...]:
        """The axes that the block is sharded on, each listed after the one that it `follows`."""

    @property
    @abstractmethod
    def linears(self) -> tuple[LinearSpec, ...]:
        """The block's linear layers, in forward order. The last one gives the block's output."""

    @property
    def norms(self) -> Mapping[NormName, int]:
        """The norms that the block can have, with their lengths. The family says which of them exist."""
        return {name: self.hidden_size for name in (self.norm_before, self.norm_after) if name}

    @property
    def vectors(self) -> tuple[VectorSpec, ...]:
        return ()

    @property
    def routing(self) -> Experts | None:
        return None

    @abstractmethod
    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        """Return an upper estimate of the block's activation bytes per token, on a rank with this shard."""


@dataclass(frozen=True)
class MixerSpec(BlockSpec):
    """A block that mixes tokens, and so keeps a cache."""

    # The earlier layer whose cache it reads, if it has none of its own.
    cache_owner: int | None = field(default=None, kw_only=True)

    @property
    def norm_before(self) -> NormName:
        return "before_attention"

    @property
    def norm_after(self) -> NormName:
        return "after_attention"

    @property
    @abstractmethod
    def pool(self) -> Pool: ...

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @abstractmethod
    def cache_layout(self, shard: LayerShard, kind: CacheKind, dtype: torch.dtype) -> CacheLayout | DeltaShape: ...
