"""The `triton` backend: our kernels for quantized matmul and the cache, PyTorch's for the rest."""

import torch
import triton
from torch import Tensor

from ..backend import Matrix
from ..cache import AttentionShape, KVCache, PagedBatch
from ..reference import TorchBackend
from ..weights import WeightLayout
from .attention import attend
from .cache_write import write_cache
from .launch import INTERPRETED
from .tiled_matrix import TiledMatrix
from .tiles import FEW_TOKENS


class TritonBackend(TorchBackend):
    def __init__(self) -> None:
        if not INTERPRETED:
            # Starting the driver needs a C compiler. Lacking one should show now, and not after loading.
            triton.runtime.driver.active.get_current_target()

    @property
    def warm_up_tokens(self) -> tuple[int, ...]:
        return () if INTERPRETED else (1, FEW_TOKENS, FEW_TOKENS + 1)

    def allocate(self, layout: WeightLayout, device: torch.device) -> Matrix:
        return super().allocate(layout, device) if layout.kind == "dense" else TiledMatrix(layout, device)

    def write_cache(self, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        write_cache(cache, keys, values, slots)

    def attend(self, queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape) -> Tensor:
        return attend(queries, cache, batch, shape)
