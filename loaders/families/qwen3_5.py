"""Qwen3.5 and later, dense and with experts, and Qwen3-Next."""

from dataclasses import replace
from functools import partial

from qkernels import DeltaShape

from ..blocks import AttentionSpec, DeltaSpec, Experts, MixerSpec
from ..settings import Settings
from .family import (
    ATTENTION,
    HEAD_NORMS,
    LINEARS,
    NORMS,
    Family,
    PredictionNames,
    listed_for,
    read_experts,
    shared_expert,
)
from .qwen3_moe import QWEN3_MOE


def _mixer(config: Settings, layer: int, usual: AttentionSpec, by_key_head: bool = False) -> MixerSpec:
    kinds, attends = ("linear_attention", "full_attention"), (layer + 1) % config.count("full_attention_interval") == 0
    if listed_for(config, "layer_types", layer, kinds, kinds[attends]) == "full_attention":
        return replace(usual, output_gate="in_query")
    key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if value_heads % key_heads:
        config.refuse("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    key_dim, value_dim = (config.count(f"linear_{side}_head_dim", most=256) for side in ("key", "value"))
    taps = config.count("linear_conv_kernel_dim", least=2, most=8)
    shape = DeltaShape(key_heads, value_heads // key_heads, key_dim, value_dim, taps)
    return DeltaSpec(usual.hidden_size, shape, by_key_head)


def _with_shared(config: Settings, experts: Experts | None) -> Experts | None:
    return experts and replace(experts, shared_size=config.count("shared_expert_intermediate_size"), has_switch=True)


QWEN3_5 = Family(
    defaults={
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
    },
    fixed={"hidden_act": ("silu", "swish"), "attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},
    mixer=_mixer,
    bias_keys={"attention_bias": ATTENTION},
    optional_keys=frozenset({"partial_rotary_factor"}),
    norm_offset=1.0,
    plain_norms=frozenset({"delta"}),
    linears={
        **LINEARS,
        "linear_attn.in_proj_qkv": ("delta_query", "delta_key", "delta_value"),
        "linear_attn.in_proj_z": ("delta_gate",),
        "linear_attn.in_proj_b": ("delta_strength",),
        "linear_attn.in_proj_a": ("delta_decay",),
        "linear_attn.in_proj_qkvz": ("delta_heads",),
        "linear_attn.in_proj_ba": ("delta_rates",),
        "linear_attn.out_proj": ("delta_out",),
    },
    shared_linears={**shared_expert("mlp.shared_expert"), "mlp.shared_expert_gate": ("shared_switch",)},
    norms={**NORMS, **HEAD_NORMS, "delta": "linear_attn.norm"},
    vectors={
        "convolution": "linear_attn.conv1d.weight",
        "log_decays": "linear_attn.A_log",
        "decay_biases": "linear_attn.dt_bias",
    },
    prediction_head=PredictionNames(
        "mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    ),
    text_class="Qwen3_5ForCausalLM",
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    defaults={
        **QWEN3_5.defaults,
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    },
    experts=lambda config, layer: _with_shared(config, read_experts(config, "moe_intermediate_size", normalized=True)),
    text_class="Qwen3_5MoeForCausalLM",
)

QWEN3_NEXT = replace(
    QWEN3_5,
    defaults={**QWEN3_5_MOE.defaults, "norm_topk_prob": True, "num_experts": 512, "num_experts_per_tok": 10},
    mixer=partial(_mixer, by_key_head=True),
    experts=lambda config, layer: _with_shared(config, QWEN3_MOE.experts(config, layer)),
    text_class=None,
)
