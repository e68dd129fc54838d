"""Experts that live in RAM in the C kernels' order, and are sent to the card to multiply many tokens.

A *chunk* is the same matrix of some consecutive experts. It is copied as it is to one of two landing buffers, on a
stream of its own, while the chunk before it is reordered into a third buffer and multiplied there.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .arena import Arena, aligned
from .backend import Backend
from .cpu.backend import CpuBackend
from .cpu.op_watcher import storage_of
from .cpu.panel_matrix import fits_in_panels
from .cuda_driver import PinnedMemory
from .experts import ExpertChunk, Routes
from .fused_weight import FusedWeight
from .reference import TorchBackend
from .reordering import Reordering, learn_reorderings
from .weights import WeightLayout

_LANDINGS = 2
# How many times a chunk's bytes the buffers on the card take.
CHUNK_BUFFERS = _LANDINGS + 1
_HOST = torch.device("cpu")
_ABSENT = FusedWeight(())


@dataclass(frozen=True, slots=True)
class _Unpacking:
    """What the card does with a chunk that has landed. It is shared by the layers whose experts are alike."""

    reorderings: Sequence[tuple[Reordering, Tensor]]  # with the places that `Backend.reorder` takes
    tables: Sequence[tuple[Tensor, slice]]  # of ragged groups, which are only copied from these bytes
    experts: ExpertChunk


class ExpertSender:
    """The buffers and the stream that all of a rank's layers share."""

    def __init__(
        self, weights: Collection[FusedWeight], chunk_bytes: int, backend: Backend, device: torch.device
    ) -> None:
        """`weights` are all that will be sent."""
        self._chunk_bytes, self._backend, self._device = chunk_bytes, backend, device
        self._landings = [torch.empty(chunk_bytes, dtype=torch.uint8, device=device) for _ in range(_LANDINGS)]
        self._arena = Arena([chunk_bytes], device)
        self._ordered, self._turn = self._arena.as_bytes(), 0
        self._reorderings: dict[WeightLayout, list[Reordering]] = {}
        self._unpackings: dict[Hashable, _Unpacking] = {}
        # The card keeps copies of act-order's column orders. Those of one expert's segments share a storage.
        orders = (each.input_order for weight in weights for each in weight.segments if each.input_order is not None)
        self._orders = {storage_of(order): _whole(order).to(device, copy=True) for order in orders}

        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._landed, self._emptied = ([torch.cuda.Event() for _ in self._landings if self._stream] for _ in range(2))
        # This also waits for any earlier kernels that used the landings' memory.
        tensors = (own for each in weights for own in _tensors_of(each))
        self._pinned = PinnedMemory(tensors, device) if self._stream else None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self._landings, self._ordered, *self._orders.values()))

    @property
    def failed_to_pin(self) -> bool:
        """If so, the driver stages each copy, which is slower, and the host waits for it."""
        return self._pinned is not None and not self._pinned.is_pinned

    def join(self, experts: Sequence[FusedWeight]) -> "SentExperts":
        """Group the same weight of every expert. The `cpu` backend must have allocated them in one arena, in order."""
        chunks = []
        for numbers in self._divide(experts):
            own = {number: experts[number] for number in numbers}
            payload = _span([tensor for expert in own.values() for tensor in _tensors_of(expert)])
            chunks.append((payload, self._unpacking(own, len(experts), int(payload.storage_offset()))))
        return SentExperts(self, chunks, experts[0].rows)

    def send(self, payload: Tensor, unpacking: _Unpacking) -> None:
        """Put a chunk's matrices in place, for the work that the current stream is given next."""
        turn = self._turn = (self._turn + 1) % _LANDINGS
        landing = self._landings[turn]
        if self._stream:
            current = torch.cuda.current_stream(self._device)
            # It waits for nothing else, so a layer's first chunks travel during the attention before it.
            self._stream.wait_event(self._emptied[turn])
            with torch.cuda.stream(self._stream):
                landing[: len(payload)].copy_(payload, non_blocking=True)
            self._landed[turn].record(self._stream)
            current.wait_event(self._landed[turn])
        else:
            landing[: len(payload)].copy_(payload)
        for how, places in unpacking.reorderings:
            self._backend.reorder(self._ordered, landing, places, how)
        for table, place in unpacking.tables:
            table.copy_(landing[place].view(table.dtype))
        if self._stream:
            self._emptied[turn].record(current)

    def _divide(self, experts: Sequence[FusedWeight]) -> Iterator[range]:
        first, used = 0, 0
        for number, expert in enumerate(experts):
            size = sum(aligned(tensor.nbytes) for tensor in _tensors_of(expert))
            if used + size > self._chunk_bytes:
                yield range(first, number)
                first, used = number, 0
            used += size
        yield range(first, len(experts))

    def _unpacking(self, experts: dict[int, FusedWeight], count: int, start: int) -> _Unpacking:
        key = (
            count,
            *(
                (
                    number,
                    each.matrix.layout,
                    each.zero_columns,
                    each.input_order,
                    _offset(each.matrix.tensors[0], start),
                )
                for number, expert in experts.items()
                for each in expert.segments
            ),
        )
        if known := self._unpackings.get(key):
            return known
        arena, on_card, tables = self._arena.reused(), [_ABSENT] * count, []
        places: dict[tuple[WeightLayout, int], list[list[int]]] = {}
        for number, expert in experts.items():
            segments = []
            for segment in expert.segments:
                layout, sources = segment.matrix.layout, segment.matrix.tensors
                matrix = self._backend.allocate(layout, arena)
                segments.append(replace(segment, matrix=matrix, input_order=self._on_card(segment.input_order)))
                if not (hows := self._reorderings_of(layout)):
                    continue
                for index, (how, target) in enumerate(zip(hows, matrix.tensors, strict=False)):
                    starts = _offset(target), _offset(sources[how.source], start)
                    places.setdefault((layout, index), []).append([each // how.dtype.itemsize for each in starts])
                if len(sources) > len(hows):
                    first = _offset(sources[-1], start)
                    tables.append((matrix.tensors[-1], slice(first, first + sources[-1].nbytes)))
            on_card[number] = FusedWeight(tuple(segments))
        reorderings = [
            (self._reorderings[layout][index], torch.tensor(own, device=self._device))
            for (layout, index), own in places.items()
        ]
        return self._unpackings.setdefault(key, _Unpacking(reorderings, tables, self._backend.join_chunk(on_card)))

    def _reorderings_of(self, layout: WeightLayout) -> list[Reordering]:
        if layout.rows * layout.columns and layout not in self._reorderings:
            # The probe has more rows than a matrix that is too short for panels.
            host = CpuBackend() if fits_in_panels(layout) else TorchBackend()
            self._reorderings[layout] = learn_reorderings(
                layout,
                lambda probe: host.allocate(probe, _HOST),
                lambda probe: self._backend.allocate(probe, self._device),
                self._device,
            )
        return self._reorderings.get(layout, [])

    def _on_card(self, order: Tensor | None) -> Tensor | None:
        return None if order is None else self._orders[storage_of(order)][order.storage_offset() :][: len(order)]


@dataclass(frozen=True, slots=True)
class SentExperts:
    """The same weight of all of a layer's experts."""

    sender: ExpertSender
    chunks: Sequence[tuple[Tensor, _Unpacking]]
    rows: int
    # A graph could not record the waits for earlier steps' events.
    waits_for_host = True

    def multiply(self, x: Tensor, routes: Routes, wide: bool = False) -> Tensor:
        result = x.new_empty(routes.chosen.numel(), self.rows, dtype=torch.float32 if wide else x.dtype)
        for payload, unpacking in self.chunks:
            self.sender.send(payload, unpacking)
            unpacking.experts.multiply_into(result, x, routes)
        return result


def _tensors_of(expert: FusedWeight) -> list[Tensor]:
    return [tensor for segment in expert.segments for tensor in segment.matrix.tensors if tensor.nbytes]


def _offset(tensor: Tensor, start: int = 0) -> int:
    """Return where a tensor lies in its arena, in bytes from `start`."""
    return int(tensor.storage_offset()) * tensor.itemsize - start


def _span(tensors: Sequence[Tensor]) -> Tensor:
    """Return the bytes of an arena from the first of these tensors to the last."""
    if not tensors:
        return torch.empty(0, dtype=torch.uint8, device=_HOST)
    return _whole(tensors[0], torch.uint8)[_offset(tensors[0]) : _offset(tensors[-1]) + tensors[-1].nbytes]


def _whole(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())
