from ..blocks import MLP
from .family import ATTENTION, Family

LLAMA = Family(
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    bias_keys={"attention_bias": ATTENTION, "mlp_bias": MLP},
    allows_unused_tensors=True,
)
