"""The checks of `qinfer doctor`, ordered so that an earlier finding explains a later one."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch

from qkernels import instruction_sets
from qkernels.checks import Check

from ..config.options import GIB, parse_options
from ..loaders import QinferError
from ..planning.driver import has_driver
from ..planning.hardware import Gpu, Machine, this_machine
from ..planning.nccl import nccl_version
from ..planning.placement import OLDEST_TRITON_CARD, Placement, place
from . import probes
from .finding import Finding
from .sums import examine_sums

# Compiling one check's kernels takes seconds.
_KERNEL_PATIENCE_S = 180.0
_SLOW_LINK_BYTES_PER_S = 4e9


def examine(tune: bool) -> Iterator[Finding]:
    yield Finding("Versions", ", ".join(_versions()))
    try:
        machine = this_machine()
    except QinferError as error:
        yield Finding("GPUs", "they cannot be opened", str(error), is_fault=True)
        machine = this_machine(with_gpus=False)
    else:
        if fault := machine.gpu_fault:
            yield Finding("GPUs", fault.cause, f"{fault.cure}.", is_fault=True)
        elif not machine.gpus:
            yield _why_no_gpu()
    yield Finding(
        "Host",
        f"{machine.cores} usable {platform.machine()} cores, {(machine.free_host_bytes or 0) / GIB:.1f} GiB free",
    )

    tuned, has_peers = set(), False
    for index, gpu in enumerate(machine.gpus):
        placement = _on_card(machine, index)
        yield from _card(f"GPU {index}", gpu, placement)
        finding, peers = _links(f"GPU {index}", placement, machine)
        has_peers |= bool(peers)
        yield finding
        yield (kernels := _kernels(f"GPU {index}", placement))
        if tune and placement.backend == "triton" and not kernels.is_fault and gpu.name not in tuned:
            tuned.add(gpu.name)
            yield _tuning(f"GPU {index}", placement)
    if not machine.gpus:
        placement = _placement(machine, 1)
        yield from _fall_back("Kernels", placement)
        yield _kernels("Kernels", placement)
    if tune and not tuned:
        yield Finding("Tuning", "there is nothing to tune: it is for the triton backend on a GPU")
    if len(machine.gpus) != 1:
        yield from examine_sums(_placement(machine, len(machine.gpus) or 2), has_peers)


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for package in ("qinfer", "torch", "triton", "transformers"):
        with suppress(PackageNotFoundError):
            yield f"{package} {version(package)}"
    if torch.version.cuda:
        yield f"CUDA {torch.version.cuda}"
    if nccl := nccl_version():
        yield f"NCCL {'.'.join(map(str, nccl))}"


def _why_no_gpu() -> Finding:
    if not has_driver():
        return Finding("GPUs", "none, and no NVIDIA driver. Models run on the CPU")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Finding("GPUs", f'none among CUDA_VISIBLE_DEVICES="{visible}"', "Unset it to use them all.")
    cure = "See whether `nvidia-smi` shows one. In Docker, add --gpus all."
    return Finding("GPUs", "there is an NVIDIA driver, but it finds no card", cure, is_fault=True)


def _placement(machine: Machine, ranks: int) -> Placement:
    return place(parse_options("", tensor_parallel_size=ranks), [machine], torch.bfloat16)


def _on_card(machine: Machine, index: int) -> Placement:
    alone = _placement(replace(machine, gpus=machine.gpus[index : index + 1]), 1)
    return replace(alone, rank_devices=(replace(alone.rank_devices[0], device=torch.device("cuda", index)),))


def _card(topic: str, gpu: Gpu, placement: Placement) -> Iterator[Finding]:
    memory = f"{gpu.available_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
    advice = "Another program holds much of it: see `nvidia-smi`." * (gpu.available_bytes < 0.8 * gpu.total_bytes)
    yield Finding(topic, f"{gpu.name}, sm_{gpu.capability[0]}{gpu.capability[1]}, {memory}", advice)
    yield from _fall_back(topic, placement, is_fault=gpu.capability >= OLDEST_TRITON_CARD)


def _links(topic: str, placement: Placement, machine: Machine) -> tuple[Finding, list[int]]:
    """Return the finding on a card's links, and the cards that it reaches directly."""
    work = partial(probes.probe_links, placement.rank_devices[0].device)
    try:
        [links] = probes.run([work], placement, probes.LINK_PATIENCE_S)
    except (QinferError, OSError) as error:
        cure = "See whether this PyTorch is built for the card."
        return Finding(topic, f"a copy to it failed: {error}", cure, is_fault=True), []
    peers = f"direct access to GPU {', '.join(map(str, links.peers))}" if links.peers else "no direct access to another"
    is_slow = links.host_bytes_per_s < _SLOW_LINK_BYTES_PER_S and len(machine.gpus) > 1
    advice = "On a link this slow, --pp is quicker than --tp for long prompts." * is_slow
    return Finding(topic, f"{links.host_bytes_per_s / 1e9:.1f} GB/s from the host, {peers}", advice), links.peers


def _fall_back(topic: str, placement: Placement, is_fault: bool = True) -> Iterator[Finding]:
    if placement.why_torch:
        cause, _, cure = placement.why_torch.rpartition(". ")
        yield Finding(topic, f"it gets the slower torch backend: {cause}", f"{cure}.", is_fault)


def _kernels(topic: str, placement: Placement) -> Finding:
    name = f"the {placement.backend} backend in {str(placement.dtype).removeprefix('torch.')}"
    name += f", with {instruction_sets()[0]} instructions," if placement.backend == "cpu" else ""
    cure = "Use --backend torch, and report this output."
    try:
        checks: list[Check] = probes.run([partial(probes.probe_kernels, placement)], placement, _KERNEL_PATIENCE_S)[0]
    except (QinferError, OSError) as error:
        return Finding(topic, f"{name} failed: {error}", cure, is_fault=True)
    if wrong := [check for check in checks if not check.passed]:
        if all(check.is_replayed for check in wrong):
            cure = "Use --enforce-eager, and report this output."
        errors = "; ".join(f"{check.name} by {check.error:.2g}" for check in wrong)
        return Finding(topic, f"{name} differs from the reference: {errors}", cure, is_fault=True)
    worst = max(check.error for check in checks)
    return Finding(topic, f"{name} passes {len(checks)} checks, within {worst:.1g} of the reference")


def _tuning(topic: str, placement: Placement) -> Finding:
    try:
        [path] = probes.run([partial(probes.tune_card, placement)], placement, _KERNEL_PATIENCE_S)
    except (QinferError, OSError) as error:
        return Finding(topic, f"tuning failed: {error}", "The usual tiles stay in use.", is_fault=True)
    return Finding(topic, f"the quickest tiles are kept in {path}")
