"""Compile the kernels for a GPU that is not there, through the product's own launch path.

    python -m tests.qkernels.compiler 86 [--all]

prints one JSON line for each kernel. It needs a process of its own, since Triton either compiles or interprets.
"""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from qkernels import (
    WHOLE_ROW,
    AttentionShape,
    CacheLayout,
    Groups,
    PagedBatch,
    RaggedGroups,
    WeightLayout,
    load_backend,
)

SHARED_MEMORY = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448}
META = torch.device("meta")


def stand_in_for(arch):
    """Make Triton compile for `arch` and run nothing. Returns the list to which each launch is added."""
    launches = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[arch]},
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def recorded_run(self, *arguments, grid, **options):
        kernel = run(self, *arguments, grid=grid, **options)
        launches.append(SimpleNamespace(kernel=kernel, grid=grid))
        return kernel

    triton.JITFunction.run = recorded_run
    return launches


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def describe(launch):
    kernel = launch.kernel
    usage, sass = dump(kernel, "-res-usage"), dump(kernel, "-sass")
    return {
        "kernel": kernel.name,
        "grid": launch.grid,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": bool(re.search(r"HMMA|HGMMA", sass)),
        "wide_loads": bool(re.search(r"LDG\S*\.128", sass)),
        "tf32": "TF32" in sass,
        "fp8_hardware": bool(re.search(r"e4m3|e5m2", kernel.asm["ptx"].split(".section")[0].split("{", 1)[1])),
        "atomics": "tt.atomic" in kernel.asm["ttir"],
    }


def multiply(backend, kind, group_size, dtype, tokens):
    groups = Groups(group_size) if group_size else RaggedGroups(64)
    layout = WeightLayout(kind, 128256, 8192, torch.float32 if kind == "fp8" else torch.float16, groups)
    backend.allocate(layout, META).multiply(torch.empty(tokens, 8192, dtype=dtype, device=META))


def attend(backend, kind, dtype, head_dim, group_size):
    """One step that decodes 255 sequences and prefills another."""
    tokens, kv_heads = 2048, 3

    def indices(*shape):
        return torch.empty(shape, dtype=torch.int32, device=META)

    cache = CacheLayout(kind, kv_heads, head_dim, dtype).empty(1 << 20, META)
    batch = PagedBatch(indices(tokens), indices(257), indices(256), indices(256, 8192), 255, tokens - 255)
    keys = torch.empty(tokens, kv_heads, head_dim, dtype=dtype, device=META)
    backend.write_cache(cache, keys, keys, batch.slots)
    queries = keys.new_empty(tokens, kv_heads * group_size, head_dim)
    window, soft_cap = {96: (2047, None), 256: (4096, 50.0)}.get(head_dim, (None, None))  # Phi-3's and Gemma's
    backend.attend(queries, cache, batch, AttentionShape(group_size, 0, 0.1, window, soft_cap))


def cases(arch, everything):
    half = [torch.float16] if arch < 80 else [torch.float16, torch.bfloat16]
    dtypes = [*half, torch.float32]
    # A group size of None is ragged. The first of each kind and way of scaling stand for the rest.
    formats = [("fp8", WHOLE_ROW), ("nf4", 64), ("int4", 128), ("int4", None), ("int8", 32)]
    if everything:
        formats += [("fp8", 128), ("nf4", 8), ("int4", 32), ("int4", WHOLE_ROW), ("int8", 128), ("int8", None)]
    for (kind, group_size), dtype, tokens in itertools.product(formats, dtypes, [1, 16, 2048]):
        if everything or dtype == half[-1] or (kind == "nf4" and tokens == 16):
            yield multiply, {"kind": kind, "group_size": group_size, "dtype": dtype, "tokens": tokens}
    shapes = [("plain", half[-1], 96, 1), ("fp8", half[-1], 128, 4), ("fp8_e5m2", half[0], 256, 2)]
    shapes.append(("fp8", torch.float32, 64, 3))
    if everything:
        heads = [(64, 3), (80, 1), (96, 1), (128, 4), (128, 8), (256, 2)]
        shapes = [(kind, dtype, *head) for kind in ("plain", "fp8", "fp8_e5m2") for dtype in dtypes for head in heads]
    for shape in shapes:
        yield attend, dict(zip(["kind", "dtype", "head_dim", "group_size"], shape, strict=True))


def main(arch, everything):
    launches = stand_in_for(arch)
    backend = load_backend("triton")
    for run, settings in cases(arch, everything):
        run(backend, **settings)
        for launch in launches:
            print(json.dumps(settings | describe(launch), default=str), flush=True)
        launches.clear()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(int(sys.argv[1]), "--all" in sys.argv)
