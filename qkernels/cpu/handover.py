"""Lets a card's stream hand work to the C kernels and go on with their result, while Python waits for neither."""

import ctypes
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..arena import Arena
from ..cuda_driver import PinnedMemory, launch_host_function
from .backend import CpuBackend
from .graph import KernelLauncher
from .library import Argument, Library, pack
from .op_watcher import OpWatcher, ReplayError, storage_of
from .pointwise import addition

_HOST = torch.device("cpu")
# A job's work, and the shapes and types of its inputs.
_Key = tuple[Callable[..., Tensor], Hashable]
# What an arena does to give out a tensor.
_ALLOCATING = ("empty", "new_empty", "set_")


class _Recorder(KernelLauncher):
    """Lists the kernels' calls without making them, and allocates their results in an arena."""

    def __init__(self, library: Library, arena: Arena) -> None:
        super().__init__(library)
        self.arena, self.calls = arena, list[tuple[int, bytes]]()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.arena.empty(shape, dtype)

    def __call__(self, name: str, *arguments: Argument) -> None:
        self.calls.append((_address_of(self.library.kernel(name)), pack(arguments)))


class _OnlyKernels(OpWatcher):
    """Makes a kernel of `add_`, and refuses any other operator that touches values, which are not there yet."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.add_.Tensor and not kwargs:
            self._recorder("pointwise", *addition(*args))
            return args[0]
        if func.overloadpacket.__name__ in _ALLOCATING:
            return func(*args, **(kwargs or {}))
        # Some that count as views, such as `to`, may make a copy.
        if func.is_view and storage_of(result := func(*args, **(kwargs or {}))) == storage_of(args[0]):
            return result
        raise ReplayError(str(func), "a host function can call nothing but the C kernels")


class _RecordingBackend(CpuBackend):
    def __init__(self, recorder: _Recorder) -> None:
        self._launcher = recorder


@dataclass(frozen=True, slots=True)
class Job:
    inbox: Tensor  # the bytes of all the inputs
    calls: ctypes.Array[ctypes.c_char]  # a `HostJob` of c/runtime.c, followed by the arguments of its calls
    outbox: Tensor


class Handover:
    """The stream copies the inputs to pinned memory, calls the kernels as a host function, and copies the result back.

    A CUDA graph can record all three. Every job uses the same memory, which is safe since one stream runs them in turn.
    With the CPU as the device, the same calls are made at once.
    """

    def __init__(self, nbytes: int, threads: int, device: torch.device, library: Library | None = None) -> None:
        self._library, self._device = library or Library(), device
        self._arena = Arena([nbytes], _HOST)
        self._recorder = _Recorder(self._library, self._arena)
        # What `run` is given must compute with this.
        self.backend: CpuBackend = _RecordingBackend(self._recorder)
        # A stream or a graph may still hold the address of any job, so none is ever dropped.
        self.jobs: dict[_Key, Job] = {}
        # Each job ends by adding one to this, which `progress` clears long before a float stops counting.
        self._ended, self._progress = torch.zeros(1, device=_HOST), 0
        self._count_end = addition(self._ended, torch.ones(1, device=_HOST))

        functions = self._library.functions
        self._function, self._crew = _address_of(functions.run_host_job), functions.start_crew(threads)
        if not self._crew:
            raise MemoryError
        self._pinned = PinnedMemory([self._arena.as_bytes()], device) if device.type == "cuda" else None
        weakref.finalize(self, _dismiss, self._library, self._crew, self.jobs, device).atexit = False
        if self._pinned and not self._pinned.is_pinned:
            raise MemoryError

    @property
    def nbytes(self) -> int:
        return self._arena.as_bytes().nbytes

    def progress(self) -> int:
        """Return a number that has grown if a job has ended since the last call. Another thread may ask."""
        if (ended := self._ended.numpy()).any():
            ended.fill(0)
            self._progress += 1
        return self._progress

    def run(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return what `work` gives for copies of these contiguous tensors, of which the widest types come first.

        `work` is called only once for inputs of each shape, to record its kernels. So it must keep alive all
        else that they read.
        """
        key = work, tuple((each.shape, each.dtype) for each in inputs)
        job = self.jobs.get(key) or self.jobs.setdefault(key, self._record(work, inputs))
        job.inbox.copy_(as_message(*inputs), non_blocking=True)
        if self._pinned:
            launch_host_function(self._function, ctypes.addressof(job.calls), self._device)
        else:
            self.compute(job)
        return job.outbox.to(self._device, non_blocking=True, copy=True)

    def compute(self, job: Job) -> None:
        """Call the host function from this thread, on whatever is in the job's inbox."""
        self._library.functions.run_host_job(job.calls)

    def _record(self, work: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Job:
        recorder, sizes = self._recorder, [each.nbytes for each in inputs]
        recorder.arena, recorder.calls = self._arena.reused(), []
        inbox = recorder.empty([sum(sizes)], torch.uint8)
        parts = zip(inbox.split_with_sizes(sizes), inputs, strict=True)
        copies = [part.view(each.dtype).view(each.shape) for part, each in parts]
        with _OnlyKernels(recorder):
            outbox = work(*copies)
        recorder("pointwise", *self._count_end)
        return Job(inbox, _host_job(self._crew, recorder.calls), outbox)


def as_message(*tensors: Tensor) -> Tensor:
    """Join the tensors' bytes, since a copy to the host takes several times as long to start as a kernel does."""
    return torch.cat([each.view(-1).view(torch.uint8) for each in tensors])


def _host_job(crew: int, calls: Sequence[tuple[int, bytes]]) -> ctypes.Array[ctypes.c_char]:
    header, arguments = struct.Struct(f"Qq{2 * len(calls)}Q"), b"".join(own for _, own in calls)
    job, fields = ctypes.create_string_buffer(bytes(header.size) + arguments), list[int]()
    address = ctypes.addressof(job) + header.size
    for kernel, own in calls:
        fields += (kernel, address)
        address += len(own)
    header.pack_into(job, 0, crew, len(calls), *fields)
    return job


def _dismiss(library: Library, crew: int, jobs: dict[_Key, Job], device: torch.device) -> None:
    """Wait for the jobs that the stream has yet to run, and then let go of them and of the threads."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    jobs.clear()
    library.functions.dismiss_crew(crew)


def _address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
