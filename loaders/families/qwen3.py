from .family import ATTENTION, HEAD_NORMS, NORMS, Family
from .qwen2 import QWEN2

QWEN3 = Family(
    defaults={**QWEN2.defaults, "head_dim": 128},
    window=QWEN2.window,
    bias_keys={"attention_bias": ATTENTION},
    norms={**NORMS, **HEAD_NORMS},
    allows_unused_tensors=True,
)
