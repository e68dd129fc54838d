"""Rank 0's steps in this thread, with the product's own scheduler, drafters and sampler."""

import collections
import itertools

import pytest
import torch

from qinfer import SamplingParams
from qinfer.planning.paging import pages_for
from qinfer.worker.communicator import Communicator
from qinfer.worker.drafters import Drafter
from qinfer.worker.jobs import Job
from qinfer.worker.messages import Limits, Load, Request, Sampling
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights
from qinfer.worker.stepper import Stepper
from qkernels import load_backend, why_no_cpu_backend
from tests.ranks import DEVICE, placement_on, plans_of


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
