"""Granite 3, and those models of Granite 4 that have neither Mamba layers nor experts."""

from dataclasses import replace

from ..blocks import AttentionSpec
from ..rope import NO_ROPE
from ..settings import Settings
from .family import ATTENTION, LINEARS, Family, Scales, listed_for
from .llama import LLAMA


def _scales(config: Settings) -> Scales:
    embedding, residual = (config.number(f"{name}_multiplier", 1.0) for name in ("embedding", "residual"))
    return Scales(embedding, residual, 1 / config.number("logits_scaling", 1.0))


def _mixer(config: Settings, layer: int, usual: AttentionSpec) -> AttentionSpec:
    return replace(usual, scale=config.number("attention_multiplier", 1.0))


def _hybrid_mixer(config: Settings, layer: int, usual: AttentionSpec) -> AttentionSpec:
    key = config.first_of("layer_types", "layers_block_type")
    kinds = ("attention", "full_attention", "mamba", "linear_attention")
    if listed_for(config, key, layer, kinds, "mamba") not in kinds[:2]:
        config.refuse(key, '"attention" for each layer: qinfer does not implement Mamba')
    if config.count("num_local_experts", 8, least=0):
        config.refuse("num_local_experts", "0: qinfer does not implement Granite's experts")
    rotates = config.one_of("position_embedding_type", ("rope", "nope"), "nope") == "rope"
    return _mixer(config, layer, usual if rotates else replace(usual, rope=NO_ROPE))


GRANITE = Family(defaults=LLAMA.defaults, mixer=_mixer, scales=_scales, bias_keys=LLAMA.bias_keys)

GRANITE_HYBRID = replace(
    GRANITE,
    mixer=_hybrid_mixer,
    bias_keys={"attention_bias": ATTENTION},
    mlp_size_key="shared_intermediate_size",
    linears={
        **{name: parts for name, parts in LINEARS.items() if name.startswith("self_attn")},
        "shared_mlp.input_linear": ("gate", "up"),
        "shared_mlp.output_linear": ("down",),
    },
)
