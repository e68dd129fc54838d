"""Gemma 4: dense, with experts, and E2B and E4B, whose last layers read earlier layers' caches."""

from dataclasses import replace

from qkernels import Activation

from ..blocks import AttentionSpec, BlockSpec, Experts, LayerInputSpec
from ..settings import Settings
from .family import ATTENTION, EXPERT_LINEARS, LINEARS, Family, read_experts, shared_expert, slides
from .gemma3 import GEMMA3

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _is_local(config: Settings, layer: int) -> bool:
    return slides(config, layer, otherwise=(layer + 1) % 6 != 0) and layer + 1 < config.count("num_hidden_layers")


def _cache_owner(config: Settings, layer: int) -> int | None:
    owners = config.count("num_hidden_layers") - config.count("num_kv_shared_layers", 0, least=0)
    if layer < owners:
        return None
    if not (alike := [each for each in range(owners) if _is_local(config, each) == _is_local(config, layer)]):
        config.refuse("num_kv_shared_layers", "few enough to leave a layer of each type with a cache of its own")
    return alike[-1]


def _layer_config(config: Settings, layer: int) -> Settings:
    """Released configs describe the global layers. transformers saves each layer's own values."""
    own: dict[str, object] = {}
    if "per_layer_config" in config:
        by_layer = Settings(config.path, config.section("per_layer_config"))
        for key in by_layer.values:
            if not key.isdecimal() or not by_layer.section(key).keys() <= {"head_dim", "num_key_value_heads"}:
                config.refuse("per_layer_config", 'a map from layers to "head_dim" and "num_key_value_heads"')
            own |= by_layer.section(key) if key.lstrip("0") == str(layer).lstrip("0") else {}
    elif not _is_local(config, layer):
        heads = config.get("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
        own = {"head_dim": config.count("global_head_dim", 512), "num_key_value_heads": heads}
    if config.flag("use_double_wide_mlp") and _cache_owner(config, layer) is not None:
        own["intermediate_size"] = 2 * config.count("intermediate_size")
    return config.overlaid(own)


def _rope(config: Settings, layer: int) -> Settings:
    config = config if "rope_parameters" in config else config.overlaid({"rope_parameters": _ROPES})
    by_type = Settings(config.path, config.section("rope_parameters"))
    if not _ROPES.keys() <= by_type.values.keys():
        config.refuse("rope_parameters", 'divided into "full_attention" and "sliding_attention"')
    if _is_local(config, layer):
        own = {"rope_theta": config.get("rope_local_base_freq"), "partial_rotary_factor": 1.0}
        return config.overlaid(own).overlaid(by_type.section("sliding_attention"))
    return config.overlaid(by_type.section("full_attention")).overlaid(config.section("rope_scaling"))


def _mixer(config: Settings, layer: int, usual: AttentionSpec) -> AttentionSpec:
    is_one = config.flag("attention_k_eq_v") and not _is_local(config, layer)
    return replace(usual, scale=1.0, norms_values=True, keys_are_values=is_one, cache_owner=_cache_owner(config, layer))


def _experts(config: Settings, layer: int) -> Experts | None:
    if not config.flag("enable_moe_block"):
        return None
    experts = read_experts(config, "moe_intermediate_size", normalized=True, active_key="top_k_experts")
    return replace(experts, shared_size=config.count("intermediate_size"), has_own_norms=True)


def _layer_input(config: Settings, layer: int, activation: Activation) -> tuple[BlockSpec, ...]:
    if not (width := config.count("hidden_size_per_layer_input", 0, least=0)):
        return ()
    config.one_of("vocab_size_per_layer_input", (config.count("vocab_size"),), 262144)
    return (LayerInputSpec(config.count("hidden_size"), layer, width, activation),)


GEMMA4 = Family(
    defaults={
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size": 262144,
    },
    fixed={"use_bidirectional_attention": ("vision", False)},
    layer_config=_layer_config,
    window=lambda config, layer: config.count("sliding_window") if _is_local(config, layer) else None,
    experts=_experts,
    rope=_rope,
    mixer=_mixer,
    more_blocks=_layer_input,
    scales=GEMMA3.scales,
    bias_keys={"attention_bias": ATTENTION},
    optional_keys=frozenset({"final_logit_softcapping"}),
    activation_key="hidden_activation",
    outgrows_float16=True,
    linears={**LINEARS, "per_layer_input_gate": ("input_gate",), "per_layer_projection": ("input_out",)},
    shared_linears=shared_expert("mlp"),
    expert_linears={
        name.replace("mlp.", prefix): parts for prefix in ("", "moe.") for name, parts in EXPERT_LINEARS.items()
    },
    routers=("router.proj",),
    norms={
        **GEMMA3.norms,
        "before_experts": "pre_feedforward_layernorm_2",
        "after_experts": "post_feedforward_layernorm_2",
        "after_shared": "post_feedforward_layernorm_1",
        "after_input": "post_per_layer_input_norm",
    },
    vectors={"router_scale": "router.scale", "expert_scales": "router.per_expert_scale", "layer_scale": "layer_scalar"},
    idle_modules=("self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"),
    text_class="Gemma4ForCausalLM",
    exports_experts=False,
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    defaults={
        **GEMMA4.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
    fixed={**GEMMA4.fixed, "hidden_size_per_layer_input": (0,), "enable_moe_block": (False,)},
    text_class="Gemma4UnifiedForCausalLM",
)
