"""Weight formats and the kernels that read them. Private to qinfer; knows nothing of models, files or ranks."""

from .backend import Backend, BackendName, Matrix
from .cache import PAGE_TOKENS, AttentionShape, CacheKind, CacheLayout, KVCache, PagedBatch
from .reference import TorchBackend
from .weights import COLUMN_TILE, NF4_BLOCK, DenseWeight, Fp8Weight, Nf4Weight, Weight, WeightKind, WeightLayout

__all__ = [
    "COLUMN_TILE",
    "NF4_BLOCK",
    "PAGE_TOKENS",
    "AttentionShape",
    "Backend",
    "BackendName",
    "CacheKind",
    "CacheLayout",
    "DenseWeight",
    "Fp8Weight",
    "KVCache",
    "Matrix",
    "Nf4Weight",
    "PagedBatch",
    "Weight",
    "WeightKind",
    "WeightLayout",
    "load_backend",
]


def load_backend(name: BackendName) -> Backend:
    if name == "torch":
        return TorchBackend()
    # Triton has no wheels for some platforms, so nothing else imports it.
    from .triton.backend import TritonBackend

    return TritonBackend()
