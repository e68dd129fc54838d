"""Reads model configs and checkpoints, and writes checkpoints. Private: installed as `qinfer.loaders`."""

from .blocks import (
    STATE,
    AttentionSpec,
    Axis,
    BlockSpec,
    DeltaSpec,
    Experts,
    LatentAttentionSpec,
    LayerInputSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    MoeSpec,
    Part,
    Pool,
)
from .calibration_store import CalibrationStore
from .errors import OutOfMemoryError, QinferError, first_line
from .files import user_path
from .find import find_model
from .floats import embed, look_up, read_bands, read_bias, read_norm, read_vector
from .formats import Scheme, StoredMatrix
from .formats.plain import SCALE_DTYPE
from .formats.rotated import rotated_width
from .generation import read_generation_defaults, warn_of_misplaced_overrides
from .gguf.choice import ChoiceError
from .gguf.matrices import warn_of_requantizing
from .headers_only import open_headers_only
from .hub import VOCABULARY_FILES, ModelSource
from .lora.source import find_adapted_model
from .model import StoredModel
from .rope import Rope
from .settings import is_bare_utf8, read_json
from .shard import LayerShard, Shard
from .shard_slices import ShardSlices, slice_model
from .sizes import LayerSize, Sizer
from .spec import ModelSpec, read_spec
from .stored import StoredTensor
from .streaming import RankWeights, load_weights
from .tensor_file import flush_to_disk
from .weight_types import WeightTypes
from .writers import HfWriter, ShardedWriter, Writer
from .writers.encoding import check_no_adapter_beside

__all__ = [
    "SCALE_DTYPE",
    "STATE",
    "VOCABULARY_FILES",
    "AttentionSpec",
    "Axis",
    "BlockSpec",
    "CalibrationStore",
    "ChoiceError",
    "DeltaSpec",
    "Experts",
    "HfWriter",
    "LatentAttentionSpec",
    "LayerInputSpec",
    "LayerShard",
    "LayerSize",
    "LayerSpec",
    "LinearSpec",
    "MlpSpec",
    "ModelSource",
    "ModelSpec",
    "MoeSpec",
    "OutOfMemoryError",
    "Part",
    "Pool",
    "QinferError",
    "RankWeights",
    "Rope",
    "Scheme",
    "Shard",
    "ShardSlices",
    "ShardedWriter",
    "Sizer",
    "StoredMatrix",
    "StoredModel",
    "StoredTensor",
    "WeightTypes",
    "Writer",
    "check_no_adapter_beside",
    "embed",
    "find_adapted_model",
    "find_model",
    "first_line",
    "flush_to_disk",
    "is_bare_utf8",
    "load_weights",
    "look_up",
    "open_headers_only",
    "read_bands",
    "read_bias",
    "read_generation_defaults",
    "read_json",
    "read_norm",
    "read_spec",
    "read_vector",
    "rotated_width",
    "slice_model",
    "user_path",
    "warn_of_misplaced_overrides",
    "warn_of_requantizing",
]
