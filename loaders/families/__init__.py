"""The supported model families, by the `model_type` of their config.json."""

import copyreg
from collections.abc import Callable

from .deepseek_v3 import DEEPSEEK_V3
from .family import Family, Scales
from .gemma2 import GEMMA2
from .gemma3 import GEMMA3
from .gemma4 import GEMMA4, GEMMA4_UNIFIED
from .glm4_moe import GLM4_MOE, GLM4_MOE_LITE
from .gpt_oss import GPT_OSS
from .granite import GRANITE, GRANITE_HYBRID
from .llama import LLAMA
from .ministral3 import MINISTRAL3
from .mistral import MISTRAL
from .mixtral import MIXTRAL
from .muse_glimmer import MUSE_GLIMMER
from .phi3 import PHI3
from .qwen2 import QWEN2
from .qwen3 import QWEN3
from .qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from .qwen3_moe import QWEN3_MOE
from .qwen3_vl import QWEN3_VL, QWEN3_VL_MOE
from .smollm3 import SMOLLM3

__all__ = ["FAMILIES", "TEXT_PARTS", "Family", "Scales"]

FAMILIES = {
    "deepseek_v3": DEEPSEEK_V3,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "glm4_moe": GLM4_MOE,
    "glm4_moe_lite": GLM4_MOE_LITE,
    "gpt_oss": GPT_OSS,
    "granite": GRANITE,
    "granitemoehybrid": GRANITE_HYBRID,
    "llama": LLAMA,
    "ministral": MISTRAL,
    "ministral3": MINISTRAL3,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "muse_glimmer_text": MUSE_GLIMMER,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_vl_moe_text": QWEN3_VL_MOE,
    "qwen3_vl_text": QWEN3_VL,
    "smollm3": SMOLLM3,
}
# Models that also read images, each with the type of its text part. A Mistral 3 may name another in its "text_config".
TEXT_PARTS = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")} | {"mistral3": "mistral"}


def _named(model_type: str) -> Family:
    return FAMILIES[model_type]


def _by_name(family: Family) -> tuple[Callable[[str], Family], tuple[str]]:
    return _named, (next(name for name, each in FAMILIES.items() if each is family),)


# A family holds functions without names, so it goes to the workers by its own name.
copyreg.pickle(Family, _by_name)
