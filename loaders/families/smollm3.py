from dataclasses import replace

from ..rope import NO_ROPE
from ..settings import Settings
from .family import Family, listed_for, slides, window_everywhere
from .llama import LLAMA


def _rotates(config: Settings, layer: int) -> bool:
    # Despite the key's name, 1 is a layer that has RoPE.
    otherwise = (layer + 1) % config.count("no_rope_layer_interval", 4) != 0
    return bool(listed_for(config, "no_rope_layers", layer, (0, 1), otherwise))


def _window(config: Settings, layer: int) -> int | None:
    is_local = slides(config, layer, otherwise=config.flag("use_sliding_window") and not _rotates(config, layer))
    return window_everywhere(config, layer) if is_local else None


SMOLLM3 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    window=_window,
    mixer=lambda config, layer, usual: usual if _rotates(config, layer) else replace(usual, rope=NO_ROPE),
    bias_keys=LLAMA.bias_keys,
)
