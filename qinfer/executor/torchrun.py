"""Running as the ranks that torchrun has started, on one machine or several.

Every process computes the same plan. They talk through torchrun's store, in JSON and never in pickles.
Rank 0 is the caller too, so its worker is a thread.
"""

import base64
import itertools
import json
import logging
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, astuple, fields, replace
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
import xxhash
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous as reach_store

from ..config.options import Options
from ..loaders import QinferError, first_line
from ..planning.budget import Budget
from ..planning.gpu_faults import GpuFault
from ..planning.hardware import Gpu, Machine, this_machine
from ..utils.malloc import reuse_freed_memory
from ..worker.heartbeat import BEAT_S, Beat, Heartbeat
from ..worker.lifecycle import work_until_failure
from ..worker.messages import Failed, Limits, Load, Loaded, Ready
from .hangs import DEFAULT_TIMEOUT_S, HangDetector
from .reaper import start_reaper

_log = logging.getLogger("qinfer")

_POLL_S = 0.1
_FIRST_SIGN_S = 120
_FAREWELL_S = 5
# How long rank 0 has to give its open requests their errors, and to print the answers that it has finished.
_WIND_UP_S = 4
_JOINING = timedelta(minutes=10)
_REPLIES: dict[str, Callable[..., object]] = {kind.__name__: kind for kind in (Loaded, Ready, Failed)}


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


class Rendezvous:
    """Coordinates the ranks through torchrun's store.

    When the `with` block ends on any rank, every process exits, and each machine prints the cause once.
    """

    def __init__(self) -> None:
        try:
            store, self.rank, self._size = next(reach_store("env://", timeout=_JOINING))
        except (RuntimeError, ValueError) as error:
            raise QinferError(f"Cannot reach torchrun's store ({first_line(error)}). Check --master-addr.") from None
        # The store outlives the ranks if torchrun restarts them.
        self._prefix = f"qinfer/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._store = PrefixStore(self._prefix, store)
        self._leads_machine = os.environ.get("LOCAL_RANK", "0") == "0"
        self._leaving = threading.Lock()
        self._hangs = HangDetector(DEFAULT_TIMEOUT_S)
        self.heartbeat = Heartbeat()
        self.on_failure: Callable[[Failed], None] | None = None  # called if the run ends while the caller is at work

    def __enter__(self) -> Self:
        reuse_freed_memory()
        if self.rank:
            _log.setLevel(logging.ERROR)
        # The main thread may be stuck in a collective, where no handler runs. So the watching thread is told instead.
        signals, self._signalled = socket.socketpair()
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch, args=[signals], name="qinfer-watch", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> NoReturn:
        if error is None:
            self._end("")
        if os.environ.get("QINFER_DEBUG"):
            sys.excepthook(type(error), error, traceback)
        self._end(str(error) if isinstance(error, QinferError | OSError) else f"{type(error).__name__} {error}")

    def fitted(self, options: Options) -> Options:
        """Return the options with `tp_size` set to match torchrun's world size, or raise if the flags contradict it."""
        self._hangs.timeout_s = options.hang_timeout
        tp_size = options.tp_size if options.tp_size_given else max(self._size // options.pp_size, 1)
        if tp_size * options.pp_size != self._size:
            raise QinferError(
                f"torchrun has started {self._size} rank(s), but --tp {tp_size} and --pp {options.pp_size} make "
                f"{tp_size * options.pp_size}. Change those, or --nproc-per-node."
            )
        return replace(options, tp_size=tp_size, tp_size_given=True)

    def machines(self, options: Options) -> list[Machine]:
        own = None
        if self._leads_machine:
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            own = asdict(replace(this_machine(with_gpus=options.device != "cpu"), ranks=ranks))
        return [_machine(each) for each in self._exchange("machine", own) if each]

    def agree_on(self, budget: Budget) -> None:
        """Raise unless all ranks have the same model and plan. Norm weights, quick to read, tell like models apart."""
        model, spec = budget.plans[0].model, budget.spec
        ranks = [(plan.shard, plan.types, plan.caches, plan.weight_bytes) for plan in budget.plans]
        numbers = [value for each in fields(spec) if isinstance(value := getattr(spec, each.name), int | float | str)]
        norms = [each.read().tolist() for each in (model.norm(0, spec.layers[0].mixer.norm_before), model.final_norm())]
        own = repr((ranks, numbers, spec.layers, norms, budget.placement.backend))
        digests = self._exchange("plan", xxhash.xxh3_64_hexdigest(own.encode()))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise QinferError(
                f"Rank {others[0]} has another model or another plan than rank 0. Give every machine the same "
                "model, flags and version of qinfer."
            )
        os.environ["TRITON_INTERPRET"] = str(int(budget.placement.interpreted))

    def shared_from_rank_zero(self, make: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Return, on every rank, the float32 vectors that rank 0 makes. The store limits the size of one value."""
        if not self.rank:
            vectors = make()
            for name, vector in vectors.items():
                self.put(f"shared/{name}", base64.b64encode(vector.numpy().tobytes()).decode())
            self.put("shared", list(vectors))
        encoded = {name: self.take(f"shared/{name}") for name in self.take("shared")}
        return {
            name: torch.frombuffer(bytearray(base64.b64decode(each)), dtype=torch.float32)
            for name, each in encoded.items()
        }

    def follow(self, budget: Budget) -> NoReturn:
        """Run this process as a worker. Every rank but 0 calls it."""
        load = Load.for_each(budget.placement, budget.plans)[self.rank]
        work_until_failure(_StoreLink(self, load), self.collective_store, self.heartbeat)
        # The failure was reported to rank 0, which ends every process.
        while True:
            signal.pause()

    def collective_store(self) -> Store:
        """Return a store for the collectives, on its own connection, since a wait blocks the whole connection."""
        return PrefixStore("collectives", self._store.clone())  # type: ignore[attr-defined, unused-ignore]

    def put(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def take(self, key: str) -> Any:
        """Wait for a key and return its value. There is no timeout, since another rank may be downloading."""
        while not self._store.check([key]):
            time.sleep(_POLL_S)
        return json.loads(self._store.get(key))

    def report(self, reply: Loaded | Ready | Failed) -> None:
        self.put(f"reply/{self._store.add('replies', 1)}", [self.rank, type(reply).__name__, astuple(reply)])

    def _exchange(self, topic: str, own: object) -> list[Any]:
        self.put(f"{topic}/{self.rank}", own)
        return [self.take(f"{topic}/{rank}") for rank in range(self._size)]

    def _watch(self, signals: socket.socket) -> None:
        cause = "The first machine's torchrun has gone. See its output."
        with suppress(RuntimeError):
            cause = self._beat_until_end(signals)
        if (cause := self._first_cause(cause)) and self.on_failure:
            self.on_failure(Failed("input", cause))
            time.sleep(_WIND_UP_S)
        self._end(cause)

    def _beat_until_end(self, signals: socket.socket) -> str:
        """Return the cause when a rank hangs or a signal arrives, or "" when another rank ends the run.

        Rank 0 watches every rank. The others watch only whether rank 0 lives.
        """
        spans_machines = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < self._size
        tell_reaper = start_reaper(f"{self._prefix}/end") if spans_machines and self._leads_machine else lambda: None
        keys = {rank: f"beat/{rank}" for rank in ([0] if self.rank else range(self._size))}
        absent = set(keys)
        # Beats are counted rather than seconds, which also pass while the job is suspended.
        for count in itertools.count():
            if self._store.check(["end"]):
                break
            self.put(f"beat/{self.rank}", self.heartbeat.next_beat())
            tell_reaper()
            absent = {rank for rank in absent if not self._store.check([keys[rank]])}
            if absent and count * BEAT_S > max(_FIRST_SIGN_S, self._hangs.timeout_s):
                return f"Rank {min(absent)} has not started. See its machine's output."
            beats = {rank: Beat(*json.loads(self._store.get(key))) for rank, key in keys.items() if rank not in absent}
            if self.rank:
                beats = {rank: beat._replace(has_work=False) for rank, beat in beats.items()}
            if failure := self._hangs.check(beats):
                return failure.message
            if select.select([signals], [], [], BEAT_S)[0]:
                return "Interrupted, or stopped by torchrun because another rank of this machine has ended."
        return ""

    def _first_cause(self, cause: str) -> str:
        """Tell every rank that the run ends, and return the first cause that any of them gave."""
        origin = self.rank
        with suppress(RuntimeError):
            origin, cause = json.loads(self._store.compare_set("end", "", json.dumps([self.rank, cause])))
        return f"On rank {origin}: {cause}" if cause and origin != self.rank else cause

    def _end(self, cause: str) -> NoReturn:
        """Exit, and report the first cause that any rank gave. Workers wait in collectives, so this is a hard exit."""
        self._leaving.acquire()
        cause = self._first_cause(cause)
        if cause and self._leads_machine:
            _log.error(f"error: {' '.join(cause.splitlines())}")
        with suppress(OSError, RuntimeError):
            sys.stdout.flush()
            # torchrun kills a machine's ranks when one fails, and the store may go with the first machine.
            deadline, _ = time.monotonic() + _FAREWELL_S, self._store.add("leaving", 1)
            while self._store.add("leaving", 0) < self._size and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        os._exit(bool(cause))


def fail_together(cause: str) -> NoReturn:
    """End every rank with an error from before the rendezvous, where the other machines would wait in vain."""
    with Rendezvous():
        raise QinferError(cause)


class TorchrunExecutor:
    """The executor for ranks that torchrun has already started. The rendezvous, not `close`, ends them."""

    was_inherited = False

    def __init__(self, rendezvous: Rendezvous, on_message: Callable[[int, object], None]) -> None:
        self._rendezvous, self._on_message = rendezvous, on_message
        self._link = _ThreadLink(lambda message: on_message(0, message))
        rendezvous.on_failure = partial(on_message, 0)
        work = partial(work_until_failure, self._link, rendezvous.collective_store, rendezvous.heartbeat)
        for job in (work, self._relay):
            threading.Thread(target=job, daemon=True).start()

    def send(self, rank: int, message: object) -> None:
        if rank == 0:
            self._link.inbox.put(message)
        elif isinstance(message, Limits):
            self._rendezvous.put(f"limits/{rank}", [list(message.pages.items()), *astuple(message)[1:]])

    def close(self) -> None:
        pass

    def _relay(self) -> None:
        with suppress(RuntimeError):  # the rendezvous reports a lost store
            for count in itertools.count(1):
                rank, kind, fields = self._rendezvous.take(f"reply/{count}")
                self._on_message(rank, _REPLIES[kind](*fields))


class _ThreadLink:
    def __init__(self, deliver: Callable[[object], None]) -> None:
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._deliver = deliver

    def send(self, message: object) -> None:
        self._deliver(message)

    def recv(self) -> Any:
        return self.inbox.get()

    def poll(self) -> bool:
        return not self.inbox.empty()


class _StoreLink:
    """The `Link` of a rank other than 0. It receives only `Load`, which it made itself, and `Limits`."""

    def __init__(self, rendezvous: Rendezvous, load: Load) -> None:
        self._rendezvous, self._unread = rendezvous, [load]

    def send(self, message: object) -> None:
        if isinstance(message, Loaded | Ready | Failed):
            self._rendezvous.report(message)

    def recv(self) -> Any:
        if self._unread:
            return self._unread.pop()
        pages, *others = self._rendezvous.take(f"limits/{self._rendezvous.rank}")
        return Limits(dict(pages), *others)

    def poll(self) -> bool:
        return bool(self._unread)


def _machine(fields: dict[str, Any]) -> Machine:
    gpus = tuple(Gpu(**each | {"capability": tuple(each["capability"])}) for each in fields["gpus"])
    fault = GpuFault(**fields["gpu_fault"]) if fields["gpu_fault"] else None
    return replace(Machine(**fields), gpus=gpus, gpu_fault=fault)
