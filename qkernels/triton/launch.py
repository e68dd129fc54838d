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
    name: str
    arch: int  # 86 for sm_86; 0 for the interpreter, and for cards that are not NVIDIA's
    processors: int

    @property
    def interpreted(self) -> bool:
        return self is _INTERPRETER

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """On a T4, `tl.dot` does not use them."""
        return dtype != torch.float32 and not self.interpreted and not 0 < self.arch < 80


_INTERPRETER = Target("interpreter", 0, 1)


def target_of(device: torch.device) -> Target:
    return _INTERPRETER if INTERPRETED else _card(device)


@functools.cache
def _card(device: torch.device) -> Target:
    driver = triton.runtime.driver.active
    with _made_current(device):
        target = driver.get_current_target()
        processors = driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"sm_{target.arch}"
    return Target(name, target.arch if target.backend == "cuda" else 0, processors)


def launch(kernel: Any, grid: tuple[int, ...], output: torch.Tensor, /, *args: object, **options: object) -> None:
    """Run a kernel whose first argument is `output`, on that tensor's device."""
    # Triton launches on the current device, wherever the tensors are.
    with _made_current(output.device):
        # Asked for, since the default differs between versions of Triton.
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
