"""Records a step's calls and replays them: the CPU's counterpart of a CUDA graph."""

import ctypes
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..backend import Step
from .library import Argument, Library, pack
from .op_watcher import OpWatcher, ReplayError, storage_of
from .pointwise import pointwise_calls

# These only allocate, so there is nothing to repeat.
_UNINITIALIZED = ("empty", "new_empty", "empty_like")
# These expose a tensor's values without dispatching an operator.
_HOST_ACCESS = ("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_")


class KernelLauncher:
    """Launches kernels and allocates their results, and adds both to the graph that is being recorded, if any."""

    def __init__(self, library: Library) -> None:
        self.library = library
        # Read once, so that a recorded step divides its work as an eager one does.
        self.threads = torch.get_num_threads()
        self._graph: CpuGraph | None = None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._graph.empty(shape, dtype) if self._graph else torch.empty(shape, dtype=dtype, device="cpu")

    def __call__(self, name: str, *arguments: Argument) -> None:
        self.library.call(name, *arguments)
        if self._graph:
            self._graph.add_kernel(name, arguments)

    def capture(self, step: Step) -> Step:
        graph = self._graph = CpuGraph(self.library)
        try:
            with graph.watcher, graph:
                step()
        finally:
            self._graph = None
        return graph.finish()


class CpuGraph(TorchFunctionMode):
    """A recorded step. Its kernels are replayed from C, on the same addresses.

    A PyTorch call between them is made again if it writes to a tensor or returns a new one, which is then copied to
    the recorded address. The simplest such calls become kernels, and views need no replay. A call that cannot be
    repeated raises `ReplayError`.
    """

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.watcher = OpWatcher()
        self._library = library
        self._entries: list[tuple[Any, ctypes.Array[ctypes.c_char]] | Step] = []
        self._buffers: dict[int, Tensor] = {}  # the graph's own memory, by address
        self._borrowed: list[Argument] = []  # keeps the kernels' other arguments alive
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._steps: list[Step] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate from the graph's own buffers. A buffer is reused once the step has dropped every view of it."""
        # The allocation itself is not part of the step.
        with torch._C.DisableTorchFunction(), self.watcher.call():
            if not (size := math.prod(shape) * dtype.itemsize):
                return torch.empty(shape, dtype=dtype, device="cpu")
            spare = self._spare[size]
            buffer = spare.pop() if spare else torch.empty(size, dtype=torch.uint8, device="cpu")
            self._buffers[buffer.data_ptr()] = buffer
            loan = buffer.numpy()[:]
            weakref.finalize(loan, spare.append, buffer)
            return torch.frombuffer(loan, dtype=dtype).view(shape)

    def add_kernel(self, name: str, arguments: tuple[Argument, ...]) -> None:
        self._borrowed += (
            each for each in arguments if not isinstance(each, Tensor) or storage_of(each) not in self._buffers
        )
        self._entries.append((self._library.kernel(name), ctypes.create_string_buffer(pack(arguments))))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, function.__name__
        with self.watcher.call() as effects:
            result = function(*arguments, **options)
        given = {storage_of(each) for each in tree_leaves([arguments, options]) if isinstance(each, Tensor)}

        def is_new(value: object) -> bool:
            return isinstance(value, Tensor) and storage_of(value) not in given

        if name == "__set__" or effects.reshaped & given:
            raise ReplayError(name, "it changes a tensor's shape or memory in place. Make a view or a copy instead")
        has_new_results = any(map(is_new, tree_leaves(result)))
        if not (has_new_results or effects.writes):
            if effects.reads_on_host or name in _HOST_ACCESS:
                raise ReplayError(name, "it hands a tensor's values to Python, and a replay does not run that code")
            return result
        with self.watcher.call():
            result = tree_map_only(is_new, lambda each: self.empty(each.shape, each.dtype).copy_(each), result)
            if kernel_calls := pointwise_calls(function, result, arguments, options):
                for fields in kernel_calls:
                    self.add_kernel("pointwise", fields)
            elif name not in _UNINITIALIZED:
                call = partial(function, *self._aliases(arguments), **self._aliases(options))
                self._entries.append(partial(_copy_results, call, self._aliases(result)) if has_new_results else call)
        return result

    def _aliases(self, tree: Any) -> Any:
        """Return tensors over the same memory that do not keep it from being reused by the next layer."""

        def alias(tensor: Tensor) -> Tensor:
            if (buffer := self._buffers.get(storage_of(tensor))) is None:
                return tensor
            return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        return tree_map_only(Tensor, alias, tree)

    def finish(self) -> Step:
        for are_kernels, group in itertools.groupby(self._entries, lambda entry: isinstance(entry, tuple)):
            entries: list[Any] = list(group)
            if are_kernels:
                addresses = [ctypes.cast(each, ctypes.c_void_p).value for entry in entries for each in entry]
                calls = (ctypes.c_void_p * len(addresses))(*addresses)
                entries = [partial(self._library.functions.replay, calls, len(entries))]
            self._steps += entries
        return self._replay

    def _replay(self) -> None:
        for step in self._steps:
            step()


def _copy_results(call: Callable[[], Any], results: Any) -> None:
    if isinstance(results, Tensor):
        results.copy_(call())
    else:
        _copy_nested(call(), results)


def _copy_nested(new: Any, results: Any) -> None:
    if isinstance(results, Tensor):
        results.copy_(new)
    elif isinstance(results, tuple | list):
        for source, target in zip(new, results, strict=True):
            _copy_nested(source, target)
