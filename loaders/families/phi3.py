from .family import Family, window_everywhere

PHI3 = Family(
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    window=window_everywhere,
    optional_keys=frozenset({"partial_rotary_factor"}),
    linears={
        "self_attn.qkv_proj": ("query", "key", "value"),
        "self_attn.o_proj": ("out",),
        "mlp.gate_up_proj": ("gate", "up"),
        "mlp.down_proj": ("down",),
    },
    allows_unused_tensors=True,
)
