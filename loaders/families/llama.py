from .family import Family

LLAMA = Family(
    linears={
        "self_attn.q_proj": ("query",),
        "self_attn.k_proj": ("key",),
        "self_attn.v_proj": ("value",),
        "self_attn.o_proj": ("out",),
        "mlp.gate_proj": ("gate",),
        "mlp.up_proj": ("up",),
        "mlp.down_proj": ("down",),
    },
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    optional_keys=frozenset({"attention_bias", "mlp_bias"}),
)
