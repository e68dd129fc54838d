"""The C kernels for instruction sets that this processor lacks: NEON under QEMU, and AVX-512 through SIMDe."""

import shutil
import struct
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch

from qkernels.cpu.experts import Table
from qkernels.cpu.library import Codes, Library, pack
from tests.processes import ROOT

HERE = Path(__file__).parent
# The compiler with its own flags, what runs the result, and the Debian packages that have them.
TOOLS = {
    "neon": (
        ["aarch64-linux-gnu-gcc"],
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
        "gcc-aarch64-linux-gnu qemu-user",
    ),
    "avx512": (["gcc", "-O1", "-DEMULATED", f"-I{HERE}", "-Wno-psabi"], [], "libsimde-dev"),
}


class EmulatedLibrary(Library):
    def __init__(self, instruction_set, folder):
        super().__init__(instruction_set)
        (compiler, *flags), emulator, packages = TOOLS[instruction_set]
        if not (
            shutil.which(compiler) and (shutil.which(emulator[0]) if emulator else Path("/usr/include/simde").is_dir())
        ):
            pytest.skip(f"needs {packages}")
        [extension] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
        sources = [HERE / "runner.c", *(ROOT / "qkernels/cpu/c" / f"{name}.c" for name in (instruction_set, "runtime"))]
        build = [
            compiler,
            *extension["extra-compile-args"],
            "-DSOURCES_CHECKSUM=0",
            *flags,
            *sources,
            "-rdynamic",
            "-lm",
            "-o",
            folder / "runner",
        ]
        subprocess.run(build, check=True)
        self.process = subprocess.Popen([*emulator, folder / "runner"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, name, *arguments):
        memory, pointers = [], []

        def collect(owner, own):
            """Note each tensor, with the block and the field that point to it. The call's own struct is block -1."""
            field = 0
            for argument in own:
                if torch.is_tensor(tensor := argument.tensor if isinstance(argument, Codes) else argument):
                    pointers.extend((owner, field))
                    values = tensor.flatten().view(torch.uint8).numpy()
                    # A table must not get the emulator's addresses back.
                    memory.append(values.copy() if isinstance(argument, Table) else values)
                    collect(len(memory) - 1, argument.arguments if isinstance(argument, Table) else ())
                field += len(pack((argument,))) // 8

        collect(-1, arguments)
        if any(each.nbytes > 1 << 28 for each in memory):
            pytest.skip("too large to copy to the emulator")
        call = [
            f"{name}_{self.instruction_set}\0".encode(),
            pack(arguments),
            struct.pack(f"{len(pointers)}q", *pointers),
        ]
        for block in (*call, *(each.tobytes() for each in memory)):
            self.process.stdin.write(struct.pack("q", len(block)) + block)
        self.process.stdin.flush()
        for each in memory:
            assert self.process.stdout.readinto(each) == each.nbytes
