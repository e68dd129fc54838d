"""A card that is only pretended, to find code that mixes the host's tensors with a card's.

A tensor that is sent to "cuda" stays in host memory, but its storage is tagged, and it says that it is on the card.
Operations pass the tag on, and refuse the mixes that CUDA refuses. Pinning only copies, and there are no streams.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
_ANSWERS_ON_CARD = {Tensor.device.__get__: CARD, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class MixedDevicesError(AssertionError):
    pass


@contextmanager
def pretend_gpu():
    """For this thread. As in a worker there is no autograd, so operations arrive whole, and not as their parts."""
    with (
        mock.patch.multiple(torch.cuda, device=lambda device: nullcontext(), set_device=lambda device: None),
        torch.inference_mode(),
        _Moves(),
        _Operations(),
    ):
        yield CARD


@contextmanager
def checked_launches():
    """Inside `pretend_gpu`, let Triton's interpreter run kernels, but only on tensors that are on the card."""
    from triton.runtime.interpreter import GridExecutor

    def run(self, *arguments, interpret=GridExecutor.__call__, **options):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if not all(map(_is_on_card, _tensors(arguments))):
                raise MixedDevicesError(f"the kernel {self.fn.__name__} was given a tensor of the host")
            return interpret(self, *arguments, **options)

    with mock.patch.object(GridExecutor, "__call__", run):
        yield


class _Moves(TorchFunctionMode):
    """Sees the calls that name a device, or ask for one."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in _ANSWERS_ON_CARD and _is_on_card(arguments[0]):
            return _ANSWERS_ON_CARD[function]
        if function in (Tensor.numpy, Tensor.__array__) and _is_on_card(arguments[0]):
            raise MixedDevicesError("NumPy was given a tensor of the card")
        if function in (Tensor.cpu, Tensor.cuda):
            return _moved(arguments[0], HOST if function is Tensor.cpu else CARD)
        if function is Tensor.pin_memory:
            return arguments[0].clone()
        if function is Tensor.to:
            return _moved(*arguments, **options)
        device = options.get("device")
        if device is None or torch.device(device).type == "meta":
            return function(*arguments, **options)
        return _tagged(function(*arguments, **options | {"device": HOST}), torch.device(device).type == "cuda")


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, operands = operation.overloadpacket.__name__, _tensors([arguments, options])
        if name == "copy_" or not any(map(_is_on_card, operands)):
            return operation(*arguments, **options or {})
        # A card takes numbers from the host, and indices too.
        if name in _INDEXING:
            operands = _tensors([arguments[0], *arguments[2:]])
        if strays := [each for each in operands if each.ndim and not _is_on_card(each)]:
            raise MixedDevicesError(f"{operation} mixes the card with a {list(strays[0].shape)} tensor of the host")
        result = operation(*arguments, **options or {})
        for tensor in _tensors(result):
            _tagged(tensor, True)
        return result


def _moved(tensor, *arguments, copy=False, **options):
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    if arguments and torch.is_tensor(arguments[0]):
        to_card = _is_on_card(arguments[0])
    else:
        to_card = _is_on_card(tensor) if device is None else device.type == "cuda"
    return _tagged(tensor.to(dtype or tensor.dtype, copy=copy or to_card != _is_on_card(tensor)), to_card)


def _tensors(tree):
    return list(filter(torch.is_tensor, tree_leaves(tree)))


def _is_on_card(tensor):
    return getattr(tensor.untyped_storage(), "is_on_card", False)


def _tagged(tensor, is_on_card):
    """PyTorch keeps a storage's Python object for as long as any view of it lives."""
    tensor.untyped_storage().is_on_card = is_on_card
    return tensor
