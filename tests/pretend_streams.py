"""CUDA's streams, events, graphs and host functions for the pretended card, to find work that is ordered only by luck.

Inside `deferred`, kernels, copies and host functions are queued and not run. They run at the next synchronization, in
the most awkward order that the events allow. Nothing else may touch the card's values meanwhile.
"""

import ctypes
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qkernels import cuda_driver

# Its calls keep Python's lock, so a host function that needed the lock would never end.
_LIBC = ctypes.PyDLL(None)
_HARMLESS = {"__get__", "__len__", "__getitem__", "view", "narrow", "contiguous", "new_empty", "empty", "numel"}
_HARMLESS |= {"split_with_sizes", "set_", "stride", "data_ptr", "is_contiguous", "untyped_storage", "get_device"}


class Streams:
    """With `copies_lead`, any second stream runs as early as it may. Otherwise it runs as late as it may."""

    def __init__(self, copies_lead=True, pinnable_bytes=1 << 40):
        self._copies_lead, self._pinnable_bytes = copies_lead, pinnable_bytes
        self._all, self.pinned, self.host_calls = [], {}, 0
        self.current = _Stream(self._all)

    @contextmanager
    def installed(self):
        driver = SimpleNamespace(
            cuLaunchHostFunc=self._launch_host_function,
            cuMemHostRegister_v2=self._register,
            cuMemHostUnregister=self.pinned.pop,
        )
        functions = {
            "Stream": lambda device: _Stream(self._all),
            "Event": _Event,
            "current_stream": lambda device: self.current,
            "stream": partial(mock.patch.object, self, "current"),
            "synchronize": self.synchronize,
        }
        with (
            mock.patch.multiple(torch.cuda, **functions),
            mock.patch.object(cuda_driver, "_driver", return_value=driver),
        ):
            yield self

    @contextmanager
    def deferred(self):
        from triton.runtime.interpreter import GridExecutor

        def launch(kernel, *arguments, run=GridExecutor.__call__, **options):
            self.current.work.append(partial(run, kernel, *arguments, **options))

        with mock.patch.object(GridExecutor, "__call__", launch), _Deferring(self):
            yield

    def capture(self, step):
        """Return a function that queues the step's work again, on the same memory and without its Python."""
        self.synchronize()
        with self.deferred():
            step()
        work, *others = (list(stream.work) for stream in self._all)
        assert all(map(callable, work)), "a graph cannot wait for an event from outside it"
        assert not any(others)
        self.current.work.clear()
        return partial(self.current.work.extend, work)

    def synchronize(self, device=None):
        while any(stream.work for stream in self._all):
            assert any(stream.advance() for stream in self._all[:: -1 if self._copies_lead else 1]), "a deadlock"

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start <= size - tensor.nbytes for start, size in self.pinned.items())

    def _register(self, address, nbytes, flags):
        assert address not in self.pinned
        if sum(self.pinned.values()) + nbytes > self._pinnable_bytes:
            return 2  # CUDA_ERROR_OUT_OF_MEMORY
        self.pinned[address] = nbytes
        return 0

    def _launch_host_function(self, handle, function, argument):
        def call_on_another_thread():
            thread, self.host_calls = ctypes.c_void_p(), self.host_calls + 1
            assert not _LIBC.pthread_create(ctypes.byref(thread), None, *map(ctypes.c_void_p, (function, argument)))
            _LIBC.pthread_join(thread, None)

        self._all[handle].work.append(call_on_another_thread)
        return 0


class _Stream:
    def __init__(self, streams):
        self.cuda_stream, self.work = len(streams), deque()
        streams.append(self)

    def wait_event(self, event):
        """As in CUDA, it waits for the event's latest record so far, and not for later ones."""
        self.work.append(event.latest)

    def advance(self):
        if not self.work or self.work[0] == []:
            return False
        if callable(first := self.work.popleft()):
            first()
        return True


class _Event:
    latest = ("reached",)

    def record(self, stream):
        self.latest = []
        stream.work.append(partial(self.latest.append, "reached"))


class _Deferring(TorchFunctionMode):
    def __init__(self, streams):
        super().__init__()
        self._streams = streams

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is Tensor.copy_:
            return self._copy(*arguments, **options)
        if function is Tensor.to and options.get("copy"):
            return self._copy(
                torch.empty_like(arguments[0], device=arguments[1]), arguments[0], options["non_blocking"]
            )
        if function is torch.cat:
            result = arguments[0][0].new_empty(sum(map(len, arguments[0])))
            self._streams.current.work.append(partial(torch.cat, arguments[0], out=result))
            return result
        result = function(*arguments, **options)
        assert function.__name__ in _HARMLESS or result is arguments[0], f"{function.__name__} is not deferred"
        return result

    def _copy(self, target, source, non_blocking=False):
        for on_host in (each for each in (target, source) if not each.is_cuda):
            assert non_blocking, "the host would wait"
            # The driver stages pageable memory, which a graph cannot record. The experts' may be that.
            assert self._streams.is_pinned(on_host) or self._streams.current.cuda_stream
        self._streams.current.work.append(partial(target.copy_, source))
        return target
