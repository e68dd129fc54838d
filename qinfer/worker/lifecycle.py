"""A worker's lifecycle: check links, load, allocate the KV cache, warm up, then serve. Or run a one-off job."""

import os
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

import torch
from torch._C._distributed_c10d import Store

from qkernels import Backend, BackendName, load_backend

from ..loaders import QinferError, first_line
from ..planning.hardware import free_host_bytes
from .communicator import Communicator
from .heartbeat import Heartbeat
from .link_check import Watchdog, check_links
from .link_faults import LinkError, describe_error
from .messages import Done, Failed, Limits, Link, Load, Loaded, Progress, Ready, WorkerJob
from .rank_models import RankModels
from .step_loop import StepLoop
from .stepper import Stepper
from .threads import ThreadGovernor


def work_until_failure(parent: Link, open_store: Callable[[], Store], heartbeat: Heartbeat) -> None:
    """Serve a model or run a job, and report any error to the parent. The ranks rendezvous through the store."""
    try:
        with torch.inference_mode():
            _work(parent, open_store, heartbeat)
    except Exception as error:
        if os.environ.get("QINFER_DEBUG"):
            traceback.print_exc()
        parent.send(_failure(error))


def _work(parent: Link, open_store: Callable[[], Store], heartbeat: Heartbeat) -> None:
    order: Load | WorkerJob = parent.recv()
    if isinstance(order, Load):
        _serve(order, parent, open_store(), heartbeat)
    torch.set_num_threads(order.threads)
    try:
        result = order.work(lambda amount: parent.send(Progress(amount)))
    except OSError as error:
        parent.send(Done(error=error))
    else:
        parent.send(Done(result))


def _serve(load: Load, parent: Link, store: Store, heartbeat: Heartbeat) -> NoReturn:
    device = load.device
    torch.set_num_threads(threads := load.placement.rank_devices[load.rank].threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = start_backend(load.placement.backend)
    communicator = Communicator(load.rank, load.placement, store, backend)
    with closing(Watchdog(lambda cause: parent.send(Failed("link", cause)))) as watchdog:
        check_links(communicator, load.rank, load.placement, watchdog.watch)

    models = RankModels(load, backend, communicator, lambda done: parent.send(Progress(done)))
    free_bytes = _free_bytes(device, communicator)
    parent.send(Loaded(models.device_bytes, models.host_bytes, free_bytes, models.has_unpinned_experts))

    limits: Limits = parent.recv()
    models.start(limits)
    # Loading may be as slow as the disk is. From here on, a lack of progress is a hang.
    communicator.wait_for_all()
    heartbeat.watch_steps(models.progress, on_cpu=device.type == "cpu")
    heartbeat.has_work = load.rank == 0
    governor = ThreadGovernor(threads if device.type == "cpu" else 1)
    with governor.working():
        models.warm_up()
    if device.type == "cuda":
        torch.cuda.synchronize()
    parent.send(Ready(models.cache_bytes))

    if load.rank == 0:
        StepLoop(heartbeat.idle_in(parent), Stepper(load, models.runner, limits, models.drafter()), governor).serve()
    while True:
        batch = communicator.receive_batch()
        with governor.working():
            models.follow(*batch)


def start_backend(name: BackendName) -> Backend:
    try:
        return load_backend(name)
    # Triton builds its launcher on first use, and passes on whatever the compiler or the loader raises.
    except Exception as error:
        if name != "triton":
            raise
        raise QinferError(
            f"Triton cannot start ({first_line(error):.100}). It needs a C compiler and Python's headers: install gcc "
            "and python3-dev, or use --backend torch."
        ) from error


def _free_bytes(device: torch.device, communicator: Communicator) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    communicator.wait_for_all()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()


def _failure(error: Exception) -> Failed:
    if isinstance(error, LinkError):
        return Failed("link", str(error))
    if isinstance(error, QinferError):
        return Failed("input", str(error))
    # On a CPU, and inside CUDA's libraries, a failed allocation is a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc", "ALLOC_FAILED")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
        return Failed("memory", "an allocation failed in a worker")
    if "gloo" in str(error) and any(sign in str(error) for sign in ("reset by peer", "closed by peer", "Broken pipe")):
        return Failed("unexpected", "it lost its connection to another rank, which has probably died")
    return Failed("unexpected", describe_error(error))
