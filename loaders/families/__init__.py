"""The supported model families, by the `model_type` of their config.json."""

from .family import ATTENTION, MLP, Experts, Family, NormName, Part
from .gemma2 import GEMMA2
from .gemma3 import GEMMA3
from .llama import LLAMA
from .mistral import MISTRAL
from .mixtral import MIXTRAL
from .phi3 import PHI3
from .qwen2 import QWEN2
from .qwen3 import QWEN3
from .qwen3_moe import QWEN3_MOE

__all__ = ["ATTENTION", "FAMILIES", "MLP", "Experts", "Family", "NormName", "Part"]

FAMILIES = {
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "llama": LLAMA,
    "ministral": MISTRAL,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
}
