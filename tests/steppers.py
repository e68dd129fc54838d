"""Rank 0's steps in this thread, with the product's own scheduler, drafters and sampler."""

import collections
import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from qinfer import SamplingParams
from qinfer.config.options import parse_options
from qinfer.planning.paging import pages_for
from qinfer.worker.communicator import Communicator
from qinfer.worker.drafters import Drafter
from qinfer.worker.jobs import Job
from qinfer.worker.messages import Limits, Load, Request, Sampling
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights
from qinfer.worker.rank_models import RankModels
from qinfer.worker.stepper import Stepper
from qinfer.workflows.load import prepare_model
from qkernels import load_backend, why_no_cpu_backend
from tests.ranks import DEVICE, placement_on, plans_of


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    """In a module that imports this, a CPU drafts as much as a GPU would."""
    monkeypatch.setattr("qinfer.planning.drafts._CPU_GROUP_ROWS", 1000)


class LoadedRank:
    def __init__(self, folder, backend="cpu", kernels=None, sequences=3, **options):
        if backend == "cpu" and (reason := why_no_cpu_backend()):
            pytest.skip(reason)
        device = torch.device("cpu") if backend == "cpu" else DEVICE
        self.spec, [plan] = plans_of(folder, **options)
        placement, kernels = placement_on(device, 1, backend, torch.float32), kernels or load_backend(backend)
        pages = {pool: sequences * pages_for(128, pool) + 12 for pool in self.spec.pools}
        self.limits, [self.load] = Limits(pages, 40, sequences, 128, verified_rows=24), Load.for_each(placement, [plan])
        with torch.inference_mode():
            weights = load_rank_weights(plan, kernels, device, lambda done: None)
            caches, group = plan.empty_caches(pages, device), Communicator(0, placement, None, kernels)
            self.runner = ModelRunner(self.load, weights, caches, kernels, group, self.limits.decoded_rows)


def job_of(request_id, prompt, end_tokens=(), **settings):
    params = SamplingParams(**settings)
    sampling = Sampling(params, f"seed {request_id}", frozenset(end_tokens), len(prompt) + params.max_tokens)
    return Job(Request(request_id, prompt, sampling))


@torch.inference_mode()
def run_jobs(stepper: Stepper, jobs):
    """Return each job's results, and the steps."""
    results, steps = collections.defaultdict(list), []
    for job in jobs:
        stepper.add(job)
    while not stepper.scheduler.idle:
        steps.append(stepper.step())
        for request_id, result in steps[-1].results:
            results[request_id].append(result)
    return [results[job.sequence.id] for job in jobs], steps


def ids_of(results):
    return [[token.id for token in own] for own in results]


class KnowingDrafter(Drafter):
    """It knows each sequence's whole text, and gets it wrong after ever-changing numbers of tokens."""

    def __init__(self, texts):
        self._texts, self._right = texts, itertools.cycle([2, 0, 15, 1, 5, 3, 15])

    def chances(self, sequence, most):
        return [0.99**place for place in range(1, min(most, 2 + len(sequence.tokens) % 9) + 1)]

    def propose(self, step, lengths):
        drafts = []
        for (sequence, _), length in zip(step, lengths, strict=True):
            coming, right = [*self._texts[sequence.id][len(sequence.tokens) :], *[3] * length], next(self._right)
            drafts.append([token if at != right else int(not token) for at, token in enumerate(coming[:length])])
        return drafts

    def forget(self, sequence):
        pass


class QueueCommunicator:
    """Ranks that are threads, with a queue from each to each."""

    def __init__(self, queues, rank, placement):
        self._queues, self._rank, tp_size, size = queues, rank, placement.tp_size, len(placement.rank_devices)
        self._stage, self._all = range(rank - rank % tp_size, rank - rank % tp_size + tp_size), range(size)
        self._before, self._after, self.is_capturable = (rank - tp_size) % size, (rank + tp_size) % size, size == 1

    def _exchange(self, own, ranks):
        for rank in ranks:
            self._queues[self._rank, rank].put(own.clone())
        return [self._take(rank) for rank in ranks]

    def _take(self, rank):
        return self._queues[rank, self._rank].get(timeout=60)

    def all_reduce(self, partial):
        return partial if len(self._stage) == 1 else sum(self._exchange(partial.float(), self._stage))

    def gather_logits(self, own, widths):
        return torch.cat(self._exchange(own, self._stage), dim=1)

    def wait_for_all(self, number):
        return int(sum(self._exchange(torch.tensor(number), self._all)))

    def send_batch(self, *batch):
        for rank in self._stage[1:]:
            self._queues[0, rank].put(batch)

    def pass_batch_on(self, *batch):
        self._queues[self._rank, self._after].put(batch)

    def receive_batch(self):
        return self._take(self._before if self._stage[0] else 0)

    def send_hidden(self, hidden):
        self._queues[self._rank, self._after].put(hidden.clone())

    def receive_hidden(self, tokens, width):
        return self._take(self._before)


@contextmanager
def drafting_stepper(folder, backend="cpu", rank_device=None, **options):
    """Yield rank 0's stepper, and each draft that it makes with the tokens before it. The other ranks are threads.

    Drafts count as free and sure, since those of a tiny model would never pay.
    """
    if backend == "cpu" and (reason := why_no_cpu_backend()):
        pytest.skip(reason)
    options = parse_options(folder, backend=backend, dtype="float32", max_model_len=128, **options)
    with prepare_model(options) as load_plan:
        placement, plans = load_plan.budget.placement, load_plan.budget.plans
    loads = Load.for_each(replace(placement, rank_devices=(rank_device,)) if rank_device else placement, plans)
    pages = {pool: 3 * pages_for(128, pool) + 12 for pool in loads[0].spec.pools}
    limits, made = Limits(pages, 40, 3, 128, verified_rows=24), []
    queues = {pair: queue.SimpleQueue() for pair in itertools.product(range(len(loads)), repeat=2)}

    @torch.inference_mode()
    def run(load):
        communicator = QueueCommunicator(queues, load.rank, load.placement)
        models = RankModels(load, load_backend(backend), communicator, lambda done: None)
        models.start(limits)
        assert (models.device_bytes, models.cache_bytes) == (load.plan.weight_bytes, load.plan.cache_bytes(pages))
        models.warm_up()
        while load.rank and (batch := communicator.receive_batch()):
            models.follow(*batch)
        return models

    with ThreadPoolExecutor(len(loads)) as threads:
        others = [threads.submit(run, load) for load in loads[1:]]
        try:
            drafter = (models := run(loads[0])).drafter()
            chances, propose, drafter.pass_cost = drafter.chances, drafter.propose, 0

            def noted(step, lengths):
                drafts = propose(step, lengths)
                made.extend((own.tokens[:], draft) for (own, _), draft in zip(step, drafts, strict=True) if draft)
                return drafts

            drafter.chances = lambda own, most: [0.99] * len(chances(own, min(most, len(own.tokens) % 5)))
            drafter.propose = noted
            yield Stepper(loads[0], models.runner, limits, drafter), made
        finally:
            for rank, load in enumerate(loads[1:], 1):
                queues[max(rank - load.placement.tp_size, 0), rank].put(None)
        for other in others:
            other.result()
