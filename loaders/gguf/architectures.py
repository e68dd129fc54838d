"""How each architecture that llama.cpp writes maps to one of qinfer's families."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..errors import QinferError
from .keys import Config, Keys, share

_SIGMOID_ROUTER = 2
# The divisor that keeps a pair of features from turning.
_STILL = 1e29


@dataclass(frozen=True, slots=True)
class Architecture:
    model_type: str
    class_name: str  # in transformers, without "ForCausalLM"
    # From a key of config.json to that of the metadata, besides those that all have. An absent one keeps its default.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Given the config so far, each returns more of it.
    more: tuple[Callable[[Keys, Config], Config], ...] = ()
    # The rows of a query or key head are stored with the two features that RoPE turns together side by side.
    pairs_rows: bool = False
    # Value heads of the delta rule are stored as the first of each key head, then the second of each, and so on.
    deals_value_heads: bool = False


def _windows(usual_period: int, usual_window: int = 0) -> Callable[[Keys, Config], Config]:
    """The pattern is a flag for each layer that has a window, or else every how many layers one has none."""

    def read(keys: Keys, config: Config) -> Config:
        layers, window = config["num_hidden_layers"], _one_window(keys, config, usual_window)
        slides = keys.pattern("attention.sliding_window_pattern", layers, usual_period)
        kinds = ["sliding_attention" if each and window["sliding_window"] else "full_attention" for each in slides]
        return window | {"layer_types": kinds}

    return read


def _one_window(keys: Keys, config: Config, usual: int = 0) -> Config:
    return {"sliding_window": keys.count("attention.sliding_window", usual, least=0) or None}


def _llama(keys: Keys, config: Config) -> Config:
    """The converter writes Mistral and Mixtral as Llama too."""
    window = _one_window(keys, config)
    if count := keys.count("expert_count", 0, least=0):
        experts = {"num_local_experts": count, "num_experts_per_tok": keys.count("expert_used_count")}
        return {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], **experts, **window}
    return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], **window} if any(window.values()) else {}


def _ministral(keys: Keys, config: Config) -> Config:
    rope = {"llama_4_scaling_beta": keys.get("attention.temperature_scale", 0.0)}
    if keys.get("rope.scaling.yarn_log_multiplier"):
        own = keys.number("rope.scaling.mscale", 1.0)
        rope |= {"mscale": own, "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier")}
    return {"rope_parameters": config["rope_parameters"] | rope}


def _phi3(keys: Keys, config: Config) -> Config:
    context = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return {"original_max_position_embeddings": context}


def _gemma_scale(layers_of_27b: int) -> Callable[[Keys, Config], Config]:
    """No key has attention's scale. It is the usual one, except in the largest model."""

    def read(keys: Keys, config: Config) -> Config:
        is_27b = config["num_hidden_layers"] == layers_of_27b
        width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        return {"query_pre_attn_scalar": width}

    return read


def _two_ropes(keys: Keys, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000.0)}
    return {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local}}


def _gemma4(keys: Keys, config: Config) -> Config:
    layers, rope = config["num_hidden_layers"], config["rope_parameters"]
    if "full_attention" in config["layer_types"]:
        if not (divisors := rope.get("short_factor")) or "rope_freqs.weight" not in keys.file.tensors:
            raise QinferError(f"{keys.file.path} lacks rope_freqs.weight, which Gemma 4 needs. Use a newer file.")
        turning = divisors.count(1.0)
        is_whole = 2 * len(divisors) == config["head_dim"]
        if not (is_whole and turning) or min(divisors[turning:], default=_STILL) < _STILL:
            raise keys.file.tensors["rope_freqs.weight"].error("does not describe Gemma 4's RoPE")
        turned = share(turning, len(divisors))
        rope = {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": turned}
    local_dim, kv_heads = keys.count("attention.key_length_swa"), keys.by_layer("attention.head_count_kv", layers)
    keys.expect("attention.value_length_swa", local_dim)
    keys.expect("rope.dimension_count_swa", local_dim)
    is_global = [kind == "full_attention" for kind in config["layer_types"]]
    usual_heads = kv_heads[is_global.index(False) if False in is_global else 0]
    by_layer = {
        str(layer): {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[layer]}
        for layer in range(layers)
        if is_global[layer]
    }
    widths, shared = keys.by_layer("feed_forward_length", layers), keys.count("attention.shared_kv_layers", 0, least=0)
    owners = range(layers - shared)
    return {
        "rope_parameters": rope,
        "head_dim": local_dim,
        "num_key_value_heads": usual_heads,
        "per_layer_config": by_layer,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": any(keys.has(at, "attn_k.weight") and not keys.has(at, "attn_v.weight") for at in owners),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(config.get("num_experts")),
    }


def _delta_rule(keys: Keys, config: Config) -> Config:
    keys.expect("norm_top_k_prob", True)
    period = keys.count("full_attention_interval", 4)
    recurs = keys.pattern("attention.recurrent_layers", config["num_hidden_layers"], period)
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "linear_value_head_dim": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
    }


def _dense_layers(keys: Keys, config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    return {"mlp_only_layers": [layer for layer in layers if not keys.has(layer, "ffn_gate_inp.weight")]}


def _normed_router(keys: Keys, config: Config) -> Config:
    keys.expect("norm_top_k_prob", True)
    return {"norm_topk_prob": True}


def _sigmoid_router(keys: Keys, config: Config) -> Config:
    # Early files of GLM-4.7-Flash do not name their router. Only a sigmoid one has a bias for choosing.
    is_biased = keys.has(config["num_hidden_layers"] - 1, "exp_probs_b.bias")
    if keys.get("expert_gating_func", _SIGMOID_ROUTER if is_biased else None) != _SIGMOID_ROUTER:
        keys.refuse("expert_gating_func", f"{_SIGMOID_ROUTER}, a sigmoid: qinfer does not implement DeepSeek-V2")
    return {
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": keys.count("expert_shared_count", 0, least=0),
        "n_group": keys.count("expert_group_count", 0, least=0) or 1,
        "topk_group": keys.count("expert_group_used_count", 0, least=0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
        "norm_topk_prob": bool(keys.get("expert_weights_norm")),
    }


def _latent_attention(keys: Keys, config: Config) -> Config:
    # Files that keep kv_b_proj whole have a head's widths under the usual keys, and the others the cache's.
    key_dim = keys.count("attention.key_length_mla", config["head_dim"])
    value_dim = keys.count("attention.value_length_mla", keys.count("attention.value_length"))
    rope_dim = keys.count("rope.dimension_count")
    rope = {key: value for key, value in config["rope_parameters"].items() if key != "partial_rotary_factor"}
    if keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(
            ("mscale", "mscale_all_dim"), round(10 * keys.number("rope.scaling.yarn_log_multiplier"), 6)
        )
    return {
        "rope_parameters": rope,
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rope_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "q_lora_rank": keys.count("attention.q_lora_rank", 0, least=0) or None,
    }


def _gpt_oss(keys: Keys, config: Config) -> Config:
    """Early files do not say that YaRN's ramp is left unrounded."""
    return {"rope_parameters": {"truncate": False} | config["rope_parameters"]}


def _granite(keys: Keys, config: Config) -> Config:
    keys.expect("rope.scaling.finetuned", True)  # Granite's switch for RoPE
    # Granite 4 has these even without Mamba layers.
    keys.skip("ssm.", "expert_shared_feed_forward_length")
    return {"attention_multiplier": keys.number("attention.scale", 1 / math.sqrt(config["head_dim"]))}


def _muse_glimmer(keys: Keys, config: Config) -> Config:
    """The converter writes the queries' factor as the weights of a norm. Only layers with a window have RoPE."""
    base = config["rope_parameters"]["rope_theta"]
    return {
        "qk_scale_factor": (keys.file.numbers("blk.0.attn_q_norm.weight") or [1.0])[0],
        "layer_rope_theta": [base if kind == "sliding_attention" else 0 for kind in config["layer_types"]],
    }


def _smollm3(keys: Keys, config: Config) -> Config:
    return {"no_rope_layers": keys.pattern("attention.rope_pattern", config["num_hidden_layers"], 4)}


def _head_norms(keys: Keys, config: Config) -> Config:
    return {"use_qk_norm": keys.has(0, "attn_q_norm.weight")}


def _logit_cap(keys: Keys, config: Config) -> Config:
    return {"final_logit_softcapping": keys.get("final_logit_softcapping") or None}


_EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_ROUTED = {"n_routed_experts" if key == "num_experts" else key: own for key, own in _EXPERTS.items()}
_DELTA = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_GEMMA4 = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_GPT_OSS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "intermediate_size": "expert_feed_forward_length",
}
_GRANITE = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MUSE = {"output_multiplier": "logit_scale", "post_norm_eps": "post_norm_epsilon"}

# By "general.architecture".
ARCHITECTURES = {
    "deepseek2": Architecture(
        "deepseek_v3",
        "DeepseekV3",
        _ROUTED | {"kv_lora_rank": "attention.kv_lora_rank"},
        (_sigmoid_router, _latent_attention),
    ),
    "gemma2": Architecture(
        "gemma2",
        "Gemma2",
        {"attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "final_logit_softcapping"},
        (_windows(2, 4096), _gemma_scale(46)),  # early files do not give the window
    ),
    "gemma3": Architecture("gemma3_text", "Gemma3", more=(_windows(6), _gemma_scale(62), _two_ropes, _logit_cap)),
    "gemma4": Architecture("gemma4_text", "Gemma4", _GEMMA4, (_windows(6), _gemma4, _two_ropes, _logit_cap)),
    "glm4moe": Architecture("glm4_moe", "Glm4Moe", _ROUTED, (_sigmoid_router, _head_norms)),
    "gpt-oss": Architecture("gpt_oss", "GptOss", _GPT_OSS, (_windows(2), _gpt_oss)),
    "granite": Architecture("granite", "Granite", _GRANITE, (_granite,), pairs_rows=True),
    "llama": Architecture("llama", "Llama", more=(_llama,), pairs_rows=True),
    "mistral3": Architecture("ministral3", "Ministral3", more=(_one_window, _ministral), pairs_rows=True),
    "muse-glimmer": Architecture(
        "muse_glimmer_text", "MuseGlimmer", _MUSE, (_windows(4), _muse_glimmer, _logit_cap), pairs_rows=True
    ),
    "phi3": Architecture("phi3", "Phi3", more=(_one_window, _phi3)),
    "qwen2": Architecture("qwen2", "Qwen2"),
    "qwen3": Architecture("qwen3", "Qwen3"),
    "qwen35": Architecture("qwen3_5_text", "Qwen3_5", _DELTA, (_delta_rule,), deals_value_heads=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", "Qwen3_5Moe", _DELTA_EXPERTS, (_delta_rule,), deals_value_heads=True),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3Moe", _EXPERTS, (_dense_layers, _normed_router)),
    # The converter takes its projections apart, into types of their own. What is left is Qwen3.5.
    "qwen3next": Architecture("qwen3_5_moe_text", "Qwen3_5Moe", _DELTA_EXPERTS, (_delta_rule,)),
    # Their text parts are Qwen3's.
    "qwen3vl": Architecture("qwen3", "Qwen3"),
    "qwen3vlmoe": Architecture("qwen3_moe", "Qwen3Moe", _EXPERTS, (_dense_layers, _normed_router)),
    "smollm3": Architecture("smollm3", "SmolLM3", more=(_smollm3,), pairs_rows=True),
}
