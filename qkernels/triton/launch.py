"""The one way in which kernels are launched, and what they need to know of the card."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


@dataclass(frozen=True, slots=True)
class Target:
    interpreted: bool
    ptx: bool  # inline PTX can be used
    tensor_cores: bool  # `tl.dot` on 16-bit operands uses them; on a T4 it does not


def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(interpreted=True, ptx=False, tensor_cores=False)
    return _card(device)


@functools.cache
def _card(device: torch.device) -> Target:
    with _made_current(device):
        target = triton.runtime.driver.active.get_current_target()
    nvidia = target.backend == "cuda"
    return Target(interpreted=False, ptx=nvidia, tensor_cores=not nvidia or target.arch >= 80)


def launch(kernel: Any, grid: tuple[int, ...], output: torch.Tensor, /, *args: object, **options: object) -> None:
    """Run a kernel whose first argument is `output`, on that tensor's device."""
    # Triton launches on the current device, wherever the tensors are.
    with _made_current(output.device):
        kernel[grid](output, *args, enable_fp_fusion=True, **options)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _repair_interpreted_loops() -> None:
    """With NumPy 2.4, the interpreter of Triton 3.6 cannot loop to a bound that is known only at run time."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


if INTERPRETED and triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
    _repair_interpreted_loops()
