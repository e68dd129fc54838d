from dataclasses import replace

from qkernels import ClampedSwiglu

from ..blocks import MLP
from .family import ATTENTION, Family, read_experts
from .gemma2 import GEMMA2

GPT_OSS = Family(
    defaults={
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "rope_theta": 150_000.0,
        "sliding_window": 128,
    },
    window=GEMMA2.window,
    experts=lambda config, layer: read_experts(config, "intermediate_size", normalized=True),
    mixer=lambda config, layer, usual: replace(usual, has_sinks=True),
    activation=lambda config: ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)),
    bias_keys={"attention_bias": ATTENTION},
    biased=("router", *MLP),
    outgrows_float16=True,
    alternates_gate_and_up=True,
    routers=("mlp.router",),
    vectors={"sinks": "self_attn.sinks"},
    expert_linears={f"mlp.experts.{{}}.{part}_proj": (part,) for part in MLP},
    exports_experts=False,
)
