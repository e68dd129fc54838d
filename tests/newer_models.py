"""Tiny shapes of the families from Qwen3.5 on, as entries like those of tests/models.py.

Their head counts divide by neither 3 nor 5 alike, and 24 tokens pass every window and original context.
"""

import torch

BASE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "vocab_size": 131}
GROUPED = BASE | {"num_key_value_heads": 2, "head_dim": 32}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 16.0, "original_max_position_embeddings": 16}
SHARPENED_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DELTA = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
DELTA_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA4 = GROUPED | WINDOWS | {"global_head_dim": 64, "final_logit_softcapping": 4.0}
ONE_GLOBAL_HEAD = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SIGMOID = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
LATENT = BASE | SIGMOID | {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16}
GRANITE = BASE | {
    "num_key_value_heads": 2,
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 3.0,
}
EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_EYE = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "num_position_embeddings": 4}
QWEN_VL = GROUPED | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [6, 5, 5]}}
QWEN_VL_EYE = QWEN_EYE | {"out_hidden_size": 128, "deepstack_visual_indexes": [], "patch_size": 2}

# Those with a "text_config" also read images, like their released checkpoints.
_SHAPES = {
    "qwen3_5": ("qwen3_5", {"text_config": DELTA, "vision_config": QWEN_VL_EYE}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_MOE),
    "qwen3_next": ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gemma4": ("gemma4_unified_text", GEMMA4 | ONE_GLOBAL_HEAD),
    "gemma4_moe": (
        "gemma4",
        {
            "text_config": GEMMA4
            | ONE_GLOBAL_HEAD
            | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 128},
            "vision_config": None,
            "audio_config": None,
        },
    ),
    "gemma4_e2b": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 131},
    ),
    "gpt_oss": (
        "gpt_oss",
        GROUPED
        | WINDOWS
        | {"intermediate_size": 160, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "mistral3": (
        "mistral3",
        {
            "text_config": GROUPED
            | {"model_type": "ministral3", "rope_parameters": SHARPENED_YARN | {"llama_4_scaling_beta": 0.4}},
            "vision_config": EYE | {"model_type": "pixtral", "head_dim": 16},
            "tie_word_embeddings": False,
        },
    ),
    "muse_glimmer": (
        "muse_glimmer",
        {
            "text_config": GROUPED | {"sliding_window": 12, "final_logit_softcapping": 1.0, "post_norm_eps": 0.1},
            "vision_config": EYE,
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
        },
    ),
    "qwen3_vl": ("qwen3_vl", {"text_config": QWEN_VL, "vision_config": QWEN_VL_EYE}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {"text_config": QWEN_VL | EXPERTS, "vision_config": QWEN_VL_EYE}),
    "smollm3": ("smollm3", BASE | {"num_key_value_heads": 2, "no_rope_layers": [0, 1]}),
    "granite": ("granite", GRANITE),
    "granite4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 256}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4},
    ),
    "glm4_moe": ("glm4_moe", GROUPED | SIGMOID | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": 64, "v_head_dim": 48}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "v_head_dim": 32, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"rope_parameters": SHARPENED_YARN},
    ),
}
NEWER_MODELS = {name: (model_type, torch.bfloat16, settings) for name, (model_type, settings) in _SHAPES.items()}
