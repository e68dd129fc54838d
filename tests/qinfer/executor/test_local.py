"""Workers never outlive their parent, and never make it hang."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from qinfer import LLM, QinferError, SamplingParams
from qinfer.executor.local import LocalExecutor
from tests.processes import QINFER, eventually, is_alive, workers_of

LONG_JOB = SamplingParams(n=200, max_tokens=None, ignore_eos=True)

pytestmark = pytest.mark.usefixtures("fresh_interpreters")


@pytest.mark.parametrize(("rank", "busy"), [(0, True), pytest.param(1, True, marks=pytest.mark.slow), (1, False)])
@pytest.mark.sweep(3)
def test_a_killed_worker_fails_the_call_within_seconds(tiny, rank, busy):
    llm = LLM(tiny("phi3"), tensor_parallel_size=2)
    workers = sorted(workers_of(), key=psutil.Process.create_time)
    threading.Timer(0.5 * busy, workers[rank].kill).start()
    time.sleep(0.1)
    began = time.monotonic()
    for _ in range(2):
        with pytest.raises(QinferError, match=r"Worker \d was killed"):
            llm.generate([1], LONG_JOB)
    assert time.monotonic() - began < 10
    assert not any(map(is_alive, workers))


def test_a_worker_that_crashes_while_starting_fails_the_load(tiny):
    def crash_one():
        assert eventually(lambda: len(workers_of()) == 2)
        workers_of()[1].terminate()

    threading.Thread(target=crash_one).start()
    with pytest.raises(QinferError, match=r"Worker \d failed: it died \(Terminated"):
        LLM(tiny("phi3"), tensor_parallel_size=2)
    assert workers_of() == []


def test_an_llm_outlives_its_thread_and_an_interrupt_but_not_its_last_reference(tiny):
    made = []
    thread = threading.Thread(target=lambda: made.append(LLM(tiny("phi3"), tensor_parallel_size=2)))
    thread.start()
    thread.join()
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        made[0].generate([1], LONG_JOB)
    assert made[0].logits([1, 2]).shape == (2, 301)

    listening = [
        each.laddr.ip for worker in workers_of() for each in worker.net_connections() if each.status == "LISTEN"
    ]
    assert set(listening) <= {"127.0.0.1", "::1"}
    made.clear()
    gc.collect()
    assert workers_of() == []


@pytest.mark.parametrize(
    ("signal_number", "while_answering"), [(signal.SIGINT, True), (signal.SIGKILL, True), (signal.SIGKILL, False)]
)
@pytest.mark.sweep(3)
def test_nothing_is_left_after_the_parent_is_stopped(tiny, tmp_path, signal_number, while_answering):
    command = [*QINFER, "run", tiny("llama"), "--tp", "2", *["-p", "Hi"] * 200]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as parent:
        assert eventually(lambda: len(workers_of(parent.pid)) == 2, seconds=60)
        workers = workers_of(parent.pid)
        if while_answering:
            parent.stdout.read(1)
        parent.send_signal(signal_number)
        _, errors = parent.communicate(timeout=10)
    assert parent.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert b"Traceback" not in errors
    assert eventually(lambda: not any(map(is_alive, workers)))
    assert list(tmp_path.glob("qinfer-*")) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_failed_allocation_in_a_worker_says_what_to_try(tiny):
    with LLM(tiny("phi3"), device="cpu", max_num_batched_tokens=50_000) as llm:
        [worker] = workers_of()
        worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + (20 << 20),) * 2)
        with pytest.raises(QinferError, match=r"Out of memory.*lower --max-num-batched-tokens"):
            llm.generate([[1] * 250] * 200)


def test_a_message_that_cannot_be_sent_fails_its_sender():
    with closing(LocalExecutor(1, False, print)) as executor, pytest.raises(TypeError, match="pickle"):
        executor.send(0, threading.Lock())
