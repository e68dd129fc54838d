"""The supported model families, by the `model_type` of their config.json."""

from .family import Family, Part
from .llama import LLAMA
from .phi3 import PHI3

__all__ = ["FAMILIES", "Family", "Part"]

FAMILIES = {"llama": LLAMA, "phi3": PHI3}
