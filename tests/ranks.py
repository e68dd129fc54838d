"""A model's ranks as threads of this process, with the product's own loader, scheduler and model runner.

Worker processes take seconds to start. This takes none, so every format and family can meet every rank count.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from qinfer.config.options import parse_options
from qinfer.loaders import Sizer, StoredModel, find_adapted_model, read_spec
from qinfer.planning.formats import weight_types
from qinfer.planning.paging import pages_for
from qinfer.planning.placement import Placement, RankDevice
from qinfer.planning.ranks import plan_ranks
from qinfer.planning.sharding import SplitRatios
from qinfer.probe.probe import probed
from qinfer.worker.messages import Limits, Load
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights
from qinfer.worker.scheduler import Scheduler, Sequence
from qkernels import load_backend, why_no_cpu_backend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def plans_of(folder, dtype=torch.float32, **options):
    options = parse_options(folder, **options)
    source = find_adapted_model(options.model, options.lora, None, None)
    model = StoredModel.open(read_spec(source.folder), source.folder)
    model.check_layers()
    model = source.adapter.applied_to(model) if source.adapter else model
    ratios = SplitRatios(options.tensor_split, options.pp_size) if options.tensor_split else None
    model = probed(model, weight_types(model, options, dtype))
    return model.spec, plan_ranks(Sizer(model), options, dtype, ratios)


def placement_on(device, ranks, backend, dtype):
    return Placement((RankDevice(0, device, None, 1),) * ranks, 1, backend, dtype)


class Meeting:
    """Ranks take turns between collectives, since Triton's interpreter is not safe in threads."""

    def __init__(self, ranks):
        self.turn, self._barrier, self._shares = threading.Lock(), threading.Barrier(ranks), [None] * ranks
        self.ranks = ranks

    def exchange(self, rank, share):
        self._shares[rank] = share
        self.turn.release()
        try:
            self._barrier.wait()
            shares = list(self._shares)
            self._barrier.wait()
        finally:
            self.turn.acquire()
        return shares

    def abandon(self):
        self._barrier.abort()


class ThreadCommunicator:
    def __init__(self, meeting, rank):
        self._exchange = lambda share: meeting.exchange(rank, share)
        self.is_capturable = meeting.ranks == 1

    def all_reduce(self, partial):
        return torch.stack(self._exchange(partial)).float().sum(0)

    def gather_logits(self, own, widths):
        return torch.cat(self._exchange(own), dim=1)


def logits_of(
    folder, token_ids, ranks=1, backend="torch", decoded=0, dtype=torch.float32, rank_devices=None, **options
):
    """Prefill in chunks, then feed the last `decoded` tokens one at a time. Returns the logits of every position."""
    spec, plans = plans_of(folder, dtype, tensor_parallel_size=ranks, **options)
    if backend == "cpu" and (reason := why_no_cpu_backend()):
        pytest.skip(reason)
    device = torch.device("cpu") if backend == "cpu" else DEVICE
    placement, kernels, meeting = placement_on(device, ranks, backend, dtype), load_backend(backend), Meeting(ranks)
    placement = replace(placement, rank_devices=rank_devices or placement.rank_devices)
    limits = Limits({window: pages_for(len(token_ids), window) for window in spec.pools}, 37, 1)

    def run(rank):
        plan = plans[rank]
        loaded_weights = load_rank_weights(plan, kernels, device, lambda done: None)
        assert (loaded_weights.device_bytes, loaded_weights.host_bytes) == (plan.weight_bytes, plan.offload.host_bytes)
        caches = plan.empty_caches(limits.pages, device)
        assert sum(cache.nbytes for cache in caches.values()) == plan.cache_bytes(limits.pages)
        runner = ModelRunner(
            Load.for_each(placement, plans)[rank], loaded_weights, caches, kernels, ThreadCommunicator(meeting, rank)
        )
        scheduler = Scheduler(limits, spec.ropes)
        sequence, rows = Sequence(0, list(token_ids[: len(token_ids) - decoded]), wants_all_logits=True), []
        scheduler.add(sequence)
        while sequence.reported < len(token_ids):
            if sequence.reported == len(sequence.tokens):
                sequence.tokens.append(token_ids[sequence.reported])
            logits = runner.forward(*runner.pack([chunk for _, chunk in scheduler.next_step()]))
            if logits is not None:
                rows.append(logits.to("cpu", torch.float32, copy=True))
        return torch.cat(rows)

    def run_in_turn(rank):
        with meeting.turn, torch.inference_mode():
            try:
                return run(rank)
            except threading.BrokenBarrierError:
                return None  # another rank has the error to show
            except BaseException:
                meeting.abandon()
                raise

    with ThreadPoolExecutor(ranks) as threads:
        first, *_ = threads.map(run_in_turn, range(ranks))
    return first
