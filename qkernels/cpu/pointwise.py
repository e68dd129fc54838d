"""Turns PyTorch's simplest calls into calls of c/pointwise.h, so that a replay need not return to Python for them.

Such a call takes a few microseconds, but several times as long once a layer's weights have swept the interpreter out
of the processor's caches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .library import FLOAT_TYPES, Argument
from .op_watcher import storage_of

_AXES = 3


class _Sum(NamedTuple):
    """target = addend + left * right, or the sigmoid of that. Adding -0.0 changes no number, not even a zero."""

    target: Tensor
    addend: Tensor | float = -0.0
    left: Tensor | float = -0.0
    right: Tensor | float = 1.0
    takes_sigmoid: bool = False


def _concatenation(result: Tensor, tensors: list[Tensor], dim: int = 0) -> list[_Sum]:
    return list(map(_Sum, result.split([each.shape[dim] for each in tensors], dim), tensors))


def _padding(result: Tensor, x: Tensor, pad: tuple[int, ...], mode: str = "constant", value: Any = None) -> list[_Sum]:
    if len(pad) != 2 or min(pad) < 0 or mode != "constant":
        return []
    return [_Sum(result, value or 0.0), _Sum(result.narrow(-1, pad[0], x.shape[-1]), x)]


# Each takes a call's result and then its arguments. A call with other arguments than these stays with PyTorch.
_RULES: dict[object, Callable[..., list[_Sum]]] = {
    **dict.fromkeys((Tensor.to, Tensor.float, Tensor.contiguous), lambda result, x, *_, **__: [_Sum(result, x)]),
    **dict.fromkeys((Tensor.mul, Tensor.mul_), lambda result, x, other: [_Sum(result, left=x, right=other)]),
    **dict.fromkeys((Tensor.sigmoid, Tensor.sigmoid_), lambda result, x: [_Sum(result, x, takes_sigmoid=True)]),
    # PyTorch rounds a number that is added, and `alpha`, to the tensor's type.
    Tensor.add_: lambda result, x, other: [_Sum(result, x, other)] if isinstance(other, Tensor) else [],
    Tensor.addcmul_: lambda result, x, left, right: [_Sum(result, x, left, right)],
    Tensor.copy_: lambda result, x, source: [_Sum(result, source)],
    torch.cat: _concatenation,
    torch.nn.functional.pad: _padding,
}


def pointwise_calls(function: object, result: Any, arguments: Any, options: Any) -> list[tuple[Argument, ...]]:
    """Return the fields of the kernel's calls that write this call's result again, or none if it cannot."""
    try:
        sums = _RULES[function](result, *arguments, **options)
    except (KeyError, TypeError, IndexError):
        return []
    return list(map(_fields, sums)) if all(map(_is_supported, sums)) else []


def addition(target: Tensor, other: Tensor) -> tuple[Argument, ...]:
    """Return the fields of the call that adds one matrix of floats to another, which it must not overlap."""
    return _fields(_Sum(target, target, other))


def span_of(tensor: Tensor) -> Tensor:
    """Return a contiguous view from the tensor's first element to its last, with whatever lies between them."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])


def _is_supported(each: _Sum) -> bool:
    target, operands = each.target, [operand for operand in each[1:4] if not isinstance(operand, int | float)]
    return (
        all(
            isinstance(tensor, Tensor) and tensor.dtype in FLOAT_TYPES and tensor.is_cpu
            for tensor in (target, *operands)
        )
        and all(0 < tensor.dim() <= target.dim() <= _AXES for tensor in (target, *operands))
        and all(tensor.shape[-1] == 1 or tensor.stride(-1) == 1 for tensor in (target, *operands))
        and all(tensor is target or storage_of(tensor) != storage_of(target) for tensor in operands)
    )


def _fields(each: _Sum) -> tuple[Argument, ...]:
    shape = (1,) * (_AXES - each.target.dim()) + tuple(each.target.shape)
    fields: list[Argument] = [*shape, each.takes_sigmoid]
    for operand in each[:4]:
        if isinstance(operand, Tensor):
            fields += (span_of(operand), *operand.expand(shape).stride(), 0.0)
        else:
            fields += (None, *[0] * _AXES, float(operand))
    return tuple(fields)
