"""The blocks of a decoder layer. Each declares its parameters, the axes that it is sharded on, and its cache.

Sharding, the plan, the loader and the writers walk these declarations, and know no block by name.
"""

from .attention import AttentionSpec
from .block import STATE, Axis, BlockSpec, Dimension, Experts, LinearSpec, MixerSpec, Pool, VectorSpec
from .delta import DeltaSpec
from .latent import LatentAttentionSpec
from .layer import LayerSpec
from .layer_input import LayerInputSpec
from .mlp import MLP, SHARED_MLP, MlpSpec
from .moe import MoeSpec
from .names import NormName, Part, VectorName

__all__ = [
    "MLP",
    "SHARED_MLP",
    "STATE",
    "AttentionSpec",
    "Axis",
    "BlockSpec",
    "DeltaSpec",
    "Dimension",
    "Experts",
    "LatentAttentionSpec",
    "LayerInputSpec",
    "LayerSpec",
    "LinearSpec",
    "MixerSpec",
    "MlpSpec",
    "MoeSpec",
    "NormName",
    "Part",
    "Pool",
    "VectorName",
    "VectorSpec",
]
