"""What does the compiler make of the kernels, with the tiles that the product would launch? It needs no GPU.

"Instructions" are those of the main loop, for each weight, for each byte of the cache (each value, if it is rotated),
or for each token and element of a recurrent state. "Multiplies" are those of that loop, over those that its tile needs.
Neither is a timing.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import get_args

import click
import torch

from qkernels import (
    GREEDY,
    GRID_KINDS,
    WHOLE_ROW,
    AttentionShape,
    Backend,
    CacheKind,
    CacheLayout,
    FusedWeight,
    Groups,
    InputTransform,
    Norm,
    PagedBatch,
    RaggedGroups,
    Rotation,
    Routes,
    WeightKind,
    WeightLayout,
    WeightSegment,
    load_backend,
)
from qkernels.codecs import BlockKind
from qkernels.reordering import Reordering
from qkernels.samples import usual_layout

from .block_kernels import Case, block_cases
from .contenders import in_fresh_process
from .stand_in import CARDS, Binary, Launch, stand_in_for

_META = torch.device("meta")
_HALF, _BRAIN, _FLOAT = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True, slots=True)
class Report:
    arch: int
    case: str
    kernel: str
    grid: tuple[int, ...]
    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: int
    tensor_cores: bool
    instructions: float | None
    multiplies: float | None
    hazards: list[str]  # what would make it wrong on some card, or differ from run to run


def _empty(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _layout(kind: WeightKind, group: int | None, dtype: torch.dtype) -> WeightLayout:
    stored = {"dense": dtype, "fp8": _FLOAT}.get(kind, _HALF)
    return WeightLayout(kind, 4096, 14336, stored, Groups(group) if group else RaggedGroups(112))


def _multiply(layout: WeightLayout, dtype: torch.dtype, tokens: int, backend: Backend) -> None:
    backend.allocate(layout, _META).multiply(_empty(tokens, layout.columns, dtype=dtype))


def _read_rows(layout: WeightLayout, backend: Backend) -> None:
    backend.allocate(layout, _META).read_rows(_empty(2048))


def _multiply_experts(layout: WeightLayout, dtype: torch.dtype, tokens: int, backend: Backend) -> None:
    order = None if layout.kind == "dense" or layout.codec.is_rotated else _empty(layout.columns)
    all_experts = backend.join_experts(
        [FusedWeight((WeightSegment(backend.allocate(layout, _META), order, (0, 0)),)) for _ in range(8)]
    )
    routes = Routes(_empty(tokens, 2), _empty(tokens, 8), _empty(8))
    all_experts.multiply(_empty(tokens, layout.columns, dtype=dtype), routes)


def _reorder(word: torch.dtype, lanes: int, unit: int, pieces: int, backend: Backend) -> None:
    buffer, width = _empty(64 << 20, dtype=torch.uint8), 256
    how = Reordering(0, word, 1536, lanes, unit, _empty(width), _empty(width), *_empty(2, pieces, width))
    backend.reorder(buffer, buffer, _empty(40, 2, dtype=torch.int64), how)


def _attend(kind: CacheKind, dtype: torch.dtype, head_dim: int, group: int, backend: Backend) -> None:
    """One step that decodes a sequence and prefills another, with Phi-3's window or with Gemma's norms and cap."""
    tokens, kv_heads = 2048, 8
    cache, norm = (
        CacheLayout(kind, kv_heads, head_dim, dtype).empty(1 << 20, _META),
        Norm(_empty(head_dim, dtype=_FLOAT), 1e-6),
    )
    batch = PagedBatch(_empty(tokens), _empty(3), _empty(2), _empty(16384), _empty(2), 1, tokens - 1)
    qkv, factors = (
        _empty(tokens, kv_heads * (group + 2), head_dim, dtype=dtype),
        _empty(tokens, head_dim // 2, dtype=_FLOAT),
    )
    norms = (norm, norm) if head_dim == 256 else None
    queries = backend.rotate_and_cache(qkv, norms, Rotation(factors, factors), cache, batch.slots)
    window, soft_cap = {96: (2047, None), 256: (4096, 50.0)}.get(head_dim, (None, None))
    backend.attend(queries, cache, batch, AttentionShape(group, 0, 0.1, window, soft_cap))


def _between_matmuls(dtype: torch.dtype, backend: Backend) -> None:
    hidden = _empty(2048, 8192, dtype=_FLOAT)
    backend.rms_norm(hidden, Norm(hidden[0], 1e-6), dtype, hidden.to(dtype))
    backend.gate(hidden.to(dtype), "silu")


def _transforms(dtype: torch.dtype, backend: Backend) -> None:
    """After a norm; after the gate of experts; and alone, for a shard that begins inside a block."""
    hidden = _empty(2048, 8192, dtype=_FLOAT)
    backend.rms_norm(hidden, Norm(hidden[0], 1e-6), dtype, hidden.to(dtype), InputTransform(hidden[0]))
    backend.gate(hidden.to(dtype), "silu", InputTransform(_empty(8, 4096, dtype=_FLOAT), 0, _empty(2048)))
    backend.transform(_empty(2048, 1440, dtype=dtype), InputTransform(_empty(1472, dtype=_FLOAT), 32))


def _route(dtype: torch.dtype, experts: int, active: int, backend: Backend) -> None:
    scores = _empty(2048, experts, dtype=dtype)
    backend.combine(_empty(2048 * active, 2048, dtype=dtype), scores, backend.route(scores, active), experts == 8)


def _sample(dtype: torch.dtype, vocabulary: int, backend: Backend) -> None:
    backend.sample(_empty(128, vocabulary, dtype=dtype), [GREEDY] * 128)


def _name(*settings: object) -> str:
    return " ".join(str(each).removeprefix("torch.") for each in settings)


def _grid_cases(usual: torch.dtype, everything: bool, token_counts: Sequence[int]) -> Iterator[Case]:
    """The widths differ only in their decoding. The widest, which needs the most room, stands for all on other tiles.

    An "odd" matrix has an odd number of rows, and ends in half a step.
    """
    cases = [("", 3, _HALF, 1), ("", 7, _HALF, 16), ("", 8, usual, 16), ("odd ", 8, usual, 2048)]
    if everything:
        cases += [("", bits, usual, tokens) for bits in GRID_KINDS for tokens in (1, 16)]
        cases += [("odd ", 8, *rest) for rest in itertools.product((usual, _FLOAT), token_counts)]
        cases += [("", bits, usual, tokens) for bits in (4, 7) for tokens in (32, 64)]
        cases += [("experts ", 5, usual, tokens) for tokens in (1, 16, 2048)] + [("experts ", 5, _FLOAT, 2048)]
    for prefix, bits, dtype, tokens in cases:
        layout = usual_layout(GRID_KINDS[bits], *((4095, 14272) if prefix == "odd " else (4096, 14336)), dtype)
        work = _multiply_experts if prefix == "experts " else _multiply
        yield _name(prefix + layout.kind, dtype, f"x{tokens}"), partial(work, layout, dtype, tokens)
    yield _name("grid rows", _FLOAT), partial(_read_rows, usual_layout("grid6", 128256, 4096, usual))
    yield _name("grid inputs", usual), partial(_transforms, usual)


def _block_kind_cases(usual: torch.dtype, everything: bool) -> Iterator[Case]:
    """GGUF's blocks and the 4-bit floats. Q4_K, which has the most scales, stands for all on other tiles."""
    cases: list[tuple[str, WeightKind, torch.dtype, int]] = [("", "affine4_nested", usual, 16)]
    cases += [("experts ", "mxfp4", usual, 1)]
    if everything:
        cases += [("", kind, usual, tokens) for kind in get_args(BlockKind) for tokens in (1, 16)]
        cases += [("", "affine4_nested", *rest) for rest in itertools.product((usual, _FLOAT), (1, 32, 64, 2048))]
        cases += [("experts ", "mxfp4", usual, tokens) for tokens in (16, 2048)]
    for prefix, kind, dtype, tokens in cases:
        work, layout = _multiply_experts if prefix else _multiply, usual_layout(kind, 4096, 14336, dtype)
        yield _name("blocks:", prefix + kind, dtype, f"x{tokens}"), partial(work, layout, dtype, tokens)


def _cases(arch: int, everything: bool) -> Iterator[Case]:
    """Yield the cases. The short list covers each kernel, decoding and scaling. A group of None is ragged."""
    from qkernels.triton.tiles import TOKEN_CLASSES

    usual = _HALF if arch < 80 else _BRAIN
    main_formats: list[tuple[WeightKind, int | None]] = [("int4", 128), ("nf4", 64), ("fp8", WHOLE_ROW)]
    matmuls = [(*each, _HALF, tokens) for each in main_formats for tokens in (1, 16)]
    matmuls += [("int4", 128, usual, 2048), ("nf4", 64, usual, 64), ("fp8", 128, usual, 1), ("int8", None, usual, 1)]
    matmuls += [("int4", 128, _HALF, 32), ("int4", None, _HALF, 16)] if arch == 75 else []
    experts: list[tuple[WeightKind, int | None, torch.dtype, int]] = [("int4", 32, usual, 1), ("dense", 1, usual, 1)]
    heads: list[tuple[CacheKind, torch.dtype, int, int]] = [("fp8", _HALF, 128, 4), ("plain", usual, 256, 2)]
    heads += [("plain", usual, 64, 3), ("int6,int4", _HALF, 128, 4)]
    if everything:
        dtypes = list(dict.fromkeys([_HALF, usual, _FLOAT]))
        formats = [*main_formats, ("fp8", 128), ("nf4", 8), ("int4", 64), ("int4", 32), ("int4", WHOLE_ROW)]
        formats += [("int4", None), ("int8", 128)]
        # After the short list: cases that share a kernel are reported once, under the first one's name.
        matmuls += [(*f, *rest) for f in formats for rest in itertools.product(dtypes, [*TOKEN_CLASSES, 2048])]
        formats = [*main_formats, ("int4", None), ("dense", 1)]
        experts = [(*f, *rest) for f in formats for rest in itertools.product(dtypes, [1, 16, 2048])]
        kinds: list[CacheKind] = ["plain", "fp8", "fp8_e5m2", "int8", "int6", "int4", "int8,int4"]
        shapes = [(64, 3), (80, 1), (96, 1), (128, 4), (128, 8), (256, 2)]
        heads = [(kind, dtype, *shape) for kind in kinds for dtype in dtypes for shape in shapes]

    for work, prefix, listed in ((_multiply, "", matmuls), (_multiply_experts, "experts ", experts)):
        for kind, group, dtype, tokens in listed:
            grouping = {None: "/ragged", WHOLE_ROW: "", 1: ""}.get(group, f"/{group}")
            yield (
                _name(prefix + kind + grouping, dtype, f"x{tokens}"),
                partial(work, _layout(kind, group, dtype), dtype, tokens),
            )
    # Codes, two kinds of scales, float32 values, and a matrix that is not in panels.
    reorderings = [(torch.int32, 8, 1, 8), (torch.uint8, 16, 1, 1), (torch.int16, 4, 1, 1), (torch.int32, 8, 2, 1)]
    for each in [*reorderings, (torch.int32, 1, 256, 1)][: None if everything else 1]:
        yield _name("experts from panels", *each), partial(_reorder, *each)
    yield from _grid_cases(usual, everything, [*TOKEN_CLASSES, 2048])
    yield from _block_kind_cases(usual, everything)
    for cache, dtype, head_dim, group in heads:
        yield _name(cache, "cache", dtype, f"{group}x{head_dim}"), partial(_attend, cache, dtype, head_dim, group)
    yield from block_cases(usual, everything)
    yield _name("norm and gate", usual), partial(_between_matmuls, usual)
    for count, active in ((128, 8), (8, 2), (512, 10))[: 3 if everything else 1]:
        yield _name("routing", usual, f"{active} of {count}"), partial(_route, usual, count, active)
    for dtype, vocabulary in ((usual, 128256), (_FLOAT, 128256), (usual, 32001))[: 3 if everything else 1]:
        yield _name("sampling", dtype, vocabulary), partial(_sample, dtype, vocabulary)


def _stays_in_its_threads(ttgir: str, warps: int) -> bool:
    """Whether every tensor with an element for each thread is laid out that way, and alike."""
    names = set(re.findall(rf"tensor<{32 * warps}x\S+, (#[\w.]+)", ttgir))
    layout = f"#ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [{warps}], order = [0]}}>"
    return len(names) == 1 and f"{names.pop()} = {layout}" in ttgir


def _report(arch: int, case: str, launch: Launch) -> Report:
    from qkernels.triton.delta_chunks import CHUNK_TOKENS

    kernel, sizes = launch.compile(), launch.options
    binary, name, per_iteration, needed = Binary.of(kernel), launch.name, 0, 0
    if name.removeprefix("grid_") in ("matmul", "matvec", "warp_matmul"):
        per_iteration = sizes["ROWS"] * sizes["STEP"]
        needed = per_iteration * sizes["TOKENS"] if binary.uses("HMMA|HGMMA") else 0
    elif name == "attend":
        # A head's key and value, or else a latent and its key.
        half, turned_half = sizes["HEADS"].half, sizes["TURNED"].half if sizes["TURNED"] else 0
        if launch.arguments[1] is not None:
            features = 2 * (half + (turned_half or half))
            itemsize = 1 if sizes["HEADS"].coding else launch.arguments[6].itemsize
            name, per_iteration = "attend, decode", sizes["CACHED"] * features * itemsize
        else:
            # Each pair of a row and a cached token takes a dot with the key, and a multiple of the value.
            name, needed = "attend, prefill", sizes["ROWS"] * sizes["CACHED"] * (4 * half + 2 * turned_half)
    elif name == "recur_by_tokens":
        per_iteration = sizes["SIZES"].key_dim * sizes["COLUMNS"]
    elif name == "recur_by_chunks":
        state = sizes["SIZES"].key_dim * sizes["COLUMNS"]
        per_iteration, needed = state * CHUNK_TOKENS, (3 * state + 2 * CHUNK_TOKENS * sizes["COLUMNS"]) * CHUNK_TOKENS
    loop, warps = binary.main_loop, kernel.metadata.num_warps
    loads = (text for _, text in binary.instructions if "LDG" in text)
    hazards = {
        "FP8 instructions": binary.uses("E4M3|E5M2"),
        "TF32": binary.uses("TF32"),
        "atomics": "tt.atomic" in kernel.asm["ttir"],
        "elements that change threads": "warp_" in name and not _stays_in_its_threads(kernel.asm["ttgir"], warps),
    }
    return Report(
        *(arch, case, name, launch.grid, binary.registers, binary.spilled_bytes, kernel.metadata.shared),
        load_bits=max(int(found[1]) if (found := re.search(r"LDG\S*\.(64|128)\b", text)) else 32 for text in loads),
        tensor_cores=binary.uses("HMMA|HGMMA"),
        instructions=round(len(loop) * 32 * warps / per_iteration, 2) if per_iteration else None,
        multiplies=round(binary.loop_multiplies * warps / needed, 2) if needed else None,
        hazards=[hazard for hazard, is_there in hazards.items() if is_there],
    )


def compile_for(arch: int, everything: bool, match: str = "") -> list[Report]:
    """Compile the kernels for one GPU architecture. Patches Triton for the whole process."""
    launches, seen, reports = stand_in_for(arch), set(), []
    backend = load_backend("triton")
    for case, work in _cases(arch, everything):
        launches.clear()
        if re.search(match, case):
            work(backend)
        for launch in launches:
            if launch.variant not in seen:
                seen.add(launch.variant)
                reports.append(_report(arch, case, launch))
    return reports


@click.command(help=__doc__)
@click.argument("archs", nargs=-1, type=click.Choice(list(CARDS)))
@click.option("--all", "everything", is_flag=True, help="Every format, type and tile: some minutes for each card.")
@click.option("--match", default="", metavar="REGEX", help="Only these cases.")
@click.option("--json", "as_json", is_flag=True, help="One object a line.")
def main(archs: tuple[int, ...], everything: bool, match: str, as_json: bool) -> None:
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise click.UsageError("Triton's interpreter compiles nothing. Unset TRITON_INTERPRET.")
    if not as_json:
        memory, work = "Registers | Spilled | Shared, KiB | Load, bits", "Tensor cores | Instructions | Multiplies"
        print(f"| Card | Case | Kernel | {memory} | {work} |")
        print("|---" * 10 + "|")
    for arch in archs or CARDS:
        arguments = (arch, everything, match)
        for each in compile_for(*arguments) if len(archs) == 1 else in_fresh_process(compile_for, *arguments):
            memory = f"{each.registers} | {each.spilled_bytes} | {each.shared_bytes / 1024:.0f} | {each.load_bits}"
            work = f"{'yes' if each.tensor_cores else ''} | {each.instructions or ''} | {each.multiplies or ''}"
            print(
                json.dumps(asdict(each))
                if as_json
                else f"| sm_{arch} | {each.case} | {each.kernel} | {memory} | {work} |"
            )


if __name__ == "__main__":
    main()
