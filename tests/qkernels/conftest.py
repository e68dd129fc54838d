import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from qkernels import CpuBackend, instruction_sets, load_backend, why_no_cpu_backend
from qkernels.cpu.library import Library
from tests.qkernels.emulation import TOOLS, EmulatedLibrary
from tests.qkernels.ptx import evaluate
from tests.ranks import DEVICE

NATIVE = [] if why_no_cpu_backend() else instruction_sets()
EMULATED = [pytest.param(name, marks=pytest.mark.slow) for name in TOOLS if name not in NATIVE]
# No card is given these, or they take the same tiles and the same code as a pair that is left in.
REPEATS = {
    ("triton", torch.bfloat16),
    ("triton-as-sm75", torch.bfloat16),
    ("triton-as-sm75", torch.float32),
    ("triton-as-sm86", torch.float32),
}
# Those of `qkernels.triton` that ask which card they run on.
LAUNCHING_MODULES = (
    "attention",
    "delta",
    "elementwise",
    "experts",
    "latent",
    "rotate_and_cache",
    "router",
    "sampling",
    "tiled_matrix",
)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        settings = item.callspec.params if hasattr(item, "callspec") else {}
        if (
            "tests/qkernels" in item.nodeid
            and (settings.get("backend"), settings.get("dtype")) in REPEATS
            and DEVICE.type == "cpu"
        ):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """libraries("neon") runs those kernels, by emulation if it must."""
    if reason := why_no_cpu_backend():
        pytest.skip(reason)
    emulated = {}

    def library_for(name):
        if name not in (*NATIVE, *emulated):
            emulated[name] = EmulatedLibrary(name, tmp_path_factory.mktemp(name))
        return emulated.get(name) or Library(name)

    yield library_for
    for each in emulated.values():
        each.process.communicate()


@pytest.fixture(params=[*NATIVE, *EMULATED])
def library(request, libraries):
    return libraries(request.param)


@pytest.fixture
def cpu_backend(libraries):
    return CpuBackend()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def six_threads(monkeypatch):
    """A cpu backend that is made after this divides the heads of a decoding sequence."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)


@pytest.fixture(params=list(TOLERANCES), ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    return request.param


@pytest.fixture(params=["interpreted", pytest.param("on the card", marks=pytest.mark.gpu)])
def t4(request, monkeypatch):
    """The Triton backend with a T4's tiles. Every later card has the instructions that they use."""
    pytest.importorskip("triton")
    from qkernels.triton import experts, grid_matrix, launch, plane_matrix, tiled_matrix

    if request.param == "interpreted":
        if not launch.INTERPRETED:
            pytest.skip("the kernels run on the real card")
        make_interpreter_strict(monkeypatch)
    elif launch.INTERPRETED or launch.target_of(DEVICE).arch < 75:
        pytest.skip("it needs a T4 or a newer card of NVIDIA's")
    for module in (experts, tiled_matrix):
        monkeypatch.setattr(module, "target_of", lambda device: launch.Target("a small T4", 75, processors=2))
    # No other kernel may answer in its place.
    for module in (grid_matrix, plane_matrix):
        monkeypatch.setattr(module, "_KERNELS", {"warp_matmul": module._KERNELS["warp_matmul"]})
    return load_backend("triton")


@pytest.fixture(params=["torch", "triton", "triton-as-sm75", "triton-as-sm86", *NATIVE, *EMULATED])
def backend(request, monkeypatch):
    """The "-as-" variants interpret the very tiles and PTX that those cards are given."""
    if request.param == "torch":
        return load_backend("torch")
    if not request.param.startswith("triton"):
        if DEVICE.type != "cpu":
            pytest.skip("the tensors are on the GPU; hide it with CUDA_VISIBLE_DEVICES=")
        return CpuBackend(request.getfixturevalue("libraries")(request.param))
    pytest.importorskip("triton")
    from qkernels.triton import launch

    if "-as-" in request.param:
        if not launch.INTERPRETED:
            pytest.skip("the kernels run on the real card")
        card = launch.Target("a small card", int(request.param[-2:]), processors=2)
        for module in LAUNCHING_MODULES:
            monkeypatch.setattr(f"qkernels.triton.{module}.target_of", lambda device: card)
    if launch.INTERPRETED:
        make_interpreter_strict(monkeypatch)
    return load_backend("triton")


def make_interpreter_strict(monkeypatch):
    """Add what Triton's interpreter lacks: bounds checks, bfloat16 arithmetic and inline PTX."""
    import triton.language as tl
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

    from qkernels.triton.experts import GroupedExperts

    spans, experts = [], []

    def wrap(owner, name):
        original = getattr(owner, name)
        return lambda wrapper: monkeypatch.setattr(owner, name, lambda self, *rest: wrapper(original, self, *rest))

    @wrap(GroupedExperts, "__init__")
    def record_experts(original, self, fused):
        experts.extend([segment.input_order, *segment.matrix.tensors] for each in fused for segment in each.segments)
        original(self, fused)

    @wrap(GridExecutor, "_init_args_hst")
    def record_spans(original, self, arguments, options):
        spans.clear()
        for tensor in filter(torch.is_tensor, tree_leaves([arguments, experts])):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize))
        return original(self, arguments, options)

    def check_bounds(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        for start, stop in spans:
            addresses = addresses[(addresses < start) | (addresses >= stop)]
        assert not addresses.size, "out of bounds"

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

    def on_packs(text, constraints, operands, result_types, pack):
        """A pack is one register of each operand, and one or two of 16-bit results."""
        [result_type] = result_types
        assert constraints == ",".join(["=r"] * (pack // 2) + ["r"] * len(operands))
        assert all(each.data.itemsize * pack == 4 for each in operands)
        # Neighbours are packed along the first axis, which shows any dependence on who shares a register.
        registers = (np.ascontiguousarray(each.data.T).reshape(-1).view(np.uint32) for each in operands)
        results = np.stack(evaluate(text, *registers, results=pack // 2), axis=1)
        bits = results.view(np.uint16).reshape(operands[0].data.T.shape).T
        return [TensorHandle(bits if result_type == tl.bfloat16 else bits.view(np.float16), result_type)]

    def on_threads(text, constraints, operands, result_types):
        def letter(dtype):
            return "l" if dtype.is_ptr() else {tl.int32: "r", tl.float32: "f"}[dtype]

        def read(addresses):
            pointers = TensorHandle(addresses, tl.pointer_type(tl.uint32))
            everyone = TensorHandle(np.ones(len(addresses), bool), tl.int1)
            check_bounds(TensorHandle(addresses + 3, pointers.dtype), everyone)
            check_bounds(pointers, everyone)
            return np.array([ctypes.c_uint32.from_address(each).value for each in addresses.tolist()], np.uint32)

        letters = [*("=" + letter(each) for each in result_types), *(letter(each.dtype.scalar) for each in operands)]
        assert constraints == ",".join(letters)
        registers = (np.ascontiguousarray(each.data).view(f"u{each.data.itemsize}") for each in operands)
        results = evaluate(text, *registers, results=len(result_types), read=read)
        return [
            TensorHandle(bits.view(np.float32 if dtype == tl.float32 else np.int32), dtype)
            for bits, dtype in zip(results, result_types, strict=True)
        ]

    @wrap(InterpreterBuilder, "create_inline_asm")
    def inline_asm(original, self, text, constraints, operands, types, is_pure, pack):
        types = [each.scalar for each in types]
        run = on_threads if pack == 1 else partial(on_packs, pack=pack)
        return SimpleNamespace(get_result=run(text, constraints, operands, types).__getitem__)
