"""Weight formats and the kernels that read them. Private to qinfer; knows nothing of models or checkpoints."""

from .arena import Arena, aligned
from .backend import (
    FLOAT16_LIMIT,
    REPLAYED_SIZES,
    SCRATCH_BYTES,
    Activation,
    Backend,
    BackendName,
    ClampedSwiglu,
    HeadPlaces,
    Norm,
    Rotation,
    Step,
    band_bytes,
)
from .cache import CACHE_WIDTHS, NO_SLOT, PAGE_TOKENS, AttentionShape, CacheKind, CacheLayout, KVCache, PagedBatch
from .codecs import CODE_BITS, CODECS, GRID_KINDS, QuantizedKind, WeightKind
from .codecs.grid import GRID_RMS, GRID_SCALE_BITS, GRID_WIDTHS
from .codecs.integers import SCALE_DTYPE
from .codecs.nf4 import NF4_BLOCK, NF4_LEVELS, nf4_groups
from .codecs.tensor_specs import PerGroup
from .cpu.backend import CpuBackend
from .cpu.experts import has_kernel_for, joined_scratch_bytes
from .cpu.handover import Handover
from .cpu.library import instruction_sets
from .cpu.library import why_unavailable as why_no_cpu_backend
from .delta import MOST_SAVING_TOKENS, DeltaRule, DeltaShape, RecurrentState, StateBatch
from .experts import ExpertBias, ExpertWeights, Routes, SigmoidRouter, choose_experts, expert_weights
from .fused_weight import FusedWeight, WeightSegment
from .groups import WHOLE_ROW, Groups, RaggedGroups
from .hadamard import HADAMARD_BLOCK, InputTransform, hadamard
from .latent import LatentAttention
from .matrix import Block, Matrix
from .packing import pack_nibbles, unpack_nibbles
from .quantize import quantize_as, quantize_fp8, quantize_nf4, quantize_rotated
from .reference import TorchBackend
from .sampling import GREEDY, NOT_FINITE, SORTED_ROWS, SamplingSettings
from .sent_experts import CHUNK_BUFFERS, ExpertSender
from .weights import COLUMN_TILE, DenseWeight, QuantizedWeight, Rows, Weight, WeightLayout

__all__ = [
    "CACHE_WIDTHS",
    "CHUNK_BUFFERS",
    "CODECS",
    "CODE_BITS",
    "COLUMN_TILE",
    "FLOAT16_LIMIT",
    "GREEDY",
    "GRID_KINDS",
    "GRID_RMS",
    "GRID_SCALE_BITS",
    "GRID_WIDTHS",
    "HADAMARD_BLOCK",
    "MOST_SAVING_TOKENS",
    "NF4_BLOCK",
    "NF4_LEVELS",
    "NOT_FINITE",
    "NO_SLOT",
    "PAGE_TOKENS",
    "REPLAYED_SIZES",
    "SCALE_DTYPE",
    "SCRATCH_BYTES",
    "SORTED_ROWS",
    "WHOLE_ROW",
    "Activation",
    "Arena",
    "AttentionShape",
    "Backend",
    "BackendName",
    "Block",
    "CacheKind",
    "CacheLayout",
    "ClampedSwiglu",
    "CpuBackend",
    "DeltaRule",
    "DeltaShape",
    "DenseWeight",
    "ExpertBias",
    "ExpertSender",
    "ExpertWeights",
    "FusedWeight",
    "Groups",
    "Handover",
    "HeadPlaces",
    "InputTransform",
    "KVCache",
    "LatentAttention",
    "Matrix",
    "Norm",
    "PagedBatch",
    "PerGroup",
    "QuantizedKind",
    "QuantizedWeight",
    "RaggedGroups",
    "RecurrentState",
    "Rotation",
    "Routes",
    "Rows",
    "SamplingSettings",
    "SigmoidRouter",
    "StateBatch",
    "Step",
    "TorchBackend",
    "Weight",
    "WeightKind",
    "WeightLayout",
    "WeightSegment",
    "aligned",
    "band_bytes",
    "choose_experts",
    "expert_weights",
    "hadamard",
    "has_kernel_for",
    "instruction_sets",
    "joined_scratch_bytes",
    "load_backend",
    "nf4_groups",
    "pack_nibbles",
    "quantize_as",
    "quantize_fp8",
    "quantize_nf4",
    "quantize_rotated",
    "unpack_nibbles",
    "why_no_cpu_backend",
]


def load_backend(name: BackendName) -> Backend:
    if name == "torch":
        return TorchBackend()
    if name == "cpu":
        return CpuBackend()
    # Triton has no wheels for some platforms, so nothing else imports it.
    from .triton.backend import TritonBackend

    return TritonBackend()
