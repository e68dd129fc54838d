"""Configs to ModelSpec, and checkpoints to weights. Private to qinfer, and installed as `qinfer.loaders`."""

from .checkpoint import Checkpoint
from .cuts import LayerShard, RankCuts, Shard, WeightTypes, check_layers, cut_checkpoint, stored_dtype
from .errors import QinferError, first_line
from .generation import GenerationDefaults, read_generation_defaults
from .hub import VOCABULARY_FILES, ModelSource, find_model
from .rope import Rope
from .settings import read_json
from .spec import ModelSpec, read_spec
from .streaming import RankWeights, load_weights

__all__ = [
    "VOCABULARY_FILES",
    "Checkpoint",
    "GenerationDefaults",
    "LayerShard",
    "ModelSource",
    "ModelSpec",
    "QinferError",
    "RankCuts",
    "RankWeights",
    "Rope",
    "Shard",
    "WeightTypes",
    "check_layers",
    "cut_checkpoint",
    "find_model",
    "first_line",
    "load_weights",
    "read_generation_defaults",
    "read_json",
    "read_spec",
    "stored_dtype",
]
