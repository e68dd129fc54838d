from ..settings import Settings
from .family import Family, slides, window_everywhere


def _window(config: Settings, layer: int) -> int | None:
    if config.flag("use_sliding_window") and slides(config, layer, layer >= config.count("max_window_layers", least=0)):
        return window_everywhere(config, layer)
    return None


QWEN2 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "max_window_layers": 28,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    },
    window=_window,
    biased=("query", "key", "value"),
    allows_unused_tensors=True,
)
