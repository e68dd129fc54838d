from dataclasses import replace

from ..settings import Settings
from .family import HEAD_NORMS, slides, window_everywhere
from .gemma2 import GEMMA2


def _is_local(config: Settings, layer: int) -> bool:
    return slides(config, layer, otherwise=(layer + 1) % config.count("sliding_window_pattern", 6) != 0)


def _window(config: Settings, layer: int) -> int | None:
    return window_everywhere(config, layer) if _is_local(config, layer) else None


def _rope(config: Settings, layer: int) -> Settings:
    """Return a layer's RoPE settings. Local layers have their own base; `rope_scaling` is for global layers only."""
    by_type = Settings(config.path, config.section("rope_parameters"))
    if by_type.get(by_type.first_of("rope_type", "type"), "default") != "default":
        config.refuse("rope_parameters", 'divided into "full_attention" and "sliding_attention"')
    if _is_local(config, layer):
        base = {"rope_theta": config.number("rope_local_base_freq", 10_000.0)}
        return config.overlaid(base).overlaid(by_type.section("sliding_attention"))
    return config.overlaid(by_type.section("full_attention")).overlaid(config.section("rope_scaling"))


GEMMA3 = replace(
    GEMMA2,
    defaults={
        **GEMMA2.defaults,
        "final_logit_softcapping": None,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "rope_theta": 1e6,
        "vocab_size": 262208,
    },
    window=_window,
    rope=_rope,
    optional_keys=GEMMA2.optional_keys - {"attn_logit_softcapping"},
    norms={**GEMMA2.norms, **HEAD_NORMS},
    text_class="Gemma3ForCausalLM",
)
