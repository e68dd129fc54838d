"""A worker's life: load, allocate the cache, warm up, then lead (rank 0) or follow."""

import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from qkernels import load_backend

from ..hardware import free_host_bytes
from ..loaders import QinferError, first_line, load_weights
from ..messages import Failed, Limits, Load, Loaded, Progress, Ready
from .batch import Batch, Chunk, pack_batch
from .decoder import Decoder
from .group import Group
from .leader import Leader


def work_until_failure(parent: Connection, folder: Path) -> None:
    try:
        with torch.inference_mode():
            _work(parent, folder)
    except Exception as error:
        traceback.print_exc()
        parent.send(_failure(error))


def _work(parent: Connection, folder: Path) -> None:
    load: Load = parent.recv()
    device = load.placement.devices[load.rank]
    torch.set_num_threads(load.placement.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = Group(load.rank, load.placement, folder / "store")
    backend = load_backend(load.placement.backend)

    weights = load_weights(load.plan.cuts, backend, device, lambda done: parent.send(Progress(done)))
    parent.send(Loaded(weights.nbytes, _free_bytes(device, group)))

    limits: Limits = parent.recv()
    caches = [layout.empty(limits.pages, device) for layout in load.plan.caches]
    decoder = Decoder(load.spec, load.plan, load.vocabularies, weights, caches, backend, group, device)
    for tokens in backend.warm_up_tokens:
        decoder.forward(Batch.unpack(*pack_batch([Chunk.for_warm_up(tokens)]), device))
    if device.type == "cuda":
        torch.cuda.synchronize()
    parent.send(Ready(sum(cache.nbytes for cache in caches)))

    if load.rank == 0:
        Leader(parent, decoder, group, limits, load.spec.rope, device).serve()
    while True:
        decoder.forward(Batch.unpack(*group.receive_batch(), device))


def _free_bytes(device: torch.device, group: Group) -> int:
    """Measured once every rank has loaded, and after a first collective has allocated its buffers."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    group.sum(torch.zeros(1, device=device)).item()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()


def _failure(error: Exception) -> Failed:
    if isinstance(error, QinferError):
        return Failed("input", str(error))
    # On a CPU, and inside CUDA's libraries, a failed allocation is a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc", "ALLOC_FAILED")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
        return Failed("memory", "an allocation failed in a worker")
    return Failed("unexpected", f"{type(error).__name__}: {first_line(error)}")
