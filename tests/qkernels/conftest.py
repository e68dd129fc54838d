import numpy as np
import pytest
import torch

from qkernels import load_backend
from tests.ranks import DEVICE

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(params=list(TOLERANCES), ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    return request.param


@pytest.fixture(params=["torch", "triton", "triton-as-sm75", "triton-as-sm86"])
def backend(request, monkeypatch):
    """The "-as-" variants interpret the very tiles and PTX that those cards are given."""
    if request.param == "torch":
        return load_backend("torch")
    pytest.importorskip("triton")
    from qkernels.triton import attention, cache_write, launch, tiled_matrix

    if "-as-" in request.param:
        if not launch.INTERPRETED:
            pytest.skip("the kernels run on the real card")
        card = launch.Target(interpreted=False, ptx=True, tensor_cores=request.param.endswith("86"))
        for module in (attention, cache_write, tiled_matrix):
            monkeypatch.setattr(module, "target_of", lambda device: card)
    if launch.INTERPRETED:
        make_interpreter_strict(monkeypatch)
    return load_backend("triton")


def make_interpreter_strict(monkeypatch):
    """Add what Triton's interpreter lacks: bounds checks, bfloat16 arithmetic and the `prmt` instruction."""
    import triton.language as tl
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

    spans = []

    def wrap(owner, name):
        original = getattr(owner, name)
        return lambda wrapper: monkeypatch.setattr(owner, name, lambda self, *rest: wrapper(original, self, *rest))

    @wrap(GridExecutor, "_init_args_hst")
    def record_spans(original, self, arguments, options):
        spans.clear()
        for tensor in filter(torch.is_tensor, arguments):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize))
        return original(self, arguments, options)

    def check_bounds(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if addresses.size:
            assert any(start <= addresses.min() and addresses.max() < stop for start, stop in spans), "out of bounds"

    @wrap(InterpreterBuilder, "create_masked_load")
    def checked_load(original, self, pointers, mask, other, *rest):
        check_bounds(pointers, mask)
        assert other is not None or mask.data.all(), "a GPU leaves masked values undefined"
        return original(self, pointers, mask, other, *rest)

    @wrap(InterpreterBuilder, "create_masked_store")
    def checked_store(original, self, pointers, value, mask, *rest):
        check_bounds(pointers, mask)
        return original(self, pointers, value, mask, *rest)

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(values):
        bits = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    @wrap(InterpreterBuilder, "cast_impl")
    def cast(original, self, source, target):
        source = widened(source)
        return narrowed(source.data) if target.scalar == tl.bfloat16 else original(self, source, target)

    @wrap(InterpreterBuilder, "binary_op")
    def binary(original, self, left, right, operation):
        assert left.dtype.scalar != tl.bfloat16, "the kernels do their arithmetic in float32"
        return original(self, left, right, operation)

    @wrap(InterpreterBuilder, "create_dot")
    def dot(original, self, left, right, *rest):
        return original(self, widened(left), widened(right), *rest)

    @wrap(InterpreterBuilder, "create_inline_asm")
    def prmt(original, self, text, constraints, operands, *rest):
        assert text == "prmt.b32 $0, $1, $2, $3;"
        first, second, selector = (operand.data.view(np.uint32).astype(np.uint64) for operand in operands)
        result = np.zeros_like(selector)
        for place in range(4):
            nibble = selector >> (4 * place) & 15
            byte = (first | second << 32) >> (8 * (nibble & 7)) & 255
            result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << (8 * place)
        handle = TensorHandle(result.astype(np.uint32).view(np.int32), tl.int32)
        return type("Call", (), {"get_result": lambda self, index: handle})()
