"""DeepSeek-V3, with latent attention and a sigmoid router."""

from dataclasses import replace

from ..blocks import AttentionSpec, Experts, LatentAttentionSpec
from ..rope import sharpening
from ..settings import Settings
from .family import LINEARS, NORMS, Family, PredictionNames, read_experts, shared_expert, shared_rope


def sigmoid_experts(config: Settings) -> Experts:
    experts = read_experts(config, "moe_intermediate_size", config.flag("norm_topk_prob"))
    groups = config.count("n_group", 1)
    kept = config.count("topk_group", 1, most=groups)
    if experts.count % groups or (groups > kept and experts.count < 2 * groups):
        config.refuse("n_group", f"a divisor of the {experts.count} experts that leaves two or more in a group")
    if kept * experts.count // groups < experts.active:
        config.refuse("topk_group", f"enough groups to hold {experts.active} experts")
    shared_size = experts.size * config.count("n_shared_experts", 0, least=0)
    factor = config.number("routed_scaling_factor")
    return replace(experts, factor=factor, sigmoid_groups=(groups, kept), shared_size=shared_size)


def _experts(config: Settings, layer: int) -> Experts | None:
    return sigmoid_experts(config) if layer >= config.count("first_k_dense_replace", 0, least=0) else None


def _layer_config(config: Settings, layer: int) -> Settings:
    if config.get("per_layer_config"):
        config.refuse("per_layer_config", "absent: this family's layers all have one shape")
    heads = config.count("num_attention_heads")
    return config.overlaid({"head_dim": config.count("qk_rope_head_dim"), "num_key_value_heads": heads})


def _mixer(config: Settings, layer: int, usual: AttentionSpec) -> LatentAttentionSpec:
    latent_dim, plain_dim, value_dim = (
        config.count(key, most=512) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    if latent_dim % 2:
        config.refuse("kv_lora_rank", "even")
    scale, rope = (plain_dim + usual.head_dim) ** -0.5, shared_rope(config, layer)
    if rope.get(rope.first_of("rope_type", "type"), "default") != "default" and rope.get("mscale_all_dim"):
        scale *= sharpening(rope.number("factor"), rope.number("mscale_all_dim")) ** 2
    return LatentAttentionSpec(
        hidden_size=usual.hidden_size,
        heads=usual.query_heads,
        query_rank=config.count("q_lora_rank") if "q_lora_rank" in config else None,
        latent_dim=latent_dim,
        plain_dim=plain_dim,
        rope_dim=usual.head_dim,
        value_dim=value_dim,
        scale=scale,
        rope=usual.rope,
        interleaved=config.flag("rope_interleave"),
    )


DEEPSEEK_V3 = Family(
    defaults={
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "max_position_embeddings": 4096,
        "n_group": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_interleave": True,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
        "v_head_dim": 128,
    },
    fixed={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
    layer_config=_layer_config,
    experts=_experts,
    mixer=_mixer,
    bias_keys={"attention_bias": ("query_down", "latent", "out")},
    linears={
        **LINEARS,
        "self_attn.q_a_proj": ("query_down",),
        "self_attn.q_b_proj": ("query_up",),
        "self_attn.kv_a_proj_with_mqa": ("latent",),
        "self_attn.kv_b_proj": ("expansion",),
    },
    shared_linears=shared_expert("mlp.shared_experts"),
    norms={**NORMS, "query_latent": "self_attn.q_a_layernorm", "latent": "self_attn.kv_a_layernorm"},
    vectors={"choice_bias": "mlp.gate.e_score_correction_bias"},
    prediction_head=PredictionNames(
        *(f"model.layers.{{}}.{name}" for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm"))
    ),
)
