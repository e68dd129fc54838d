import json
import os
import re
import subprocess
import sys

import pytest

from tests.adapters import edit
from tests.loaders.test_lora import quantized_with_adapter

pytest.importorskip("triton")

from benchmarks.stand_in import CARDS
from tests.processes import ROOT

# Instructions for each weight, or each cached byte, of the best known Triton loops: with 16 tokens in float16, and on
# a T4 with one token too.
BEST_KNOWN = {
    75: {
        ("int4/128 float16 x1", "matvec"): 5.2,
        ("int4/128 float16 x16", "warp_matmul"): 2.4,
        ("nf4/64 float16 x16", "warp_matmul"): 5.8,
        ("fp8 float16 x16", "warp_matmul"): 3.5,
    },
    86: {
        ("int4/128 float16 x16", "matmul"): 2.4,
        ("nf4/64 float16 x16", "matmul"): 5.4,
        ("fp8 float16 x16", "matmul"): 2.6,
        ("fp8 cache float16 4x128", "attend, decode"): 6.4,
    },
    90: {
        ("int4/128 float16 x16", "matmul"): 2.6,
        ("nf4/64 float16 x16", "matmul"): 5.7,
        ("fp8 float16 x16", "matmul"): 2.6,
        ("fp8 cache float16 4x128", "attend, decode"): 6.4,
    },
}
# They get its tiles, and at least its shared memory.
LIKE_SM86 = (80, 89, 120)
# The cases of a default run. Together they have every kernel, and each card has what is particular to it.
QUICK_CASES = {
    75: "^(int4/128|nf4/64|fp8|grid7) float16 x16|^int4/128 float16 x1$",
    80: "^grid8 bfloat16 x16",
    86: "x16|^grid3|^int4.* x2048|experts|^(plain|fp8|int6) cache.*4x128|rows|inputs|norm|rout|sampling|delta",
    89: "^fp8 float16 x16|latents",
    90: "^int4/128.* x(16|2048)|^grid7|^fp8 cache",
    120: "^nf4/64 float16 x16",
}


def run_compiling(module, *arguments):
    """In a process of its own, since Triton either compiles or interprets."""
    command, environment = [sys.executable, "-m", module, *map(str, arguments)], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("arch", "match", "flags"),
    [
        *(pytest.param(arch, QUICK_CASES[arch], [], id=f"{arch}-quick") for arch in CARDS),
        *(
            pytest.param(arch, match, ["--all"], id=f"{arch}-{name}", marks=pytest.mark.slow)
            for arch in CARDS
            for name, match in (("grids", "grid"), ("blocks", "^blocks"), ("others", "^(?!.*grid|blocks)"))
        ),
    ],
)
def test_every_kernel_fits_the_card_and_is_as_lean_as_the_best_known(arch, match, flags):
    kernels = run_compiling("benchmarks.kernels", arch, "--json", f"--match={match}", *flags)
    assert kernels
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= CARDS[arch][0], kernel
        assert not kernel["hazards"], kernel
        assert all(size <= 65535 for size in kernel["grid"][1:]), kernel
        if "float32" not in kernel["case"] and kernel["kernel"] in (
            "matvec",
            "matmul",
            "grid_matmul",
            "dense_matmul",
            "attend, decode",
        ):
            # A T4's dot is bound by its arithmetic, and ragged groups by their gathers.
            is_bound_otherwise = (arch, kernel["kernel"]) == (75, "matmul") or "ragged" in kernel["case"]
            is_bound_otherwise |= arch == 75 and bool(re.match(r"int\S+ cache", kernel["case"]))
            assert kernel["load_bits"] == 128 or is_bound_otherwise, kernel
            assert kernel["tensor_cores"] == (arch >= 80), kernel
        if kernel["kernel"] in ("warp_matmul", "grid_warp_matmul"):
            # Four threads divide the columns of a scale, which may be only 64 codes of 4 bits.
            assert kernel["load_bits"] >= 64, kernel
            assert (kernel["tensor_cores"], kernel["multiplies"]) == (True, 1), kernel
        if re.fullmatch(r"grid\d b?float16 x(1|16)", kernel["case"]) and kernel["instructions"]:
            assert kernel["instructions"] <= (4.3 if arch == 75 else 4), kernel
        if kernel["kernel"] == "attend, prefill" and kernel["tensor_cores"]:
            # A head is padded to a power of two.
            head_dim = int(kernel["case"].rpartition("x")[2])
            # Beside a latent, several warps repeat the small product with its key.
            excess = 1.2 if "latents" in kernel["case"] else 1.1
            assert 1 <= kernel["multiplies"] <= excess * 2 ** (head_dim - 1).bit_length() / head_dim, kernel
        if kernel["kernel"] == "recur_by_chunks":
            assert (kernel["tensor_cores"], kernel["multiplies"]) == (True, 1), kernel
        if kernel["kernel"] == "recur_by_tokens":
            assert kernel["instructions"] < 9, kernel
        if (
            kernel["kernel"] == "attend, decode"
            and kernel["case"].startswith("int")
            and kernel["case"].endswith("x128")
        ):
            assert kernel["instructions"] < 7.5 or not kernel["tensor_cores"], kernel
    instructions = {(kernel["case"], kernel["kernel"]): kernel["instructions"] for kernel in kernels}
    for case, best in BEST_KNOWN[86 if arch in LIKE_SM86 else arch].items():
        if re.search(match, case[0]):
            assert 1 < instructions[case] <= 1.15 * best, case


@pytest.mark.parametrize("arch", [pytest.param(75, marks=pytest.mark.slow), 86])
def test_a_decoding_step_can_be_a_cuda_graph_and_nothing_is_compiled_after_the_warm_up(tiny, arch):
    models = [tiny("gemma3"), "fp8", tiny("phi3"), "nf4", tiny("qwen3_moe"), "nf4", tiny("mixtral"), "none"]
    models += [tiny("qwen3_moe"), "int", tiny("qwen3_5_moe"), "nf4"]
    if arch == 75:
        models += [tiny("gemma4_moe"), "nf4", tiny("gemma4_e2b"), "none", tiny("gpt_oss"), "fp8"]
        models += [tiny("deepseek_v3"), "int", tiny("gpt_oss"), "in-ram"]
    assert_steps_can_be_graphs(arch, *models)


@pytest.mark.slow
def test_so_can_a_step_with_an_adapter_beside_its_matrices(tiny, tmp_path):
    base, adapter, _ = quantized_with_adapter(tiny, tmp_path, "act-order experts")
    edit(adapter, base_model_name_or_path=str(base))
    assert_steps_can_be_graphs(86, adapter, "auto")


def assert_steps_can_be_graphs(arch, *models):
    for model in run_compiling("tests.qkernels.traced_steps", arch, *models):
        assert model["later"] == model["warm"] > 0
        assert model["host_work"] == []
        assert model["same"]
        assert model["has_head"]
        assert model["trace"] > 5000
