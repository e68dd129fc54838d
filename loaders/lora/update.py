"""What an adapter does to some rows of one matrix."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from ..stored import StoredTensor


class RecentTensors:
    """Keeps the last two tensors that were read whole, which are those of the layer that is being loaded."""

    def __init__(self) -> None:
        self._values: dict[StoredTensor, Tensor] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def read(self, tensor: StoredTensor) -> Tensor:
        if (values := self._values.get(tensor)) is None:
            values = tensor.read()
            self._values = dict([*self._values.items()][-1:]) | {tensor: values}
        return values


@dataclass(frozen=True, slots=True)
class LowRank:
    """scale * B @ A, where A is [rank, columns] and B [rows, rank].

    Stacked experts share two tensors: an expert has a run of A's rows, and every nth column of B. If `transposed`, the
    product is stored for the transposed matrix, as it is for an embedding.
    """

    a: StoredTensor
    b: StoredTensor
    scale: float
    transposed: bool = False
    expert: int = 0
    experts: int = 1
    recent: RecentTensors = field(default_factory=RecentTensors, compare=False, repr=False)

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.b.shape[0], self.a.shape[1]
        return (columns, rows) if self.transposed else (rows, columns)

    def read_a(self) -> Tensor:
        return (self._stored_b(range(self.b.shape[0])).T if self.transposed else self._stored_a()).double()

    def read_b(self, rows: range) -> Tensor:
        """Return these rows, scaled. They may have a step."""
        span = range(rows.start, rows[-1] + 1)
        values = self._stored_a(span).T if self.transposed else self._stored_b(span)
        return values[:: rows.step].double() * self.scale

    def _stored_a(self, columns: range | None = None) -> Tensor:
        if columns is not None and self.experts == 1:
            return self.a.read_columns(columns)  # an embedding's is as wide as the vocabulary
        own = self.a.read_rows(range(self.expert * self.rank, (self.expert + 1) * self.rank))
        return own if columns is None else own[:, columns.start : columns.stop]

    def _stored_b(self, rows: range) -> Tensor:
        if self.experts == 1:
            return self.b.read_rows(rows)
        return self.recent.read(self.b)[rows.start : rows.stop, self.expert :: self.experts]


@dataclass(frozen=True, slots=True)
class Update:
    """The change to one part, or to a table. Its steps apply in the order of the fields."""

    rows: range  # the part's, in the adapter's tensors
    weight: StoredTensor | None = None  # in place of the base's
    tokens: tuple[tuple[int, ...], StoredTensor] | None = None  # some rows of a table, and their new values
    low_rank: LowRank | None = None
    magnitudes: StoredTensor | None = None  # DoRA's length for each row

    def own_rows(self, rows: range) -> range:
        return self.rows[rows.start : rows.stop]
