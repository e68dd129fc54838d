import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.qkernels.compiler import SHARED_MEMORY


def run_compiling(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.qkernels.{script}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


# sm_86 has the instructions that we use of these two, and no more shared memory.
@pytest.mark.parametrize("arch", [pytest.param(a, marks=[pytest.mark.slow] * (a in (80, 89))) for a in SHARED_MEMORY])
def test_every_kernel_compiles_for_the_card_and_fits_it(arch):
    kernels = run_compiling("compiler", arch)
    assert {kernel["kernel"] for kernel in kernels} == {"matvec", "matmul", "_attend", "_write_cache"}
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= SHARED_MEMORY[arch], kernel
        assert not any(kernel[feature] for feature in ("fp8_hardware", "tf32", "atomics")), kernel
        assert all(size <= 65535 for size in kernel["grid"][1:]), kernel
        if kernel["kernel"] == "matvec":
            assert kernel["wide_loads"], kernel
        elif kernel["kernel"] != "_write_cache" and arch >= 80 and kernel["dtype"] != "torch.float32":
            assert kernel["tensor_cores"], kernel


def test_nothing_is_compiled_after_the_warm_up(tiny):
    [kernels] = run_compiling("warm_up", tiny("gemma2"))
    assert kernels["later"] == kernels["warm"] > 0
