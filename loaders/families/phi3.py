from .family import Family

PHI3 = Family(
    linears={
        "self_attn.qkv_proj": ("query", "key", "value"),
        "self_attn.o_proj": ("out",),
        "mlp.gate_up_proj": ("gate", "up"),
        "mlp.down_proj": ("down",),
    },
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    optional_keys=frozenset({"partial_rotary_factor", "sliding_window"}),
)
