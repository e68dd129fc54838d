from ..blocks import Experts
from ..settings import Settings
from .family import EXPERT_LINEARS, Family, read_experts, window_everywhere


def _experts(config: Settings, layer: int) -> Experts:
    return read_experts(config, "intermediate_size", normalized=True)


MIXTRAL = Family(
    defaults={
        "max_position_embeddings": 131072,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    window=window_everywhere,
    experts=_experts,
    expert_linears={
        "block_sparse_moe.experts.{}.w1": ("gate",),
        "block_sparse_moe.experts.{}.w3": ("up",),
        "block_sparse_moe.experts.{}.w2": ("down",),
        **EXPERT_LINEARS,
    },
    routers=("block_sparse_moe.gate", "mlp.gate"),
    allows_unused_tensors=True,
)
