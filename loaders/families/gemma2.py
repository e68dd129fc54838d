from ..settings import Settings
from .family import ATTENTION, Family, Scales, slides, window_everywhere


def _window(config: Settings, layer: int) -> int | None:
    return window_everywhere(config, layer) if slides(config, layer, otherwise=layer % 2 == 0) else None


GEMMA2 = Family(
    defaults={
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    window=_window,
    bias_keys={"attention_bias": ATTENTION},
    optional_keys=frozenset({"attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"}),
    activation_key="hidden_activation",
    norm_offset=1.0,
    scales=lambda config: Scales(embedding=config.count("hidden_size") ** 0.5),
    outgrows_float16=True,
    norms={
        "before_attention": "input_layernorm",
        "after_attention": "post_attention_layernorm",
        "before_mlp": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    },
    allows_unused_tensors=True,
)
