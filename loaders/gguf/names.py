"""The names of tensors in a GGUF file. Those of a layer follow "blk.N."."""

from collections.abc import Mapping

from ..blocks import NormName, Part, VectorName

EMBEDDING, HEAD, FINAL_NORM = "token_embd.weight", "output.weight", "output_norm.weight"
# Gemma 4's embeddings for each layer, with their usual names.
LAYER_TABLE = "per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight"
LAYER_PROJECTION = "per_layer_model_proj.weight", "model.per_layer_model_projection.weight"
LAYER_NORM = "per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"
# They are read into the config.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_DELTA: tuple[Part, ...] = ("delta_query", "delta_key", "delta_value")
# Each matrix with the parts in its rows. The first that holds a part, and that the file has, is used.
MATRICES: tuple[tuple[str, tuple[Part, ...]], ...] = (
    ("attn_q", ("query",)),
    ("attn_k", ("key",)),
    ("attn_v", ("value",)),
    ("attn_qkv", ("query", "key", "value")),
    ("attn_gate", ("out_gate",)),
    ("attn_output", ("out",)),
    ("ffn_gate", ("gate",)),
    ("ffn_up", ("up",)),
    ("ffn_up", ("gate", "up")),
    ("ffn_down", ("down",)),
    ("ffn_gate_inp", ("router",)),
    ("ffn_gate_shexp", ("shared_gate",)),
    ("ffn_up_shexp", ("shared_up",)),
    ("ffn_down_shexp", ("shared_down",)),
    ("ffn_gate", ("shared_gate",)),
    ("ffn_up", ("shared_up",)),
    ("ffn_down", ("shared_down",)),
    ("ffn_gate_inp_shexp", ("shared_switch",)),
    ("attn_qkv", _DELTA),
    ("attn_gate", ("delta_gate",)),
    ("attn_qkv_gate", (*_DELTA, "delta_gate")),
    ("ssm_in", (*_DELTA, "delta_gate")),
    ("ssm_beta", ("delta_strength",)),
    ("ssm_alpha", ("delta_decay",)),
    ("ssm_beta_alpha", ("delta_strength", "delta_decay")),
    ("ssm_ba", ("delta_strength", "delta_decay")),
    ("ssm_out", ("delta_out",)),
    ("attn_q_a", ("query_down",)),
    ("attn_q_b", ("query_up",)),
    ("attn_kv_a_mqa", ("latent",)),
    ("attn_kv_b", ("expansion",)),
    ("inp_gate", ("input_gate",)),
    ("proj", ("input_out",)),
)
# These hold the rows of all their parts for one key head, and then for the next.
BY_KEY_HEAD = ("ssm_in", "ssm_ba")
# A layer's experts are stacked in one tensor. In early files of Mixtral, each has its own.
EXPERT_MATRICES: tuple[tuple[str, tuple[Part, ...]], ...] = (
    ("ffn_gate_exps", ("gate",)),
    ("ffn_up_exps", ("up",)),
    ("ffn_down_exps", ("down",)),
    ("ffn_gate_up_exps", ("gate", "up")),
    ("ffn_gate.{}", ("gate",)),
    ("ffn_up.{}", ("up",)),
    ("ffn_down.{}", ("down",)),
)
# Where to look for a part's bias.
BIASED: Mapping[Part, list[str]] = {
    part: [name for name, own in MATRICES if part in own] for _, parts in MATRICES for part in parts
}

# The first that the file has, and that no earlier norm has taken, is used.
NORMS: Mapping[NormName, tuple[str, ...]] = {
    "before_attention": ("attn_norm",),
    "after_attention": ("post_attention_norm",),
    "before_mlp": ("ffn_norm", "post_attention_norm"),
    "after_mlp": ("post_ffw_norm",),
    "query": ("attn_q_norm",),
    "key": ("attn_k_norm",),
    "delta": ("ssm_norm",),
    "query_latent": ("attn_q_a_norm",),
    "latent": ("attn_kv_a_norm",),
    "before_experts": ("pre_ffw_norm_2",),
    "after_experts": ("post_ffw_norm_2",),
    "after_shared": ("post_ffw_norm_1",),
    "after_input": ("post_norm",),
}
VECTORS: Mapping[VectorName, str] = {
    "sinks": "attn_sinks.weight",
    "convolution": "ssm_conv1d.weight",
    "log_decays": "ssm_a",
    "decay_biases": "ssm_dt.bias",
    "choice_bias": "exp_probs_b.bias",
    "router_scale": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "layer_scale": "layer_output_scale.weight",
}
