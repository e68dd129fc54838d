"""A replay on the CPU repeats every write of the recorded step, or the recording raises."""

import operator

import pytest
import torch
import torch.nn.functional as F

from qkernels import Norm
from qkernels.cpu.op_watcher import ReplayError

OPERATORS = torch.library.Library("replay_test", "DEF")
OPERATORS.define("double(Tensor(a!) x) -> ()")
OPERATORS.impl("double", lambda x: (x.mul_(2), None)[1], "CPU")
OPERATORS.define("double_and_sum(Tensor(a!) x) -> (Tensor(a!), Tensor)")
OPERATORS.impl("double_and_sum", lambda x: (x.mul_(2), x.sum()), "CPU")

EXACTLY = {"rtol": 0, "atol": 0}
WRITES = {
    "method": lambda x, y: x.mul_(y),
    "inplace=True": lambda x, y: F.silu(x, inplace=True),
    "inplace by position": lambda x, y: F.hardtanh(x, -0.1, 0.1, True),
    "module": lambda x, y: torch.nn.ReLU(inplace=True)(x),
    "out=": lambda x, y: torch.add(x, y, out=x),
    "two outs": lambda x, y: torch.aminmax(y, dim=0, out=(x[0], x[1])),
    "+=": operator.iadd,
    "**=": lambda x, y: operator.ipow(x, 2),
    "//=": operator.ifloordiv,
    "&=": lambda x, y: operator.iand(x.view(torch.int32), -0x10000),
    "^=": lambda x, y: operator.ixor(x.view(torch.int32), 0xFFFF),
    ">>=": lambda x, y: operator.irshift(x.view(torch.int16)[:, ::2], 3),
    "slice": lambda x, y: operator.setitem(x, (slice(None), 3), y[:, 0]),
    "mask": lambda x, y: operator.setitem(x, y > 0, 0.5),
    "view": lambda x, y: x.T[1:4].unsqueeze(0).neg_(),
    "data": lambda x, y: x.data.add_(y),
    "foreach": lambda x, y: torch._foreach_add_([x], [y]),
    "init": lambda x, y: torch.nn.init.constant_(x[0], 3.0),
    "torch.ops": lambda x, y: torch.ops.aten.add_(x, y),
    "torch.ops overload": lambda x, y: torch.ops.aten.add_.Tensor(x, y),
    "torch.ops with a named out": lambda x, y: torch.ops.aten.aminmax.out(y, dim=0, min=x[0], max=x[1]),
    "custom operator": lambda x, y: torch.ops.replay_test.double(x),
    "custom operator with results": lambda x, y: torch.Tensor.add_(*torch.ops.replay_test.double_and_sum(x)),
    "accumulator": lambda x, y: x.copy_(torch.zeros(2, 8).add_(x).add_(y)),
}
# As the blocks make them, on x of [2, 3, 1100], y of that shape in float32, and z of [2, 1, 1].
IN_C = {
    "bias": lambda x, y, z: x.add_(y[0, 0]),
    "scale": lambda x, y, z: x.mul_(z[0, 0]).mul_(0.3) * 2,
    "output gate": lambda x, y, z: x[:, :2].mul_(y[:, ::2].sigmoid_()),
    "shared expert": lambda x, y, z: x.addcmul_(y, z.sigmoid()),
    "conversions": lambda x, y, z: y[..., 7:].contiguous().to(torch.float16).float(),
    "copy": lambda x, y, z: x.copy_(z),
    "segments": lambda x, y, z: torch.cat([x[0], y[1, :, :5], x[1, :, :0]], dim=1),
    "padding": lambda x, y, z: F.pad(x, (8, 20)),
}
IN_PYTHON = {
    "alpha": lambda x, y, z: x.add_(y, alpha=0.3),
    "transposed": lambda x, y, z: x.mT.contiguous(),
    "four axes": lambda x, y, z: x[None] * z,
    "integers": lambda x, y, z: x.to(torch.int32),
    "cropping": lambda x, y, z: F.pad(x, (-1, 2)),
    "out=": lambda x, y, z: torch.cat([y[:1], y[1:]], out=x.float()),
}
REFUSED = {
    "unsqueeze_": lambda x, y: x.unsqueeze_(0),
    "t_": lambda x, y: x.t_(),
    "set_": lambda x, y: x.set_(y),
    "data =": lambda x, y: setattr(x, "data", y),
    "numpy": lambda x, y: x.numpy().fill(0),
    "storage": lambda x, y: x.untyped_storage().copy_(y.untyped_storage()),
    "apply_": lambda x, y: x.apply_(abs),
    "item": lambda x, y: x.mul_(y[0, 0].item()),
    "tolist": lambda x, y: y.tolist(),
    "if": lambda x, y: bool(y.sum() > 0),
    "view at a computed index": lambda x, y: x[y[:, 0].argmax()].zero_(),
}


@pytest.fixture(params=[False, True], ids=["plain", "inference"], autouse=True)
def inference_mode(request):
    """Operators reach the recording whole in inference mode, and decomposed outside it."""
    with torch.inference_mode(request.param):
        yield


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_between_two_kernels_is_replayed(cpu_backend, write):
    torch.manual_seed(0)
    (source, other, result), norm = torch.randn(3, 2, 8), Norm(torch.ones(8), 1e-6)

    def step():
        x = cpu_backend.rms_norm(source, norm, torch.float32)
        write(x, other)
        result.copy_(cpu_backend.rms_norm(x, norm, torch.float32))

    replay = cpu_backend.capture(step)
    for _ in range(2):
        source.normal_(), other.normal_()
        step()
        expected = result.clone()
        result.zero_()
        replay()
        assert torch.equal(result, expected)


@pytest.mark.parametrize("name", [*IN_C, *IN_PYTHON])
def test_the_simplest_calls_are_replayed_from_c(cpu_backend, dtype, name):
    torch.manual_seed(0)
    call, results = (IN_C | IN_PYTHON)[name], []
    tensors = torch.randn(2, 3, 1100).to(dtype), torch.randn(2, 3, 1100), torch.randn(2, 1, 1).to(dtype)
    replay = cpu_backend.capture(lambda: results.append(call(*tensors)))
    assert all(step.func is cpu_backend._launcher.library.functions.replay for step in replay.__self__._steps) == (
        name in IN_C
    )
    expected = call(*(tensor.normal_().clone() for tensor in tensors))
    replay()
    # Only a sigmoid may round differently.
    torch.testing.assert_close(results[0], expected, **{} if name in ("output gate", "shared expert") else EXACTLY)


@pytest.mark.parametrize("action", REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_replayed_raises(cpu_backend, action):
    x, y = torch.randn(2, 8), torch.randn(2, 8)
    with pytest.raises(ReplayError, match="A recorded step cannot use"):
        cpu_backend.capture(lambda: action(x, y))


def test_views_add_nothing_to_a_replay(cpu_backend):
    source, norm = torch.randn(2, 8), Norm(torch.ones(8), 1e-6)

    def step():
        x = cpu_backend.rms_norm(source, norm, torch.float32)
        cpu_backend.gate(x.view(-1).reshape(x.shape)[: len(x)].float().contiguous(), "silu")

    assert len(cpu_backend.capture(step).__self__._steps) == 1
