"""The code that only a card runs: its streams are pretended, and Triton's interpreter and the C kernels do the work."""

import gc
from contextlib import contextmanager

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import expert_layers
from benchmarks.expert_layers import ExpertLayer, Mixture
from qkernels import Handover, load_backend, why_no_cpu_backend
from tests.models import relative_error
from tests.pretend_gpu import CARD, checked_launches, pretend_gpu
from tests.pretend_streams import Streams
from tests.ranks import DEVICE

pytestmark = [
    pytest.mark.skipif(DEVICE.type == "cuda", reason="the real streams are used"),
    pytest.mark.skipif(bool(why_no_cpu_backend()), reason=str(why_no_cpu_backend())),
]


@contextmanager
def layer_on(streams, monkeypatch):
    """The CPU takes up to two tokens, on three threads. A chunk is one expert."""
    torch.manual_seed(0)
    monkeypatch.setattr(expert_layers, "CHUNK_BYTES", 4 * 64 * 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with checked_launches(), pretend_gpu(), streams.installed():
        layers = [ExpertLayer(Mixture(3, 2, 64, 32), "dense", torch.float32, load_backend("triton"), CARD, 2)]
        yield layers
        layers.clear()
        gc.collect()
        assert not streams.pinned, "memory must be unpinned before it is freed"


def twice(experts, x, routing):
    """The second call, like the next layer, reads the first one's result and reuses its buffers."""
    return experts(experts(x, routing), routing)


@pytest.mark.parametrize("copies_lead", [True, False])
def test_sent_experts_are_right_however_the_two_streams_interleave(monkeypatch, copies_lead):
    with layer_on(streams := Streams(copies_lead), monkeypatch) as layers:
        step = layers[0].random_step(5)
        with streams.deferred():
            result = layers[0].experts(*step)
        streams.synchronize()
        assert torch.equal(result, layers[0].resident()(*step))
        assert (streams.host_calls, len(streams.pinned)) == (0, 3)
        assert not layers[0].sent.down.matrices.sender.failed_to_pin


def test_a_graph_replays_the_handover_on_new_inputs_without_python(monkeypatch):
    with layer_on(streams := Streams(), monkeypatch) as layers:
        (x, routing), resident, results = layers[0].random_step(2), layers[0].resident(), []
        replay = streams.capture(lambda: results.append(twice(layers[0].experts, x, routing)))
        for turn in range(2):
            new_x, new = layers[0].random_step(2)
            for name in ("chosen", "choices", "counts"):
                getattr(routing.routes, name).copy_(getattr(new.routes, name))
            x.copy_(new_x), routing.scores.copy_(new.scores)
            replay()
            # A step of another size uses the same pinned memory, and is queued before the replay has run.
            other = layers[0].random_step(1)
            with streams.deferred():
                others_result = layers[0].experts(*other)
            assert streams.host_calls == 3 * turn
            streams.synchronize()
            assert relative_error(results[0].cpu(), twice(resident, x, routing).cpu()) < 1e-5
            assert relative_error(others_result.cpu(), resident(*other).cpu()) < 1e-5


def test_if_the_system_limits_pinned_memory_only_the_handover_takes_any(monkeypatch):
    with layer_on(streams := Streams(pinnable_bytes=(8 << 20) + 60_000), monkeypatch) as layers:
        assert list(streams.pinned.values()) == [layers[0].handover.nbytes]
        assert layers[0].sent.down.matrices.sender.failed_to_pin
    with pretend_gpu(), Streams(pinnable_bytes=0).installed():
        with pytest.raises(MemoryError):
            Handover(256, 2, CARD)
        gc.collect()
