"""All that one rank runs: its shard of the model, and any draft model or its shard of a prediction head."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch._C._distributed_c10d import HashStore

from qkernels import Backend

from ..model.batch import Header
from ..planning.draft_models import shared_pools
from ..planning.drafts import state_rows
from .communicator import Communicator
from .drafters import Drafter, LookupDrafter
from .messages import Limits, Load
from .model_drafters import HeadDrafter, ModelDrafter
from .model_runner import ModelRunner
from .offload import load_rank_weights
from .prediction_runner import PredictionRunner
from .threads import expert_threads
from .warm_up import warm_up


class RankModels:
    """Making one loads the weights. `start` then allocates the caches, and makes the runners."""

    def __init__(
        self, load: Load, backend: Backend, communicator: Communicator, on_progress: Callable[[int], None]
    ) -> None:
        self._load, self._draft_load, self._backend, self._communicator = load, load.draft, backend, communicator
        crew = expert_threads(load.placement, load.rank)
        self._weights = load_rank_weights(load.plan, backend, load.device, on_progress, crew)
        self._draft_weights = load.plan.draft and load_rank_weights(load.plan.draft, backend, load.device, on_progress)
        self.device_bytes = sum(each.device_bytes for each in (self._weights, self._draft_weights) if each)
        self.host_bytes, self.cache_bytes = self._weights.host_bytes, 0
        self.has_unpinned_experts = bool((host := self._weights.expert_host) and host.sender.failed_to_pin)
        self._draft_runner: ModelRunner | None = None

    def start(self, limits: Limits) -> None:
        load, draft, states = self._load, self._draft_load, None
        if draft and load.has_prediction_head:
            states = torch.zeros(state_rows(limits.step_tokens), load.spec.hidden_size, device=load.device)
        caches = load.plan.empty_caches(limits.pages, load.device)
        own = self._weights, caches, self._backend, self._communicator
        self.runner = ModelRunner(load, *own, limits.decoded_rows, states)
        self.cache_bytes = sum(cache.nbytes for cache in caches.values())
        # A draft model runs one token of a sequence at a time.
        self._limits, self._draft_limits = limits, limits if states is not None else replace(limits, verified_rows=0)
        if not (draft and self._draft_weights):
            return
        pages = {pool: limits.pages[shared] for pool, shared in shared_pools(draft.spec, load.spec).items()}
        caches, rows = draft.plan.empty_caches(pages, load.device), self._draft_limits.decoded_rows
        self.cache_bytes += sum(cache.nbytes for cache in caches.values())
        if load.has_prediction_head:
            self._draft_runner = PredictionRunner(draft, self._draft_weights, caches, self.runner, rows)
        else:
            alone = Communicator(0, draft.placement, HashStore(), self._backend)
            self._draft_runner = ModelRunner(draft, self._draft_weights, caches, self._backend, alone, rows)

    def progress(self) -> int:
        """Return a number that grows while steps advance.

        A step's blocks are launched at once, and the CPU may then take minutes over their experts.
        """
        host = self._weights.expert_host
        return self._communicator.calls + (host.handover.progress() if host else 0)

    def warm_up(self) -> None:
        warm_up(self._load, self.runner, self._communicator, self._limits)
        warm_up(self._draft_load or self._load, self._draft_runner, self._communicator, self._draft_limits)

    def drafter(self) -> Drafter:
        if isinstance(self._draft_runner, PredictionRunner):
            return HeadDrafter(self._load, self._draft_runner)
        return ModelDrafter(self._load, self._draft_runner) if self._draft_runner else LookupDrafter()

    def follow(self, header: Header, body: Tensor) -> None:
        """Run a batch that rank 0 has sent."""
        (self._draft_runner if self._draft_runner and header.is_for_head else self.runner).forward(header, body)
