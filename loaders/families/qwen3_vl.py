"""The text parts of Qwen3-VL. For text, their three-dimensional RoPE is the usual one."""

from dataclasses import replace

from .family import ATTENTION, Family
from .qwen3 import QWEN3
from .qwen3_moe import QWEN3_MOE

_DEFAULTS = {"max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 500_000.0}

QWEN3_VL = Family(
    defaults={**_DEFAULTS, "head_dim": 128, "num_key_value_heads": 32},
    bias_keys={"attention_bias": ATTENTION},
    norms=QWEN3.norms,
    why_no_export="other tools do not open its text part alone",
)

QWEN3_VL_MOE = replace(
    QWEN3_VL,
    defaults={**_DEFAULTS, "num_experts": 60, "num_experts_per_tok": 4, "num_key_value_heads": 16},
    experts=lambda config, layer: QWEN3_MOE.experts(config.overlaid({"norm_topk_prob": True}), layer),
)
