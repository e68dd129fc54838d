from dataclasses import replace

from ..blocks import Experts
from ..settings import Settings
from .family import read_experts, window_everywhere
from .qwen2 import QWEN2
from .qwen3 import QWEN3


def _window(config: Settings, layer: int) -> int | None:
    return window_everywhere(config, layer) if config.flag("use_sliding_window") else None


def _experts(config: Settings, layer: int) -> Experts | None:
    has_none = config.get("num_local_experts", config.get("num_experts")) == 0
    if has_none or layer in config.integers("mlp_only_layers") or (layer + 1) % config.count("decoder_sparse_step", 1):
        return None
    return read_experts(config, "moe_intermediate_size", config.flag("norm_topk_prob"))


QWEN3_MOE = replace(
    QWEN3,
    defaults={
        **QWEN2.defaults,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    },
    window=_window,
    experts=_experts,
)
