"""The gated delta rule of Qwen3.5 and Qwen3-Next, which keeps a state of fixed size in the place of keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .arena import Memory, empty_in
from .norm import Norm

# If a sequence has more tokens in a step than this, only its last one may have a target.
MOST_SAVING_TOKENS = 16
# Added under the root where a query or a key is brought to length 1.
LENGTH_EPS = 1e-6


class DeltaShape(NamedTuple):
    """One rank's heads. Each key head serves `group_size` consecutive value heads."""

    key_heads: int
    group_size: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group_size

    @property
    def channels(self) -> int:
        """The convolution's channels: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def page_bytes(self) -> int:
        """The bytes of one slot."""
        return sum(self.tensor_bytes(1))

    def tensor_bytes(self, slots: int) -> list[int]:
        return [slots * shape.numel() * torch.float32.itemsize for shape in self._shapes]

    def empty(self, slots: int, memory: Memory) -> "RecurrentState":
        return RecurrentState(*(empty_in(memory, (slots, *shape), torch.float32) for shape in self._shapes))

    @property
    def _shapes(self) -> tuple[torch.Size, torch.Size]:
        return torch.Size((self.value_heads, self.key_dim, self.value_dim)), torch.Size((self.taps - 1, self.channels))


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One layer's states, in float32. A slot that was never written holds garbage, NaN included.

    matrices:      [slots, value_heads, key_dim, value_dim]
    recent_inputs: [slots, taps - 1, channels], the convolution's last inputs, the oldest first
    """

    matrices: Tensor
    recent_inputs: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self.matrices, self.recent_inputs]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """One layer's parameters. The tensors are contiguous float32.

    A token's `projected` input holds queries, keys, values and output gates, and its `rates` hold the logits of each
    value head's write strength (b) and then those of its decay (a). If `by_key_head`, both are in that order within
    each key head, one key head after another. Otherwise each kind comes for all heads before the next kind.

    convolution: [channels, taps], the current token's tap last
    log_decays:  [value_heads]; a token decays the state by exp(-exp(log_decay) * softplus(a + decay_bias))
    norm:        over each head's output
    """

    shape: DeltaShape
    by_key_head: bool
    convolution: Tensor
    log_decays: Tensor
    decay_biases: Tensor
    norm: Norm


@dataclass(frozen=True, slots=True)
class StateBatch:
    """The slots that one step's sequences read and write. All tensors are contiguous int32.

    query_starts: [sequences + 1] where each sequence's tokens begin
    sources:      [sequences] the slot that a sequence starts from, or NO_SLOT to start from zeros
    targets:      [tokens] the slot that gets the state after a token, or NO_SLOT. Padding has neither slot

    A sequence may write to its own source, and several may read one. None writes to a slot that another uses.
    """

    query_starts: Tensor
    sources: Tensor
    targets: Tensor
    decode_count: int  # the first this many sequences have one token each
    longest_query: int
