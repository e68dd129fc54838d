"""The messages between the engine client and the workers."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..loaders import ModelSpec, OutOfMemoryError, Pool, QinferError
from ..outputs import FinishReason
from ..planning.drafts import LONGEST_DRAFT
from ..planning.placement import Placement
from ..planning.ranks import RankPlan
from ..sampling_params import SamplingParams
from .link_faults import LinkError


class Link(Protocol):
    """A worker's connection to the engine client."""

    def send(self, message: object, /) -> None: ...

    def recv(self) -> Any: ...

    def poll(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Load:
    rank: int
    placement: Placement
    plan: RankPlan
    vocabularies: tuple[range, ...]  # of the first stage's ranks
    # True if any rank does. NCCL needs all ranks to agree on which all-reduces are captured in a graph.
    offloads_embedding: bool
    offloads_layers: bool
    has_prediction_head: bool = False  # the first stage does, and so needs the final state of every token

    @classmethod
    def for_each(cls, placement: Placement, plans: Sequence[RankPlan]) -> list[Self]:
        vocabularies = tuple(plan.shard.vocabulary for plan in plans[: placement.tp_size])
        offloads = any(plan.offload.embedding_bytes for plan in plans), any(plan.offload.layer_bytes for plan in plans)
        has_head = bool(plans[0].draft and plans[0].draft.model.predicts)
        return [cls(rank, placement, plan, vocabularies, *offloads, has_head) for rank, plan in enumerate(plans)]

    @property
    def draft(self) -> "Load | None":
        """What this rank runs of a prediction head, or of a draft model, which has rank 0 to itself."""
        if not (plan := self.plan.draft):
            return None
        if self.has_prediction_head:
            return replace(self, plan=plan, offloads_layers=False)
        return Load.for_each(replace(self.placement, rank_devices=self.placement.rank_devices[:1], pp_size=1), [plan])[
            0
        ]

    @property
    def spec(self) -> ModelSpec:
        return self.plan.model.spec

    @property
    def device(self) -> torch.device:
        return self.placement.rank_devices[self.rank].device


@dataclass(frozen=True, slots=True)
class WorkerJob:
    """A one-off job, sent in place of `Load`. `work` is called with a function that reports progress."""

    work: Callable[[Callable[[int], None]], object]
    threads: int


@dataclass(frozen=True, slots=True)
class Done:
    result: object = None
    error: OSError | None = None  # the caller knows better what to advise


@dataclass(frozen=True, slots=True)
class Progress:
    amount: int  # while loading, in bytes


@dataclass(frozen=True, slots=True)
class Loaded:
    weight_bytes: int
    offloaded_bytes: int
    free_bytes: int
    has_unpinned_experts: bool = False


@dataclass(frozen=True, slots=True)
class Limits:
    """The second message to a worker, on which it allocates the KV cache and starts to serve."""

    pages: Mapping[Pool, int]
    step_tokens: int
    sequences: int
    context: int = 0  # the longest that a sequence may get, for the warm-up
    verified_rows: int = 0  # the most tokens in a step with drafts, or 0 if there are no drafts
    overlaps: bool = False  # launch a decoding step before the last one's tokens have reached the host
    longest_draft: int = LONGEST_DRAFT

    @property
    def decoded_rows(self) -> int:
        """The most tokens in a step that has no prompt."""
        return max(min(self.sequences, self.step_tokens), self.verified_rows)


@dataclass(frozen=True, slots=True)
class Ready:
    kv_bytes: int


@dataclass(frozen=True, slots=True)
class Sampling:
    params: SamplingParams
    seed: str
    end_tokens: frozenset[int]
    max_length: int  # with the prompt
    is_repeatable: bool = True  # it is greedy or has the user's seed, so that another run must give the same tokens


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: Sequence[int]
    sampling: Sampling | None  # None asks for the logits of every position of the prompt


@dataclass(frozen=True, slots=True)
class Submit:
    requests: list[Request]


@dataclass(frozen=True, slots=True)
class Abort:
    request_ids: list[int]


@dataclass(frozen=True, slots=True)
class Score:
    """The log-probabilities at one position: of the token that is there, and of the likeliest ones."""

    token: int
    logprob: float
    rank: int  # from 1
    packed_top: bytes  # a list of tuples would take 15 times the memory, and a request may have 100,000 scores

    @classmethod
    def of(cls, token: int, logprob: float, rank: int, top: Iterable[tuple[int, float]]) -> Self:
        return cls(token, logprob, rank, b"".join(struct.pack("if", *each) for each in top))

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(struct.iter_unpack("if", self.packed_top))


@dataclass(frozen=True, slots=True)
class Token:
    id: int | None  # None if there was no room for one
    finish_reason: FinishReason | None
    score: Score | None = None
    prompt_scores: Sequence[Score] = ()  # with the first token, for every token of the prompt but its first
    reused_tokens: int = 0  # prompt tokens that were found in the prefix cache


@dataclass(frozen=True, slots=True)
class Logits:
    rows: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Overflow:
    """The logits were not finite, so the request has ended."""


@dataclass(frozen=True, slots=True)
class DeadEnd:
    """The request's settings allow no further token, so it has ended."""

    message: str


Result = Token | Logits | Overflow | DeadEnd


@dataclass(frozen=True, slots=True)
class StepDone:
    tokens: int  # without the rejected ones of drafts
    prefilled: bool  # False if every token of the step was a decoded one
    seconds: float
    results: list[tuple[int, Result]] = field(default_factory=list)  # each with its request's id
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True, slots=True)
class Occupancy:
    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    pages: int = 0
    preemptions: int = 0  # so far


@dataclass(frozen=True, slots=True)
class Failed:
    kind: Literal["input", "memory", "killed", "link", "unexpected"]
    message: str

    def as_error(self, rank: int, memory_advice: str) -> QinferError:
        if self.kind == "memory":
            return OutOfMemoryError(f"Out of memory: {self.message}. {memory_advice}")
        if self.kind == "killed":
            return OutOfMemoryError(f"Worker {rank} was killed, perhaps for lack of memory. {memory_advice}")
        if self.kind == "link":
            return LinkError(self.message)
        if self.kind == "input":
            return QinferError(self.message)
        return QinferError(f"Worker {rank} failed: {self.message}. Set QINFER_DEBUG=1 to see all of its output.")
