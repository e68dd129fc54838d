"""GLM-4.5 and later, with DeepSeek-V3's experts. GLM-4.7-Flash has its attention too."""

from dataclasses import replace

from ..blocks import Experts
from ..settings import Settings
from .deepseek_v3 import DEEPSEEK_V3, sigmoid_experts
from .family import HEAD_NORMS, NORMS, Family, listed_for

_DEFAULTS = {"n_group": 1, "n_shared_experts": 1, "norm_topk_prob": True, "rms_norm_eps": 1e-5, "topk_group": 1}


def _lite_experts(config: Settings, layer: int) -> Experts | None:
    kind = listed_for(config, "mlp_layer_types", layer, ("dense", "sparse"), "sparse" if layer else "dense")
    return sigmoid_experts(config) if kind == "sparse" else None


GLM4_MOE = Family(
    defaults={
        **_DEFAULTS,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "routed_scaling_factor": 1.0,
    },
    fixed=DEEPSEEK_V3.fixed,
    experts=DEEPSEEK_V3.experts,
    mixer=lambda config, layer, usual: usual if config.flag("use_qk_norm") else replace(usual, head_norms="none"),
    bias_keys={"attention_bias": ("query", "key", "value")},
    optional_keys=frozenset({"partial_rotary_factor"}),
    shared_linears=DEEPSEEK_V3.shared_linears,
    norms={**NORMS, **HEAD_NORMS},
    vectors=DEEPSEEK_V3.vectors,
    prediction_head=DEEPSEEK_V3.prediction_head,
)

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    defaults={
        **DEEPSEEK_V3.defaults,
        **_DEFAULTS,
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "routed_scaling_factor": 1.8,
        "v_head_dim": 256,
    },
    experts=_lite_experts,
)
