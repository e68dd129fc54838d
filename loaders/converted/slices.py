"""A tensor whose rows, or whose columns, are spread over the files of several ranks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..stored import StoredTensor
from .checked_file import RESTORE, CheckedFile
from .manifest import parse_span, span_text

_SLICE_NAME = re.compile(r"(.+)\[(\d{1,10}:\d{1,10}),(\d{1,10}:\d{1,10})\]")


def slice_name(name: str, rows: range, columns: range) -> str:
    return f"{name}[{span_text(rows)},{span_text(columns)}]"


@dataclass(frozen=True, slots=True)
class Slice:
    tensor: StoredTensor
    file: CheckedFile
    spans: tuple[range, ...]  # its place in the whole, for each axis

    @classmethod
    def named(cls, tensor: StoredTensor, file: CheckedFile) -> tuple[str, Self]:
        """Parse a stored tensor's name. Return the name of the whole tensor, and the slice."""
        match = _SLICE_NAME.fullmatch(tensor.name)
        spans = tuple(map(parse_span, match.groups()[1:]) if match else map(range, tensor.shape))
        if tuple(map(len, spans)) != tensor.shape or not spans:
            raise tensor.error("does not have the shape that its name says", RESTORE)
        return match[1] if match else tensor.name, cls(replace(tensor, known_finite=True), file, spans)

    def read(self, spans: Sequence[range]) -> Tensor:
        self.file.verify()
        rows, *columns = (
            range(s.start - own.start, s.stop - own.start) for s, own in zip(spans, self.spans, strict=True)
        )
        return self.tensor.read_window(rows, *columns) if len(columns) == 1 else self.tensor.read_rows(rows)


@dataclass(frozen=True, slots=True, kw_only=True)
class SlicedTensor(StoredTensor):
    """A tensor assembled from slices. Where they overlap, it reads from the rank nearest to `home`."""

    slices: tuple[Slice, ...]
    axis: int
    home: float = 0

    @classmethod
    def of(cls, name: str, slices: Sequence[Slice]) -> Self:
        first = slices[0].tensor
        if any((s.tensor.type_name, len(s.spans)) != (first.type_name, len(first.shape)) for s in slices):
            raise first.error("has slices of different types", RESTORE)
        shape = tuple(max(each.spans[axis].stop for each in slices) for axis in range(len(first.shape)))
        split_axes = {axis for each in slices for axis, span in enumerate(each.spans) if len(span) < shape[axis]}
        axis, covered = max(split_axes, default=0), 0
        for span in sorted((each.spans[axis] for each in slices), key=lambda span: span.start):
            covered = max(covered, span.stop) if span.start <= covered else covered
        if len(split_axes) > 1 or covered < shape[axis]:
            raise first.error("has slices that do not add up to a whole", RESTORE)
        return cls(name, first.path, first.type_name, shape, 0, slices=tuple(slices), axis=axis)

    def read_rows(self, rows: range) -> Tensor:
        return self._gather([rows, *map(range, self.shape[1:])])

    def read_window(self, rows: range, columns: range) -> Tensor:
        return self._gather([rows, columns])

    def _gather(self, spans: list[range]) -> Tensor:
        axis, parts = self.axis, []
        at, end = spans[axis].start, spans[axis].stop
        while at < end:
            holders = (each for each in self.slices if at in each.spans[axis])
            nearest = min(holders, key=lambda each: abs((each.file.rank or 0) - self.home))
            spans[axis] = range(at, min(nearest.spans[axis].stop, end))
            parts.append(nearest.read(spans))
            at = spans[axis].stop
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
