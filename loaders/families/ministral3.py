from dataclasses import replace

from ..blocks import AttentionSpec
from ..settings import Settings
from .family import Family, shared_rope, window_everywhere

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _mixer(config: Settings, layer: int, usual: AttentionSpec) -> AttentionSpec:
    if not (rope := shared_rope(config, layer)).get("llama_4_scaling_beta"):
        return usual
    scaling = rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
    return replace(usual, rope=replace(usual.rope, query_scaling=scaling))


MINISTRAL3 = Family(
    defaults={
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _ROPE,
    },
    window=window_everywhere,
    mixer=_mixer,
    text_class="Ministral3ForCausalLM",
)
