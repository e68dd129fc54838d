from ..settings import Settings
from .family import Family, slides, window_everywhere


def _window(config: Settings, layer: int) -> int | None:
    return window_everywhere(config, layer) if slides(config, layer, otherwise=True) else None


MISTRAL = Family(
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    },
    window=_window,
    text_class="MistralForCausalLM",
    allows_unused_tensors=True,
)
