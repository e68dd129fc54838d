"""Latent attention, as in DeepSeek-V3. All heads share one cached latent and one rotated key for each token."""

from dataclasses import dataclass

from torch import Tensor

from .norm import Norm


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """One layer's parameters, for one rank's heads.

    A head's key is `expansion[head, :plain_dim] @ latent` followed by the shared rotated key, and its value is
    `expansion[head, plain_dim:] @ latent`. Neither need be made: the query can be multiplied by the first matrix, and
    the weighted sum of the latents by the second.

    The cache has one KV head. Its keys are the rotated keys, and its values are the normalized latents.

    expansion: [heads, plain_dim + value_dim, latent_dim], contiguous, in the compute type
    """

    expansion: Tensor
    plain_dim: int  # the features of a query that RoPE leaves alone. They come first
    norm: Norm  # of the latent
    scale: float
    # RoPE turns feature 2i with 2i + 1, and not i with i + n. Either way, pair i is cached at i and i + n.
    interleaved: bool
