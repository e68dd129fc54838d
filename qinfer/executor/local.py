"""Worker processes: starting them, talking to them, noticing their death or a hang, and ending them."""

import math
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import psutil

from ..worker.heartbeat import BEAT_S, Beat
from ..worker.messages import Failed
from .hangs import HangDetector

# The worker must import this very qinfer, which need not be installed. -P keeps the working folder off its path.
_BOOTSTRAP = """\
import sys
if sys.argv[1] not in sys.path: sys.path.insert(0, sys.argv[1])
from qinfer.worker import main; main(*sys.argv[2:])"""
_DEATH_NOTICE_S = 0.3
# A process that is stuck in a GPU's driver outlasts even SIGKILL, and the caller must still get its error.
_DYING_S = 10


class LocalExecutor:
    """Runs each rank in a fresh Python process on this machine.

    Threads do all the reading and writing, so Ctrl-C cannot cut a message in two. `on_message(rank, message)` is called
    on one of them. The first failure ends every worker, and is the last message.
    """

    def __init__(
        self,
        ranks: int,
        interpret_triton: bool,
        on_message: Callable[[int, object], None],
        extra_environment: Mapping[str, str] | None = None,
        hang_timeout: float = math.inf,
    ) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="qinfer-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._beat_pipes: list[Connection] = []
        self._outbox: queue.SimpleQueue[tuple[int, memoryview] | None] = queue.SimpleQueue()
        self._on_message = on_message
        self._closing = threading.RLock()
        self._closed = False
        try:
            for rank in range(ranks):
                self._spawn(rank, {**_environment(interpret_triton), **(extra_environment or {})})
        except BaseException:
            self.close()
            raise
        self._writer = threading.Thread(target=self._write, name="qinfer-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="qinfer-reader", daemon=True).start()
        threading.Thread(target=self._watch, args=[hang_timeout], name="qinfer-watch", daemon=True).start()

    @property
    def was_inherited(self) -> bool:
        """True in a fork of the caller, which has a copy of this object but not its threads."""
        return os.getpid() != self._owner

    def send(self, rank: int, message: object) -> None:
        # Pickled here, so that a failure reaches the caller and does not end the writing thread.
        self._outbox.put((rank, ForkingPickler.dumps(message)))

    def close(self) -> None:
        if self.was_inherited:
            return
        with self._closing:
            self._closed = True
            self._outbox.put(None)
            for process in self._processes:
                if process.returncode is None:
                    # Workers hold nothing worth saving. The process group includes any compiler they started.
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
            deadline = time.monotonic() + _DYING_S
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
                if process.stdin:
                    process.stdin.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, rank: int, environment: dict[str, str]) -> None:
        # Beats have their own pipe, since a rank may freeze in the middle of a long message.
        (ours, theirs), (our_beats, their_beats) = Pipe(), Pipe()
        self._connections.append(ours)
        self._beat_pipes.append(our_beats)
        fds = theirs.fileno(), their_beats.fileno()
        arguments = (Path(__file__).absolute().parents[2], *fds, self._folder, self._owner)
        with theirs, their_beats, self._log_path(rank).open("wb") as log:
            output = 2 if os.environ.get("QINFER_DEBUG") else log
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, arguments)],
                stdin=subprocess.PIPE,  # never written to: the worker ends when it closes
                stdout=output,
                stderr=output,
                pass_fds=fds,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller, which may want to go on
            )
        self._processes.append(process)

    def _write(self) -> None:
        while item := self._outbox.get():
            with suppress(OSError):  # the reader reports a worker that has gone
                self._connections[item[0]].send_bytes(item[1])

    def _read(self) -> None:
        rank, failure = self._relay_until_failure()
        if not self._closed and (failure is None or failure.kind == "unexpected"):
            # When a rank dies, the others fail in their collectives, and may say so first.
            time.sleep(_DEATH_NOTICE_S)
            dead = [rank for rank, process in enumerate(self._processes) if process.poll() is not None]
            if dead or failure is None:
                rank = dead[0] if dead else rank
                failure = self._explain_death(rank)
        closed_on_purpose = self._closed
        self.close()
        if not closed_on_purpose:
            self._on_message(rank, failure)
        self._writer.join()
        for connection in self._connections:
            connection.close()

    def _watch(self, hang_timeout: float) -> None:
        """End the workers if one hangs. The reader cannot do this, since it may be waiting for that very rank."""
        detector, beats = HangDetector(hang_timeout), dict[int, Beat]()
        with suppress(EOFError, OSError, psutil.Error):  # the reader reports a worker that has gone
            while not self._closed:
                time.sleep(BEAT_S)
                for rank, pipe in enumerate(self._beat_pipes):
                    while pipe.poll():
                        beats[rank] = pipe.recv()
                # Importing PyTorch may take any time, so until its first beat a worker hangs only if it is stopped.
                starting = (rank for rank in range(len(self._processes)) if rank not in beats)
                stopped = {rank: Beat(0, 0, False) for rank in starting if _is_stopped(self._processes[rank].pid)}
                if failure := detector.check(beats | stopped):
                    self.close()
                    self._on_message(0, failure)
        for pipe in self._beat_pipes:
            pipe.close()

    def _relay_until_failure(self) -> tuple[int, Failed | None]:
        while True:
            ready = wait(self._connections)
            for rank, connection in enumerate(self._connections):
                if connection not in ready:
                    continue
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    return rank, None
                except MemoryError:
                    return rank, Failed("memory", "the calling process could not take a result")
                if isinstance(message, Failed):
                    return rank, message
                self._on_message(rank, message)

    def _explain_death(self, rank: int) -> Failed:
        status = self._processes[rank].returncode
        if status == -signal.SIGKILL:
            return Failed("killed", "SIGKILL")
        cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        last_words = []
        with suppress(OSError):
            last_words = self._log_path(rank).read_text(errors="replace").strip().splitlines()[-1:]
        return Failed("unexpected", "; ".join([f"it died ({cause})", *last_words]))

    def _log_path(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.log"


def _is_stopped(pid: int) -> bool:
    return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _environment(interpret_triton: bool) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {
        **os.environ,
        "TRITON_INTERPRET": str(int(interpret_triton)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": f"={loopback}",
    }
