"""Configs to ModelSpec, and checkpoints to weights. Private to qinfer, and installed as `qinfer.loaders`."""

from .cuts import LayerShard, RankCuts, Shard, WeightTypes, cut_model
from .errors import QinferError, first_line
from .families import Experts
from .generation import GenerationDefaults, read_generation_defaults
from .hub import VOCABULARY_FILES, ModelSource, find_model
from .model import StoredModel
from .rope import Rope
from .settings import read_json
from .spec import ModelSpec, read_spec
from .streaming import RankWeights, load_weights

__all__ = [
    "VOCABULARY_FILES",
    "Experts",
    "GenerationDefaults",
    "LayerShard",
    "ModelSource",
    "ModelSpec",
    "QinferError",
    "RankCuts",
    "RankWeights",
    "Rope",
    "Shard",
    "StoredModel",
    "WeightTypes",
    "cut_model",
    "find_model",
    "first_line",
    "load_weights",
    "read_generation_defaults",
    "read_json",
    "read_spec",
]
