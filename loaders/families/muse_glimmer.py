from dataclasses import replace

from ..blocks import AttentionSpec
from ..rope import NO_ROPE
from ..settings import Settings
from .family import LINEARS, Family, Scales, listed_for, shared_rope, slides, window_everywhere
from .gemma2 import GEMMA2


def _is_usually_local(config: Settings, layer: int) -> bool:
    return (config.count("num_hidden_layers") - 1 - layer) % 4 != 0


def _window(config: Settings, layer: int) -> int | None:
    return window_everywhere(config, layer) if slides(config, layer, _is_usually_local(config, layer)) else None


def _mixer(config: Settings, layer: int, usual: AttentionSpec) -> AttentionSpec:
    bases = (0, shared_rope(config, layer).number("rope_theta", 10_000.0))
    rotates = listed_for(config, "layer_rope_theta", layer, bases, _is_usually_local(config, layer))
    scale, rope = usual.scale * config.number("qk_scale_factor"), usual.rope if rotates else NO_ROPE
    return replace(usual, scale=scale, rope=rope, head_norms="plain", output_gate="apart")


MUSE_GLIMMER = Family(
    defaults={
        "final_logit_softcapping": 20.0,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "output_multiplier": 26**-0.5,
        "post_norm_eps": 1e-8,
        "qk_scale_factor": 3.87,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    },
    fixed={"attention_bias": (False,)},
    window=_window,
    mixer=_mixer,
    scales=lambda config: Scales(logits=config.number("output_multiplier")),
    optional_keys=frozenset({"final_logit_softcapping", "post_norm_eps"}),
    activation_key="hidden_activation",
    norm_offset=1.0,
    plain_norms=frozenset({"final_norm"}),
    norms_embedding=True,
    # A norm after each block leaves its results free to grow, as they do in Gemma.
    outgrows_float16=True,
    linears={**LINEARS, "self_attn.gate_proj": ("out_gate",)},
    norms=GEMMA2.norms,
    why_no_export="other tools do not open its text part alone",
)
