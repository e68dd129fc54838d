"""What the caller's process and its own workers say to each other, over a private socket pair."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .loaders import ModelSpec, QinferError
from .outputs import FinishReason
from .paging import Window
from .placement import Placement
from .plan import RankPlan
from .sampling_params import SamplingParams


@dataclass(frozen=True, slots=True)
class Load:
    rank: int
    spec: ModelSpec
    placement: Placement
    plan: RankPlan
    vocabularies: tuple[range, ...]  # of every rank


@dataclass(frozen=True, slots=True)
class Errand:
    """Sent in place of `Load`. The work is given a function to report its progress to."""

    work: Callable[[Callable[[int], None]], None]
    threads: int


@dataclass(frozen=True, slots=True)
class Done:
    error: OSError | None = None  # the caller knows better what to advise


@dataclass(frozen=True, slots=True)
class Progress:
    amount: int  # while loading, in bytes


@dataclass(frozen=True, slots=True)
class Loaded:
    weight_bytes: int
    free_bytes: int


@dataclass(frozen=True, slots=True)
class Limits:
    """The second message to a worker: it allocates the cache and starts to serve."""

    pages: Mapping[Window, int]
    step_tokens: int
    sequences: int


@dataclass(frozen=True, slots=True)
class Ready:
    kv_bytes: int


@dataclass(frozen=True, slots=True)
class Sampling:
    params: SamplingParams
    seed: str
    end_tokens: frozenset[int]
    max_length: int  # with the prompt


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling | None  # None asks for the logits of every position of the prompt


@dataclass(frozen=True, slots=True)
class Submit:
    requests: list[Request]


@dataclass(frozen=True, slots=True)
class Abort:
    request_ids: list[int]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    finish_reason: FinishReason | None


@dataclass(frozen=True, slots=True)
class Logits:
    rows: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Overflow:
    """The logits were not finite, so the request has ended."""


Result = Token | Logits | Overflow


@dataclass(frozen=True, slots=True)
class StepDone:
    tokens: int
    prefilled: bool  # False if every token of the step was a decoded one
    seconds: float
    results: dict[int, Result] = field(default_factory=dict)


class OutOfMemoryError(QinferError):
    """For callers that have another way to try."""


@dataclass(frozen=True, slots=True)
class Failed:
    kind: Literal["input", "memory", "killed", "unexpected"]
    message: str

    def as_error(self, rank: int, memory_advice: str) -> QinferError:
        if self.kind == "memory":
            return OutOfMemoryError(f"Out of memory: {self.message}. {memory_advice}")
        if self.kind == "killed":
            return OutOfMemoryError(f"Worker {rank} was killed, perhaps for lack of memory. {memory_advice}")
        if self.kind == "input":
            return QinferError(self.message)
        return QinferError(f"Worker {rank} failed: {self.message}. Set QINFER_DEBUG=1 to see all of its output.")
